"""Send requests to a server as an exporter would, at once or at a steady rate."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from benchmarks.traffic import Traffic

SENDERS = 4
_RETRIED = (429, 502, 503, 504)
_TIMEOUT_S = 600


@dataclass
class Sent:
    spans: int = 0
    laps: int = 0
    seconds: float = 0.0


def send(
    url: str,
    bodies: Iterable[bytes],
    senders: int = SENDERS,
    headers: Mapping[str, str] | None = None,
) -> None:
    """Returns when all are acknowledged. A body is taken only when a sender is free for it."""
    free = threading.Semaphore(senders)
    headers = {"content-type": "application/x-protobuf", **(headers or {})}
    posts: list[Future[None]] = []
    with (
        httpx.Client(headers=headers, timeout=_TIMEOUT_S, trust_env=False) as client,
        ThreadPoolExecutor(senders) as pool,
    ):
        for body in bodies:
            free.acquire()
            posts.append(pool.submit(_post, client, f"{url}/v1/traces", body))
            posts[-1].add_done_callback(lambda _: free.release())
            while posts and posts[0].done():
                posts.pop(0).result()
    for post in posts:
        post.result()


@contextmanager
def steadily(url: str, traffic: Traffic, spans_a_second: float) -> Iterator[Sent]:
    """Sends whole laps until the block is left. A server that falls behind slows it down."""
    sent, stopping, started = Sent(), threading.Event(), time.monotonic()

    def when_due() -> Iterator[bytes]:
        while not stopping.is_set():
            for request in traffic.lap():
                sent.spans += request.spans
                time.sleep(max(0, started + sent.spans / spans_a_second - time.monotonic()))
                yield request.body
            sent.laps += 1

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send, url, when_due())
        try:
            yield sent
        finally:
            stopping.set()
        sending.result()
    sent.seconds = time.monotonic() - started


def _post(client: httpx.Client, url: str, body: bytes) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    reply = client.post(url, content=body)
    while reply.status_code in _RETRIED and time.monotonic() < deadline:
        time.sleep(float(reply.headers.get("retry-after", 1)))
        reply = client.post(url, content=body)
    reply.raise_for_status()

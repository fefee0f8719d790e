"""A chat endpoint on loopback that takes a set time, and notes when each request came."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from tests.support.chats import says, usage
from tests.support.playback import completion

_ANSWER = json.dumps(completion(says("Done.", usage=usage(1000, 2)))).encode()


class Model(ThreadingHTTPServer):
    """It keeps connections open, as providers do, and reads nothing of a request."""

    request_queue_size = 1024
    block_on_close = False

    def __init__(self, takes_s: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.takes_s = takes_s
        self.arrivals: list[float] = []  # by `time.monotonic`
        self.root = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A caller that stops drops its connections."""

    def step_candidate(self, agent: str) -> str:
        """The table of a candidate named `step`, with no control or judge. More keys can follow."""
        return (
            f'[agents."{agent}"]\ncontrol = false\njudge = false\n'
            f'[agents."{agent}".candidates.step]\n'
            f'model = "gpt-4o-mini"\nbase_url = "{self.root}/v1"\n'
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Model

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.server.arrivals.append(time.monotonic())
        time.sleep(self.server.takes_s)
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(_ANSWER)))
        self.end_headers()
        self.wfile.write(_ANSWER)

    def log_message(self, *_: object) -> None:
        pass

"""Group commit: whatever arrives while one file is being synced goes into the next."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from shadowloop.records.errors import StoreError
from shadowloop.records.facts import Fact
from shadowloop.store.fact_file import file_order
from shadowloop.store.fact_writer import FactWriter

_Submission = tuple[Sequence[Fact], Future[None]]


class Committer:
    def __init__(self, writer: FactWriter, on_commit: Callable[[], None] = lambda: None) -> None:
        self._writer = writer
        self._on_commit = on_commit
        self._waiting: queue.SimpleQueue[_Submission | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="committer", daemon=True)

    def __enter__(self) -> "Committer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.put(None)
        self._thread.join()

    def submit(self, facts: Sequence[Fact]) -> Future[None]:
        """The future is done when the facts are durable, or holds the reason why they are not."""
        durable: Future[None] = Future()
        durable.set_running_or_notify_cancel()
        self._waiting.put((facts, durable))
        return durable

    def _work(self) -> None:
        closing = False
        while not closing:
            taken = [self._waiting.get()]
            while not self._waiting.empty():
                taken.append(self._waiting.get())
            closing = None in taken
            self._commit([submission for submission in taken if submission is not None])

    def _commit(self, submissions: list[_Submission]) -> None:
        facts = sorted((fact for batch, _ in submissions for fact in batch), key=file_order)
        try:
            self._writer.commit(facts)
        except Exception as error:  # noqa: BLE001 (handed to each caller, who must not acknowledge)
            # Callers try again, or have their senders do so, after an `OSError`.
            reason = OSError(str(error)) if isinstance(error, StoreError) else error
            for _, durable in submissions:
                durable.set_exception(reason)
            return
        for _, durable in submissions:
            durable.set_result(None)
        self._on_commit()

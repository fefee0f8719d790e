"""A lock on S3: an object that its holder rewrites, and that others take once it is too old.

Every write is conditional on the one before, so a holder whose write succeeds has never been
replaced. The age is read from S3's clock, so the machines' clocks need not agree.
"""

import contextlib
import threading
import time
import uuid
from typing import NamedTuple

import orjson

from shadowloop.records.errors import DamageError
from shadowloop.store.locks import Lock, LockLost
from shadowloop.store.notes import seal, unseal
from shadowloop.store.s3.bucket import Bucket

_RENEWALS_IN_A_TERM = 4
_TRUSTED_SHARE = 0.8  # of a term, after which the holder asks before it believes that it holds
_ROUNDING_S = 1.0  # S3 gives times in whole seconds


class _Found(NamedTuple):
    etag: str | None = None
    holder: str | None = None
    is_free: bool = True


class Lease(Lock):
    def __init__(self, bucket: Bucket, name: str, term_s: float) -> None:
        super().__init__(f"{bucket.place}/{name}", pause_s=0.25)
        self._bucket = bucket
        self._object = name
        self._term_s = term_s
        self._holder: str | None = None
        self._etag: str | None = None
        self._renewed = (0.0, 0.0)
        self._writing = threading.Lock()
        self._released = threading.Event()

    def _take(self) -> bool:
        found, holder = self._find(), uuid.uuid4().hex
        if not found.is_free:
            return False
        try:
            self._write(holder, self._term_s, found.etag)
        except (FileExistsError, FileNotFoundError):
            return False
        self._holder, self._released = holder, threading.Event()
        threading.Thread(
            target=self._keep, args=[self._released], name="lease", daemon=True
        ).start()
        return True

    def release(self) -> None:
        self._released.set()
        # Where S3 is away, it runs out by itself.
        with self._writing, contextlib.suppress(OSError):
            try:
                self._rewrite(0)
            finally:
                self._holder = None

    def check(self) -> None:
        if not self._is_trusted():
            with self._writing:
                if not self._is_trusted():
                    self._rewrite(self._term_s)

    def _is_trusted(self) -> bool:
        # The first clock stands still while a machine is suspended, and the second can be set.
        steady, wall = self._renewed
        passed_s = max(time.monotonic() - steady, time.time() - wall)
        return self._holder is not None and passed_s < _TRUSTED_SHARE * self._term_s

    def _keep(self, released: threading.Event) -> None:
        while not released.wait(self._term_s / _RENEWALS_IN_A_TERM):
            with self._writing, contextlib.suppress(OSError):
                self._rewrite(self._term_s)

    def _rewrite(self, term_s: float) -> None:
        while self._holder is not None:
            try:
                return self._write(self._holder, term_s, self._etag)
            except (FileExistsError, FileNotFoundError):
                # A renewal that seemed to fail may have been written after all.
                found = self._find()
                self._etag = found.etag
                self._holder = self._holder if found.holder == self._holder else None
        raise LockLost(f"{self.name} ran out, and another process has taken it")

    def _write(self, holder: str, term_s: float, over: str | None) -> None:
        began = time.monotonic(), time.time()
        # An etag is a digest of the content, so no two writes may have the same.
        body = {"holder": holder, "term_s": term_s, "write": uuid.uuid4().hex}
        self._etag = self._bucket.swap(self._object, seal(orjson.dumps(body)), over)
        self._renewed = began

    def _find(self) -> _Found:
        try:
            with self._bucket.get(self._object) as got:
                body = got.body.read()
        except FileNotFoundError:
            return _Found()
        if not body:  # a copy of a folder's store brings its lock files
            return _Found(got.etag)
        try:
            lease = orjson.loads(unseal(body))
            holder, term_s = lease["holder"], lease["term_s"]
        except DamageError:
            # Its holder, if it has one, will find that it has lost it within a term.
            holder, term_s = None, self._term_s
        return _Found(got.etag, holder, not term_s or got.age_s > term_s + _ROUNDING_S)

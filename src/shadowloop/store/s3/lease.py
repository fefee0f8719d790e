"""A lock on S3: an object that its holder rewrites, and that others take once it is too old.

Every write is conditional on the one before, so a holder whose write succeeds has never been
replaced. The age is read from S3's clock, so the machines' clocks need not agree.

A lease also fences its holder's writes. The holder names each upload in the lease before it sends
any bytes, and whoever takes the lease first aborts the uploads that it names. So a write of an
earlier holder's cannot arrive during a later holder's work, however long it was delayed.
"""

import contextlib
import errno
import threading
import time
import uuid
from typing import IO, NamedTuple

import orjson

from shadowloop.records.errors import DamageError
from shadowloop.store.locks import Lock, LockLost
from shadowloop.store.notes import seal, unseal
from shadowloop.store.s3.bucket import Bucket, Upload

_RENEWALS_IN_A_TERM = 4
_TRUSTED_SHARE = 0.8  # of a term, after which the holder asks before it believes that it holds
_ROUNDING_S = 1.0  # S3 gives times in whole seconds


class _Found(NamedTuple):
    etag: str | None = None
    holder: str | None = None
    is_free: bool = True
    uploads: tuple[Upload, ...] = ()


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
        self._uploads: set[Upload] = set()  # those that may still be completed
        self._failed_uploads: set[Upload] = set()  # those of them that must be aborted

    def _take(self) -> bool:
        found, holder = self._find(), uuid.uuid4().hex
        if not found.is_free:
            return False
        for upload in found.uploads:
            self._bucket.abort_upload(upload)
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

    def upload(self, name: str, body: bytes | IO[bytes], *, replace: bool) -> str:
        """Write an object that cannot appear once the lease is another's, and return its etag."""
        self.check()
        upload = self._bucket.begin_upload(name)
        try:
            with self._writing:
                self._uploads.add(upload)
                self._rewrite(self._term_s)
            etag = self._bucket.complete_upload(upload, body, replace=replace)
        except OSError as error:
            self._failed_uploads.add(upload)
            with contextlib.suppress(OSError):
                self._abort_failed_uploads()
            if error.errno == errno.ECANCELED:
                raise LockLost(f"{self.name} ran out, and {name} was not written") from None
            raise
        with self._writing:
            self._uploads.discard(upload)
        return etag

    def _abort_failed_uploads(self) -> None:
        """A request that timed out may still arrive, so no other work begins before this."""
        for upload in list(self._failed_uploads):
            self._bucket.abort_upload(upload)
            with self._writing:
                self._uploads.discard(upload)
                self._failed_uploads.discard(upload)

    def check(self) -> None:
        self._abort_failed_uploads()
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
        note = orjson.dumps({**body, "uploads": [*self._uploads]}, default=list)
        self._etag = self._bucket.swap(self._object, seal(note), over)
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
            uploads = tuple(map(Upload._make, lease.get("uploads", ())))
        except DamageError:
            # Its holder, if it has one, will find that it has lost it within a term.
            holder, term_s, uploads = None, self._term_s, ()
        return _Found(got.etag, holder, not term_s or got.age_s > term_s + _ROUNDING_S, uploads)

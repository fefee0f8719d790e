"""The requests that a store makes of S3, and the lease that serves as a lock there."""

import contextlib
import errno
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import IO, Any, NamedTuple

import boto3
import orjson
import urllib3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from shadowloop.records.errors import DamageError
from shadowloop.server.storage.backend import Lock, LockLost
from shadowloop.server.storage.state_files import decode_state, encode_state

_SETTINGS = Config(
    connect_timeout=5,
    read_timeout=20,
    retries={"mode": "standard", "total_max_attempts": 3},
    max_pool_connections=32,
)
_KEYS_A_PAGE = 1000
_WRITE_ID = "shadowloop-write"
_NEVER_WRITTEN = "locks/.versioning"
_CONFLICT_PAUSES_S = (0.1, 0.3, 1.0, 3.0)
_ERRNOS = {
    "NoSuchKey": errno.ENOENT,
    "404": errno.ENOENT,  # the answer to a HEAD has no body to name a code
    "AccessDenied": errno.EACCES,
    "PreconditionFailed": errno.EEXIST,
    "NoSuchUpload": errno.ECANCELED,
}

_RENEWALS_PER_TERM = 4
_TRUSTED_SHARE = 0.8
"""The share of a term after which a holder renews the lease before it relies on it."""
_ROUNDING_S = 1.0  # S3 gives times in whole seconds


@dataclass(frozen=True)
class ObjectInfo:
    """An object in a listing. A common prefix, which stands for a folder, has no `etag`."""

    name: str
    etag: str = ""
    size: int = 0
    changed_s: float = 0.0


@dataclass(frozen=True)
class ObjectBody:
    """An object that is being read. `age_s` is by S3's clock alone, to within a second."""

    body: IO[bytes]
    etag: str
    age_s: float


class Upload(NamedTuple):
    """A multipart upload. Unlike a PUT, any process can cancel it while it is on its way."""

    name: str
    id: str
    write_id: str


class Bucket:
    """The objects under one prefix of a bucket. Names are relative to the prefix.

    The endpoint and the credentials are found as boto3 finds them. Every failure is an `OSError`.
    """

    def __init__(self, bucket: str, prefix: str) -> None:
        self.place = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        with self._translating_errors(""):
            try:
                # The AWS command line reads this variable first, and boto3 not at all.
                session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
                self._client = session.client("s3", config=_SETTINGS)
            except ValueError as error:
                raise OSError(errno.EINVAL, str(error), self.place) from None
        self._client.meta.events.register("needs-retry.s3.PutObject", _pause_after_conflict)
        self.endpoint: str = self._client.meta.endpoint_url

    def list(self, folder: str) -> tuple[list[ObjectInfo], bool]:
        """Return what is directly in the folder, and whether one page held it all."""
        prefix = f"{self._prefix}{folder}/"
        with self._translating_errors(folder):
            pages = list(
                self._client.get_paginator("list_objects_v2").paginate(
                    Bucket=self._bucket, Prefix=prefix, Delimiter="/", MaxKeys=_KEYS_A_PAGE
                )
            )
        start = len(self._prefix)
        files = [
            ObjectInfo(
                item["Key"][start:], _etag(item), item["Size"], item["LastModified"].timestamp()
            )
            for page in pages
            for item in page.get("Contents", ())
            if item["Key"] != prefix  # a console makes such an object to show an empty folder
        ]
        folders = [
            ObjectInfo(item["Prefix"][start:-1])
            for page in pages
            for item in page.get("CommonPrefixes", ())
        ]
        return files + folders, len(pages) == 1

    @contextmanager
    def get(self, name: str) -> Iterator[ObjectBody]:
        with self._translating_errors(name):
            response = self._client.get_object(**self._key(name))
            age = _date(response) - response["LastModified"]
            with closing(response["Body"]) as body:
                yield ObjectBody(body, _etag(response), age.total_seconds())

    def now_s(self) -> float:
        """Return the time by S3's clock."""
        with self._translating_errors(""):
            query = {"Bucket": self._bucket, "Prefix": self._prefix, "MaxKeys": 1}
            return _date(self._client.list_objects_v2(**query)).timestamp()

    def put(self, name: str, body: bytes | IO[bytes]) -> str:
        """Write an object, and return its etag."""
        return self._put(name, body)

    def swap(self, name: str, body: bytes | IO[bytes], etag: str | None) -> str:
        """Like `put`, but only over the object with this etag, or over none if `etag` is None.

        Raises `FileExistsError` where that condition fails.
        """
        condition = {"IfMatch": f'"{etag}"'} if etag else {"IfNoneMatch": "*"}
        write_id = uuid.uuid4().hex
        try:
            return self._put(name, body, Metadata={_WRITE_ID: write_id}, **condition)
        except FileExistsError:
            if written := self._etag_of_write(name, write_id):
                return written
            raise

    def begin_upload(self, name: str) -> Upload:
        write_id = uuid.uuid4().hex
        with self._translating_errors(name):
            response = self._client.create_multipart_upload(
                **self._key(name), Metadata={_WRITE_ID: write_id}
            )
        return Upload(name, response["UploadId"], write_id)

    def complete_upload(self, upload: Upload, body: bytes | IO[bytes], *, replace: bool) -> str:
        """Send the body as the only part, and return the new object's etag.

        Raises `FileExistsError` if the name is taken and `replace` is false, and an `OSError` with
        `ECANCELED` if the upload was aborted.
        """
        target = {**self._key(upload.name), "UploadId": upload.id}
        condition = {} if replace else {"IfNoneMatch": "*"}
        try:
            with self._translating_errors(upload.name):
                part = self._client.upload_part(**target, PartNumber=1, Body=body)
                parts = {"Parts": [{"PartNumber": 1, "ETag": part["ETag"]}]}
                return _etag(
                    self._client.complete_multipart_upload(
                        **target, MultipartUpload=parts, **condition
                    )
                )
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ECANCELED):
                with suppress(FileNotFoundError):
                    if written := self._etag_of_write(upload.name, upload.write_id):
                        return written
            raise

    def abort_upload(self, upload: Upload) -> None:
        """Abort an upload. After this, it has either been completed already or never will be."""
        try:
            with self._translating_errors(upload.name):
                self._client.abort_multipart_upload(**self._key(upload.name), UploadId=upload.id)
        except OSError as error:
            if error.errno not in (errno.ECANCELED, errno.ENOENT):
                raise

    def _etag_of_write(self, name: str, write_id: str) -> str | None:
        """Return the object's etag if this write made it.

        Where an answer is lost, boto3's retry runs into its own first attempt.
        """
        with self._translating_errors(name):
            head = self._client.head_object(**self._key(name))
        return _etag(head) if write_id in head["Metadata"].values() else None

    def delete(self, name: str) -> None:
        with self._translating_errors(name):
            self._client.delete_object(**self._key(name))

    def delete_old_versions(self, folder: str) -> None:
        """Delete the noncurrent versions in a folder. Delete markers hold no data, and stay."""
        if not self._keeps_versions():
            return
        # All are listed first, since a page may go on from a version that must still exist.
        with self._translating_errors(folder):
            pages = self._client.get_paginator("list_object_versions").paginate(
                Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"
            )
            old = [
                {"Key": item["Key"], "VersionId": item["VersionId"]}
                for page in pages
                for item in page.get("Versions", ())
                if not item["IsLatest"]
            ]
        for start in range(0, len(old), _KEYS_A_PAGE):
            with self._translating_errors(folder):
                objects = {"Objects": old[start : start + _KEYS_A_PAGE], "Quiet": True}
                response = self._client.delete_objects(Bucket=self._bucket, Delete=objects)
            if errors := response.get("Errors"):
                code, message, key = (errors[0].get(name) for name in ("Code", "Message", "Key"))
                reason = f"S3 answered {code}: {message}"
                raise OSError(_ERRNOS.get(code, errno.EIO), reason, f"s3://{self._bucket}/{key}")

    def _keeps_versions(self) -> bool:
        """Return whether versioning is or was on.

        Without the permission to ask, a delete tells: it leaves a marker only in such a bucket.
        """
        with self._translating_errors(""):
            with suppress(ClientError):
                return bool(self._client.get_bucket_versioning(Bucket=self._bucket).get("Status"))
            response = self._client.delete_object(**self._key(_NEVER_WRITTEN))
        return bool(response.get("DeleteMarker") or response.get("VersionId"))

    def _put(self, name: str, body: bytes | IO[bytes], **options: object) -> str:
        with self._translating_errors(name):
            return _etag(self._client.put_object(**self._key(name), Body=body, **options))

    def _key(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        place = f"{self.place}/{name}"
        try:
            yield
        except ClientError as error:
            code, message = (error.response["Error"].get(key) for key in ("Code", "Message"))
            reason = f"S3 answered {code}: {message}"
            raise OSError(_ERRNOS.get(code, errno.EIO), reason, place) from None
        except (BotoCoreError, urllib3.exceptions.HTTPError) as error:
            raise OSError(errno.EIO, str(error), place) from None


def _date(response: dict[str, Any]) -> datetime:
    return parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])


def _pause_after_conflict(response: Any, attempts: int, **_: object) -> float | None:
    """Return the pause before a write that got a 409 is retried, or None.

    A 409 says nothing about the condition. S3 wants the write again, which boto3 does not know.
    """
    is_conflict = response and response[0].status_code == HTTPStatus.CONFLICT
    may_retry = attempts <= len(_CONFLICT_PAUSES_S)
    return _CONFLICT_PAUSES_S[attempts - 1] if is_conflict and may_retry else None


def _etag(response: dict[str, Any]) -> str:
    return str(response["ETag"]).strip('"')


class _LeaseState(NamedTuple):
    etag: str | None = None
    holder: str | None = None
    is_free: bool = True
    uploads: tuple[Upload, ...] = ()


class Lease(Lock):
    """A lock on S3: an object that its holder rewrites, and that others take once it is too old.

    Every write is conditional on the one before, so a holder whose write succeeds has never been
    replaced. The age is read from S3's clock, so the machines' clocks need not agree.

    A lease also fences its holder's writes. The holder names each upload in the lease before it
    sends any bytes, and whoever takes the lease first aborts the uploads that it names. So an
    earlier holder's write cannot arrive during a later holder's work, however long it was delayed.
    """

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
        found, holder = self._read(), uuid.uuid4().hex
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
            target=self._keep_renewing, args=[self._released], name="lease", daemon=True
        ).start()
        return True

    def release(self) -> None:
        self._released.set()
        # If S3 cannot be reached, the lease expires by itself.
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
        """Abort the uploads that seemed to fail.

        A request that timed out may still arrive, so no other work begins before this.
        """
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

    def _keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(self._term_s / _RENEWALS_PER_TERM):
            with self._writing, contextlib.suppress(OSError):
                self._rewrite(self._term_s)

    def _rewrite(self, term_s: float) -> None:
        """Renew the lease for `term_s`, or free it with 0. Raises `LockLost`."""
        while self._holder is not None:
            try:
                return self._write(self._holder, term_s, self._etag)
            except (FileExistsError, FileNotFoundError):
                # A renewal that seemed to fail may have been written after all.
                found = self._read()
                self._etag = found.etag
                self._holder = self._holder if found.holder == self._holder else None
        raise LockLost(f"{self.name} ran out, and another process has taken it")

    def _write(self, holder: str, term_s: float, etag: str | None) -> None:
        began = time.monotonic(), time.time()
        # An etag is a digest of the content, so no two writes may have the same.
        body = {"holder": holder, "term_s": term_s, "write": uuid.uuid4().hex}
        content = orjson.dumps({**body, "uploads": [*self._uploads]}, default=list)
        self._etag = self._bucket.swap(self._object, encode_state(content), etag)
        self._renewed = began

    def _read(self) -> _LeaseState:
        try:
            with self._bucket.get(self._object) as stored:
                body = stored.body.read()
        except FileNotFoundError:
            return _LeaseState()
        if not body:  # a copy of a folder's store brings its lock files
            return _LeaseState(stored.etag)
        try:
            lease = orjson.loads(decode_state(body))
            holder, term_s = lease["holder"], lease["term_s"]
            uploads = tuple(map(Upload._make, lease.get("uploads", ())))
        except DamageError:
            # Its holder, if it has one, will find that it has lost it within a term.
            holder, term_s, uploads = None, self._term_s, ()
        return _LeaseState(
            stored.etag, holder, not term_s or stored.age_s > term_s + _ROUNDING_S, uploads
        )

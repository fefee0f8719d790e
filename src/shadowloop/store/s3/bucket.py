"""The requests that a store makes of S3, with every failure as an `OSError`."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import IO, Any, NamedTuple

import boto3
import urllib3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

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


@dataclass(frozen=True)
class Listed:
    """A name that only stands before others has no `etag`."""

    name: str
    etag: str = ""
    size: int = 0
    changed_s: float = 0.0


@dataclass(frozen=True)
class Got:
    """`age_s` is by S3's clock alone, to within a second."""

    body: IO[bytes]
    etag: str
    age_s: float


class Upload(NamedTuple):
    """A multipart upload. Unlike a PUT, any process can cancel it while it is on its way."""

    name: str
    id: str
    write_id: str


class Bucket:
    """Names are relative to the prefix. The endpoint and credentials are found as boto3 does."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self.place = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        with self._asking(""):
            try:
                # The AWS command line reads this variable first, and boto3 not at all.
                session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
                self._client = session.client("s3", config=_SETTINGS)
            except ValueError as error:
                raise OSError(errno.EINVAL, str(error), self.place) from None
        self._client.meta.events.register("needs-retry.s3.PutObject", _pause_after_conflict)
        self.endpoint: str = self._client.meta.endpoint_url

    def list(self, folder: str) -> tuple[list[Listed], bool]:
        """What is directly in it, and whether one answer held it all."""
        prefix = f"{self._prefix}{folder}/"
        with self._asking(folder):
            pages = list(
                self._client.get_paginator("list_objects_v2").paginate(
                    Bucket=self._bucket, Prefix=prefix, Delimiter="/", MaxKeys=_KEYS_A_PAGE
                )
            )
        start = len(self._prefix)
        files = [
            Listed(each["Key"][start:], _etag(each), each["Size"], each["LastModified"].timestamp())
            for page in pages
            for each in page.get("Contents", ())
            if each["Key"] != prefix  # a console makes such an object to show an empty folder
        ]
        folders = [
            Listed(each["Prefix"][start:-1])
            for page in pages
            for each in page.get("CommonPrefixes", ())
        ]
        return files + folders, len(pages) == 1

    @contextmanager
    def get(self, name: str) -> Iterator[Got]:
        with self._asking(name):
            answer = self._client.get_object(**self._key(name))
            age = _date(answer) - answer["LastModified"]
            with closing(answer["Body"]) as body:
                yield Got(body, _etag(answer), age.total_seconds())

    def now_s(self) -> float:
        with self._asking(""):
            asked = {"Bucket": self._bucket, "Prefix": self._prefix, "MaxKeys": 1}
            return _date(self._client.list_objects_v2(**asked)).timestamp()

    def put(self, name: str, body: bytes | IO[bytes]) -> str:
        """Returns the new object's etag."""
        return self._put(name, body)

    def swap(self, name: str, body: bytes | IO[bytes], etag: str | None) -> str:
        """As `put`, but raises `FileExistsError` unless that object, or else none, is there."""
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
        with self._asking(name):
            answer = self._client.create_multipart_upload(
                **self._key(name), Metadata={_WRITE_ID: write_id}
            )
        return Upload(name, answer["UploadId"], write_id)

    def complete_upload(self, upload: Upload, body: bytes | IO[bytes], *, replace: bool) -> str:
        """Send the body as the only part, and return the new object's etag.

        Raises `FileExistsError` if the name is taken and `replace` is false, and an `OSError` with
        `ECANCELED` if the upload was aborted.
        """
        target = {**self._key(upload.name), "UploadId": upload.id}
        condition = {} if replace else {"IfNoneMatch": "*"}
        try:
            with self._asking(upload.name):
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
        """When this returns, the upload has either been completed already or never will be."""
        try:
            with self._asking(upload.name):
                self._client.abort_multipart_upload(**self._key(upload.name), UploadId=upload.id)
        except OSError as error:
            if error.errno not in (errno.ECANCELED, errno.ENOENT):
                raise

    def _etag_of_write(self, name: str, write_id: str) -> str | None:
        """Return the object's etag if this write made it.

        Where an answer is lost, boto3's retry runs into its own first attempt.
        """
        with self._asking(name):
            there = self._client.head_object(**self._key(name))
        return _etag(there) if write_id in there["Metadata"].values() else None

    def delete(self, name: str) -> None:
        with self._asking(name):
            self._client.delete_object(**self._key(name))

    def delete_old_versions(self, folder: str) -> None:
        """Delete the noncurrent versions in a folder. Delete markers hold no data, and stay."""
        if not self._keeps_versions():
            return
        # All are listed first, since a page may go on from a version that must still exist.
        with self._asking(folder):
            pages = self._client.get_paginator("list_object_versions").paginate(
                Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"
            )
            old = [
                {"Key": each["Key"], "VersionId": each["VersionId"]}
                for page in pages
                for each in page.get("Versions", ())
                if not each["IsLatest"]
            ]
        for start in range(0, len(old), _KEYS_A_PAGE):
            with self._asking(folder):
                objects = {"Objects": old[start : start + _KEYS_A_PAGE], "Quiet": True}
                answer = self._client.delete_objects(Bucket=self._bucket, Delete=objects)
            if errors := answer.get("Errors"):
                code, message, key = (errors[0].get(name) for name in ("Code", "Message", "Key"))
                reason = f"S3 answered {code}: {message}"
                raise OSError(_ERRNOS.get(code, errno.EIO), reason, f"s3://{self._bucket}/{key}")

    def _keeps_versions(self) -> bool:
        """Return whether versioning is or was on.

        Without the permission to ask, a delete tells: it leaves a marker only in such a bucket.
        """
        with self._asking(""):
            with suppress(ClientError):
                return bool(self._client.get_bucket_versioning(Bucket=self._bucket).get("Status"))
            answer = self._client.delete_object(**self._key(_NEVER_WRITTEN))
        return bool(answer.get("DeleteMarker") or answer.get("VersionId"))

    def _put(self, name: str, body: bytes | IO[bytes], **options: object) -> str:
        with self._asking(name):
            return _etag(self._client.put_object(**self._key(name), Body=body, **options))

    def _key(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextmanager
    def _asking(self, name: str) -> Iterator[None]:
        place = f"{self.place}/{name}"
        try:
            yield
        except ClientError as error:
            code, message = (error.response["Error"].get(key) for key in ("Code", "Message"))
            reason = f"S3 answered {code}: {message}"
            raise OSError(_ERRNOS.get(code, errno.EIO), reason, place) from None
        except (BotoCoreError, urllib3.exceptions.HTTPError) as error:
            raise OSError(errno.EIO, str(error), place) from None


def _date(answer: dict[str, Any]) -> datetime:
    return parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])


def _pause_after_conflict(response: Any, attempts: int, **_: object) -> float | None:
    """A 409 is no verdict on the condition: S3 wants the write again, which boto3 does not know."""
    is_conflict = response and response[0].status_code == HTTPStatus.CONFLICT
    has_patience = attempts <= len(_CONFLICT_PAUSES_S)
    return _CONFLICT_PAUSES_S[attempts - 1] if is_conflict and has_patience else None


def _etag(described: dict[str, Any]) -> str:
    return str(described["ETag"]).strip('"')

"""A store, and the health of this process's work on it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from shadowloop.records.errors import InputError, ShadowloopError, StoreError
from shadowloop.server.storage.backend import Lock, StorageBackend
from shadowloop.server.storage.local import LocalBackend

FACTS, DERIVED = "facts", "derived"

# A mistyped address must not become a folder on a disk that nobody keeps. Quotes stay in a
# variable that Docker read from a file, and a `Path` made of an address has one slash left.
_LOOKS_LIKE_ADDRESS = re.compile(
    r"""[\s"']*([a-z][a-z0-9]+:[/\\]|s3:|s3//|arn:aws)""", re.IGNORECASE
)
_BUCKET_ADDRESS = re.compile(r"s3:[/\\]{1,2}(.*)", re.IGNORECASE)


class HealthStatus:
    """The last error of each of this process's tasks, for `/healthz`."""

    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}

    @contextmanager
    def tracking(self, task: str) -> Iterator[None]:
        """Record the error that the block raises, or clear the task's error if it succeeds."""
        try:
            yield
        except (ShadowloopError, OSError) as error:
            kind = OSError if isinstance(error, OSError) else StoreError
            self._errors[task] = kind(str(error))  # A traceback would keep facts in memory.
            raise
        self._errors.pop(task, None)

    def error_of(self, task: str) -> Exception | None:
        """Return the task's last error. Each failure gives a new object."""
        return self._errors.get(task)

    def messages(self, place: str) -> list[str]:
        """Return a line for each failing task. It is public, so it omits the address."""
        return [
            f"{task} is held up: {error}".replace(f"{place}/", "").replace(place, "the store")
            for task, error in sorted(self._errors.copy().items())
        ]


@dataclass(frozen=True)
class Store:
    """A store of facts and derived tables, in a folder or at `s3://bucket/prefix`."""

    backend: StorageBackend
    health: HealthStatus = field(default_factory=HealthStatus, compare=False)

    @classmethod
    def create(cls, place: str | os.PathLike[str]) -> "Store":
        """Return the store at `place`, and create it if there is none."""
        try:
            backend = _backend_at(os.fspath(place))
            backend.prepare()
        except OSError as error:
            raise StoreError(f"cannot make a store at {place}: {error.strerror}") from None
        return cls(backend)

    @classmethod
    def open(cls, place: str | os.PathLike[str]) -> "Store":
        """Return the store at `place`. Raises `StoreError` if there is none."""
        try:
            backend = _backend_at(os.fspath(place))
            if backend.has_facts():
                return cls(backend)
        except OSError as error:
            raise StoreError(f"cannot open the store at {place}: {error.strerror}") from None
        raise StoreError(
            f"there is no store at {place}; `serve`, `import` and `demo` make one, "
            "and --store names another"
        )

    @property
    def place(self) -> str:
        return self.backend.place

    @property
    def root(self) -> Path:
        return self.backend.root

    @property
    def poll_s(self) -> float:
        return self.backend.poll_s

    def lock(self, name: str) -> Lock:
        assert re.fullmatch(r"[\w-]+", name), name
        return self.backend.lock(name)


def _backend_at(place: str) -> StorageBackend:
    if place.strip() and not _LOOKS_LIKE_ADDRESS.match(place):
        return LocalBackend(Path(os.path.expanduser(place)))  # noqa: PTH111 (that one can raise)
    address = _BUCKET_ADDRESS.fullmatch(place.strip())
    if address is None:
        raise InputError(f'a store is a folder or s3://bucket/prefix, and "{place}" is neither')
    if find_spec("boto3") is None:
        raise InputError("a store on S3 needs boto3: pip install 'shadowloop[s3]'")
    from shadowloop.server.storage.s3.backend import S3Backend

    return S3Backend(f"s3://{address[1]}")

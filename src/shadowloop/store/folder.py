"""A store: `facts/` is what it was told, and `derived/` can be deleted at any time."""

import re
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path

from shadowloop.records.errors import StoreError
from shadowloop.store.disk import DiskShelf
from shadowloop.store.locks import Lock
from shadowloop.store.shelf import Shelf

FACTS, DERIVED = "facts", "derived"


@dataclass(frozen=True)
class Store:
    shelf: Shelf

    @classmethod
    def create(cls, place: str | PathLike[str]) -> "Store":
        shelf = _shelf_at(fspath(place))
        try:
            shelf.prepare()
        except OSError as error:
            raise StoreError(f"cannot make a store at {place}: {error.strerror}") from None
        return cls(shelf)

    @classmethod
    def open(cls, place: str | PathLike[str]) -> "Store":
        shelf = _shelf_at(fspath(place))
        try:
            if shelf.has_facts():
                return cls(shelf)
        except OSError as error:
            raise StoreError(f"cannot open the store at {place}: {error.strerror}") from None
        raise StoreError(
            f"there is no store at {place}; `serve`, `import` and `demo` make one, "
            "and --store names another"
        )

    @property
    def place(self) -> str:
        return self.shelf.place

    @property
    def root(self) -> Path:
        return self.shelf.root

    @property
    def poll_s(self) -> float:
        return self.shelf.poll_s

    def lock(self, name: str) -> Lock:
        assert re.fullmatch(r"[\w-]+", name), name
        return self.shelf.lock(name)


def _shelf_at(place: str) -> Shelf:
    return DiskShelf(Path(place))

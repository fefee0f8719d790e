"""The store's folder: `facts/` is kept for ever, and `derived/` can be deleted at any time."""

import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from shadowloop.records.errors import StoreError
from shadowloop.store.durable import sync


@dataclass(frozen=True)
class Store:
    root: Path

    @classmethod
    def create(cls, root: Path) -> "Store":
        store = cls(root.absolute())
        try:
            if not store.facts.is_dir():
                store.facts.mkdir(parents=True, exist_ok=True)
                sync(store.root)
                sync(store.root.parent)
        except OSError as error:
            raise StoreError(f"cannot make a store at {root}: {error.strerror}") from None
        return store

    @classmethod
    def open(cls, root: Path) -> "Store":
        store = cls(root.absolute())
        if not store.facts.is_dir():
            raise StoreError(
                f"there is no store at {root}; `serve`, `import` and `demo` make one, "
                "and --store names another"
            )
        return store

    @property
    def facts(self) -> Path:
        return self.root / "facts"

    @property
    def derived(self) -> Path:
        return self.root / "derived"

    def lock(self, name: str) -> FileLock:
        """A lock that the operating system frees when its process dies."""
        assert re.fullmatch(r"[\w-]+", name), name
        return FileLock(self.root / "locks" / f"{name}.lock", thread_local=False)

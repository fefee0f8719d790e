"""Which of this process's work on a store failed when it was last tried, and why."""

from collections.abc import Iterator
from contextlib import contextmanager

from shadowloop.records.errors import ShadowloopError, StoreError


class Troubles:
    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}

    @contextmanager
    def noting(self, work: str) -> Iterator[None]:
        try:
            yield
        except (ShadowloopError, OSError) as error:
            kind = OSError if isinstance(error, OSError) else StoreError
            self._errors[work] = kind(str(error))  # its traceback would keep the facts
            raise
        self._errors.pop(work, None)

    def of(self, work: str) -> Exception | None:
        """Another object after each failure."""
        return self._errors.get(work)

    def described(self, place: str) -> list[str]:
        """For anyone to read, so without the store's address."""
        return [
            f"{work} is held up: {error}".replace(f"{place}/", "").replace(place, "the store")
            for work, error in sorted(self._errors.copy().items())
        ]

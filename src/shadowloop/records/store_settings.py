"""How long the store keeps what it was told."""

from datetime import timedelta

from pydantic import field_validator

from shadowloop.records.config_table import Table
from shadowloop.records.durations import read_duration

# The lower limit also stops "6m", meant as months, from emptying the store.
_SHORTEST, _LONGEST = timedelta(hours=1), timedelta(days=36_500)


class StoreSettings(Table):
    """Without `keep`, nothing expires."""

    keep: timedelta | None = None

    @field_validator("keep", mode="before")
    @classmethod
    def _as_people_type_it(cls, typed: object) -> timedelta:
        length = read_duration(typed) if isinstance(typed, str) else None
        if length is None or not _SHORTEST <= length <= _LONGEST:
            raise ValueError('write an hour or more with its unit, as in "12h", "30d" or "26w"')
        return length

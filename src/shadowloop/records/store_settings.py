"""How fast the store takes facts, and how long it keeps them."""

import re
from datetime import timedelta

from pydantic import Field, field_validator

from shadowloop.records.config_table import Table
from shadowloop.records.durations import read_duration

_SHORTEST, _LONGEST = timedelta(hours=1), timedelta(days=36_500)
# "84m", meant as months and read as minutes, would empty the store.
_MONTHS_OR_YEARS = re.compile(r"[\d.\s]+(m|mo\w*|y\w*)\s*", re.IGNORECASE)
# So would "1.095d", where the point separates thousands.
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}[.,]\d{3}\D*")
_ADVICE = 'write an hour or more with its unit, as in "12h", "30d" or "26w"'


class StoreSettings(Table):
    """Without `keep`, nothing expires."""

    keep: timedelta | None = None
    max_spans_per_second: int = Field(default=100_000, ge=1)  # for each process

    @field_validator("keep", mode="before")
    @classmethod
    def _as_people_type_it(cls, typed: object) -> timedelta:
        if _MONTHS_OR_YEARS.fullmatch(str(typed)):
            raise ValueError(f"{_ADVICE}, and months or years as days")
        if _THOUSANDS.fullmatch(str(typed)):
            raise ValueError(f"{_ADVICE}, and thousands with no point or comma")
        length = read_duration(typed) if isinstance(typed, str) else None
        if length is None or not _SHORTEST <= length <= _LONGEST:
            raise ValueError(_ADVICE)
        return length

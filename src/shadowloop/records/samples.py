"""The keys that choose the runs which a candidate or a judge is given."""

from collections.abc import Iterable

import orjson
from pydantic import Field, field_validator

from shadowloop.records.config_table import Table


class SampleKeys(Table):
    sample: float = Field(default=1.0, ge=0, le=1)
    only: dict[str, tuple[str, ...]] = {}

    @field_validator("only", mode="before")
    @classmethod
    def _one_value_or_several(cls, only: object) -> object:
        if not isinstance(only, dict):
            return only
        lists = {key: value if isinstance(value, list) else [value] for key, value in only.items()}
        return {
            key: [str(value).lower() if isinstance(value, bool) else value for value in values]
            for key, values in lists.items()
        }


def selection(choosers: Iterable[SampleKeys]) -> bytes:
    """Which runs they take, in a form for a digest."""
    chosen = [value for each in choosers for value in (each.sample, each.only)]
    return orjson.dumps(chosen, option=orjson.OPT_SORT_KEYS)

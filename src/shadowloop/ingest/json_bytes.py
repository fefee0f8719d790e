"""Parse JSON within a limit, also where JavaScript has cut text inside a surrogate pair."""

import re

import numpy as np
import orjson

from shadowloop.records.capacity import MOST_REQUEST_JSON_VALUES
from shadowloop.records.errors import TooLarge

_UP_TO_A_LONE_HALF = re.compile(
    rb"(?:[^\\]++|\\ud[89ab]\w\w\\ud[c-f]\w\w|\\(?!ud[89a-f]\w\w).)*+\\u(\w{4})",
    re.IGNORECASE | re.DOTALL,
)
_BEFORE_A_VALUE = b",[{"
_COUNTED_AT_A_TIME = 2**20


def load_json(data: bytes, most_values: int = MOST_REQUEST_JSON_VALUES) -> object:
    """A lone half becomes U+FFFD. Raises `orjson.JSONDecodeError` or `TooLarge`."""
    if len(data) > most_values and _has_more_values(data, most_values):
        raise TooLarge(f"the JSON has over {most_values:,} values; split it into smaller parts")
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    mended, position = bytearray(data), 0
    while found := _UP_TO_A_LONE_HALF.match(data, position):
        position = found.end()
        mended[found.start(1) : position] = b"fffd"
    return orjson.loads(mended)


def _has_more_values(data: bytes, most: int) -> bool:
    """Three bytes can become an object of a hundred, so values are counted before parsing."""
    if sum(map(data.count, _BEFORE_A_VALUE)) <= most:
        return False
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    values, was_in_string = 0, False
    for start in range(0, len(text), _COUNTED_AT_A_TIME):
        part = text[start : start + _COUNTED_AT_A_TIME]
        in_string = np.logical_xor.accumulate(part == ord('"')) ^ was_in_string
        outside = part[~in_string].tobytes()
        values += sum(map(outside.count, _BEFORE_A_VALUE))
        was_in_string = in_string[-1]
        if values > most:
            return True
    return False

"""Parse JSON that may hold half of a surrogate pair, as text that JavaScript has cut does."""

import re

import orjson

_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


def load_json(data: bytes) -> object:
    """The lone half becomes U+FFFD. Raises `orjson.JSONDecodeError`."""
    return orjson.loads(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data))

"""What is masked before it is exported or stored, and how a mask is recognised afterwards."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from shadowloop.records.settings import check_selective, read_switch

KEY_VARIABLE = "SHADOWLOOP_MASK_KEY"
MASKED_DOMAIN = "masked.invalid"
MASK = re.compile(rf"\[masked:[\w:-]+\]|(?:[0-9a-f]{{12}}|someone)@{re.escape(MASKED_DOMAIN)}")


def contains_mask(text: str) -> bool:
    """Return whether the text contains a mask."""
    return "masked" in text and MASK.search(text) is not None


def contains_shared_mask(text: str) -> bool:
    """Return whether the text has a mask made without a key, which all values of a kind share."""
    masks = MASK.findall(text) if "masked" in text else ()
    return any(not re.search(r"[0-9a-f]{12}[\]@]", mask) for mask in masks)


def mask_kinds(text: str) -> set[tuple[str, bool]]:
    """Return the kind of each mask in a text, and whether that mask was made with a key."""
    masks = MASK.findall(text) if "masked" in text else ()
    return {(kind_of(mask), not contains_shared_mask(mask)) for mask in masks}


def kind_of(mask: str) -> str:
    """Return the kind of value that a mask stands for, such as "email"."""
    return "email" if "@" in mask else mask.strip("[]").split(":")[1]


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """The kinds of value that are masked.

    With a key in the variable `key_env`, equal values get equal pseudonyms, so that calls can still
    be compared. Without one, all values of a kind get the same mask, and whether two of them are
    equal is unknown.
    """

    secrets: bool = True
    """Whether to mask passwords, keys and tokens."""

    cards: bool = True
    """Whether to mask card numbers."""

    emails: bool = False
    """Whether to mask e-mail addresses. Each mask is an address at `masked.invalid`."""

    phones: bool = False
    """Whether to mask phone numbers, and the values of fields that are named like `phone`."""

    patterns: Mapping[str, str] = field(default_factory=dict)
    """Further kinds, each as a name of your choice and a regular expression."""

    key_env: str = KEY_VARIABLE
    """The environment variable that holds the key for pseudonyms."""

    def __post_init__(self) -> None:
        for name in ("secrets", "cards", "emails", "phones"):
            # The value may come from `os.environ.get`. Only a clear "off" stops masking.
            value = getattr(self, name)
            is_on = (
                getattr(Privacy, name) if value in (None, "") else read_switch(value) is not False
            )
            object.__setattr__(self, name, is_on)
        for name, pattern in self.patterns.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f'the pattern name "{name}" may hold letters, digits, _ and -')
            try:
                check_selective(pattern)
            except ValueError as error:
                raise ValueError(f'the pattern "{name}": {error}') from None

    @property
    def needs_key(self) -> bool:
        """Whether it masks values that tools are called with, where a shared mask hides errors."""
        return self.emails or self.phones or bool(self.patterns)

"""Find personal data in text, whether or not it has been masked already."""

import re
import secrets

from shadowloop.records.privacy import MASK, Privacy, kind_of
from shadowloop.rules.masking import Masker

# The key only makes equal values equal. No pseudonym is ever stored.
_MASKER = Masker(
    Privacy(emails=True, phones=True),
    secrets.token_hex(),
    ssn=re.compile(r"\b\d{3}-\d\d-\d{4}\b(?!-)"),
)
OF_NO_PERSON = re.compile(
    r"\b(?:support|help|info|contact|sales|billing|service|hello|no-?reply)@"
    r"|\b8(?:00|33|44|55|66|77|88)\)?[ .-](?=\d{3}[ .-]\d)",
    re.IGNORECASE,
)


def fully_masked(text: str) -> str:
    return _MASKER.text(OF_NO_PERSON.sub(" … ", text) if "@" in text or "8" in text else text)


def personal_kinds(text: str) -> list[str]:
    return sorted({kind_of(mask) for mask in MASK.findall(fully_masked(text))})

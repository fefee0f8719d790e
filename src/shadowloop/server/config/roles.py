"""The parts of `serve` that can run in processes of their own."""

import difflib
from collections.abc import Iterable
from typing import Literal, get_args

from shadowloop.records.errors import InputError

Role = Literal["ingest", "assemble", "shadow", "web"]
ROLES: frozenset[Role] = frozenset(get_args(Role))


def roles_named(given: Iterable[str]) -> frozenset[Role] | None:
    """None where none is named. Each text may hold several, with commas between them."""
    names = [name for text in given for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in ROLES:
            near = difflib.get_close_matches(name, ROLES, n=1)
            advice = f'did you mean "{near[0]}"?' if near else f"choose among {listed(ROLES)}"
            raise InputError(f'"{name}" (--role or SHADOWLOOP_ROLES) is not a role; {advice}')
    return frozenset(role for role in ROLES if role in names) or None


def listed(roles: frozenset[Role]) -> str:
    return ", ".join(role for role in get_args(Role) if role in roles)

"""The parts of `serve` that can run in processes of their own."""

import difflib
from collections.abc import Iterable
from typing import Literal, get_args

from shadowloop.records.errors import InputError

Role = Literal["ingest", "assemble", "shadow", "web"]
ROLES: frozenset[Role] = frozenset(get_args(Role))


def parse_roles(values: Iterable[str]) -> frozenset[Role] | None:
    """Return the roles that `values` name, or None if they name none.

    Each value may hold several names, separated by commas.
    """
    names = [name for text in values for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in ROLES:
            matches = difflib.get_close_matches(name, ROLES, n=1)
            advice = (
                f'did you mean "{matches[0]}"?'
                if matches
                else f"choose among {format_roles(ROLES)}"
            )
            raise InputError(f'"{name}" (--role or SHADOWLOOP_ROLES) is not a role; {advice}')
    return frozenset(role for role in ROLES if role in names) or None


def format_roles(roles: frozenset[Role]) -> str:
    """Return the roles as a comma-separated list, in pipeline order."""
    return ", ".join(role for role in get_args(Role) if role in roles)

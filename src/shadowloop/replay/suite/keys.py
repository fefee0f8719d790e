"""The secret behind a suite's stand-ins. It is never in the suite's folder."""

import os
import secrets

from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import InputError
from shadowloop.replay.suite.stand_ins import StandIns

_FILE = "suite.key"


def key_check(key: str) -> str:
    return StandIns(key).digest("check", "").hex()[:12]


def find_key(derived: Derived, check: str | None) -> str:
    """The mask key if one is set, or else the store's own. `check` is that of an earlier one."""
    variable, shelf = derived.config.privacy.key_env, derived.store.shelf
    given = os.environ.get(variable)
    if given and check in (None, key_check(given)):
        return given
    with derived.store.lock("suite-key"):
        try:
            kept = shelf.read(_FILE).decode(errors="replace").strip()
        except FileNotFoundError:
            kept = ""
        if check is None and not kept:
            kept = secrets.token_hex()
            shelf.write(_FILE, f"{kept}\n".encode())
    if check not in (None, key_check(kept)):
        raise InputError(
            "the suite's stand-ins were made with another key, so new cases would not match them; "
            f"set {variable} to that key, which may be in {_FILE} of the store it was drawn from"
        )
    return kept

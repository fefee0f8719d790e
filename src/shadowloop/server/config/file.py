"""Reads `shadowloop.toml` from disk."""

import tomllib
from pathlib import Path

from shadowloop.records.errors import InputError, TooLarge
from shadowloop.server.config.root import Config, parse_config
from shadowloop.server.config.store import MAX_CONFIG_BYTES, MIB
from shadowloop.server.config.user_code import with_user_code

DEFAULT_PATH = Path("shadowloop.toml")


def load_config(path: Path | None) -> Config:
    """Return the configuration in `path`, with the user's code loaded.

    Without a path, `shadowloop.toml` is read if it exists, and otherwise the defaults apply. A file
    that was named must exist.
    """
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    path = path or DEFAULT_PATH
    text = read_config(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    return with_user_code(parse_config(table, str(path)), path.absolute().parent)


def read_config(path: Path) -> str:
    """Return the text of a configuration file. Raises `InputError` if it cannot be read."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise TooLarge(f"{path}: it is over {MAX_CONFIG_BYTES // MIB} MiB")
    return text

"""Read `shadowloop.toml`."""

import tomllib
from pathlib import Path

from shadowloop.ingest.user_code import with_user_code
from shadowloop.records.config import Config, parse_config
from shadowloop.records.errors import InputError

DEFAULT_PATH = Path("shadowloop.toml")


def load_config(path: Path | None) -> Config:
    """A file that was named must exist. The default one need not."""
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    path = path or DEFAULT_PATH
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    return with_user_code(parse_config(table, str(path)), path.absolute().parent)

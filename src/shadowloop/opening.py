"""`open`, kept apart so that `import shadowloop` loads neither DuckDB nor pandas."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from shadowloop.records.errors import require_server

if TYPE_CHECKING:
    from shadowloop.server.report.frames import Frames


def open(
    store: str | PathLike[str] = ".shadowloop", config: str | PathLike[str] | None = None
) -> Frames:
    """Open a store, whose views and report are then read as pandas frames.

    `config` defaults to `shadowloop.toml` in the working directory, if there is one. Raises
    `ShadowloopError` if there is no store, or if only `shadowloop-sdk` is installed.
    """
    require_server("sl.open")
    from shadowloop.server.config.file import load_config
    from shadowloop.server.report.frames import Frames
    from shadowloop.server.storage.store import Store

    return Frames(Store.open(store), load_config(None if config is None else Path(config)))

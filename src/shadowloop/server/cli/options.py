"""The options that commands share, and the set-up of their process and its log."""

import ctypes
import gc
import logging
import os
import platform
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from shadowloop.server.pipeline.warehouse import Warehouse

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # These are from glibc's malloc.h.

DEFAULT_STORE = ".shadowloop"
StoreOption = Annotated[
    str,
    typer.Option(
        "--store",
        metavar="DIR",
        envvar="SHADOWLOOP_STORE",
        help="Use the store in this folder, or at s3://bucket/prefix.",
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar="SHADOWLOOP_CONFIG",
        help="Read the configuration from this file.  [default: shadowloop.toml, if present]",
    ),
]
_CLUSTER_VARIABLE = "SHADOWLOOP_CLUSTER"
ClusterOption = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="ADDRESS",
        envvar=_CLUSTER_VARIABLE,
        help="Assemble on the workers of this Dask scheduler, as in tcp://host:8786.",
    ),
]
PortOption = Annotated[
    int, typer.Option(min=0, max=65535, help="Listen on this port. 0 picks a free one.")
]
SinceOption = Annotated[
    str | None, typer.Option(help="Use only the runs since this time, as in 24h, 7d or 2026-01-31.")
]
MarkdownOption = Annotated[
    bool, typer.Option("--markdown", help="Print the verdict as Markdown, for a pull request.")
]
HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the report as one HTML file.")
]


def open_warehouse(
    store: str, config: Path | None, *, create: bool = False, cluster: str | None = None
) -> "Warehouse":
    """Load the configuration and open the store that a command was given.

    Any command may have to assemble, so the Dask cluster defaults to the one in the environment.
    """
    from shadowloop.server.config.file import load_config
    from shadowloop.server.pipeline.warehouse import Warehouse
    from shadowloop.server.storage.store import Store

    load_arrow_without_pandas()
    settings = load_config(config)
    address = os.environ.get(_CLUSTER_VARIABLE, "") if cluster is None else cluster
    opened = Store.create(store) if create else Store.open(store)
    return Warehouse(opened, settings, address.strip() or None)


def printable(text: str) -> str:
    """Return `text` with the characters escaped that could control a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(text: str) -> str:
    """Return JSON with those characters escaped, and the same values.

    They occur only inside strings.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return level + printable(super().format(record))


def log_to_stderr() -> None:
    """Send the log to standard error, with a level only on warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("shadowloop").setLevel(logging.INFO)
    # Its client logs every retry as an error. We log each fault once, with its cause.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def keep_memory_low() -> None:
    """Tune the allocators, since Arrow and glibc otherwise keep freed memory for each thread."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        # A request's buffers are then used again, where each would be mapped and zeroed anew.
        mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
    gc.set_threshold(50_000, 20, 20)  # Assembly makes many records and hardly any cycles.


def load_arrow_without_pandas() -> None:
    """Load Arrow, and keep it from importing pandas, which takes 30 MB and half a second.

    Arrow looks for pandas only once, when it builds its first array.
    """
    import pyarrow

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)

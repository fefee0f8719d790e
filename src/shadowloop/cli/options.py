"""The options that commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from shadowloop.assembly.derived import Derived

DEFAULT_STORE = ".shadowloop"
StoreOption = Annotated[
    str,
    typer.Option(
        "--store", metavar="DIR", envvar="SHADOWLOOP_STORE", help="A folder, or s3://bucket/prefix."
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar="SHADOWLOOP_CONFIG",
        help="The configuration.  [default: shadowloop.toml, if present]",
    ),
]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]
HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the report as one HTML file.")
]


def open_derived(store: str, config: Path | None, *, create: bool = False) -> "Derived":
    from shadowloop.assembly.derived import Derived
    from shadowloop.ingest.config_file import load_config
    from shadowloop.store.folder import Store

    settings = load_config(config)
    return Derived(Store.create(store) if create else Store.open(store), settings)

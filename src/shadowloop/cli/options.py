"""The options that commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.cli.memory import load_arrow_without_pandas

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
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]
HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the report as one HTML file.")
]


def open_derived(
    store: str, config: Path | None, *, create: bool = False, cluster: str | None = None
) -> "Derived":
    """Any command may have to assemble, so each takes the cluster from the environment."""
    from shadowloop.assembly.derived import Derived
    from shadowloop.ingest.config_file import load_config
    from shadowloop.store.folder import Store

    load_arrow_without_pandas()
    settings = load_config(config)
    address = os.environ.get(_CLUSTER_VARIABLE, "") if cluster is None else cluster
    opened = Store.create(store) if create else Store.open(store)
    return Derived(opened, settings, address.strip() or None)

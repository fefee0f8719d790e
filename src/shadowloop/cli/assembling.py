"""The command that only assembles."""

import logging
from typing import Annotated

import typer

from shadowloop.cli.options import (
    DEFAULT_STORE,
    ClusterOption,
    ConfigOption,
    StoreOption,
    open_derived,
)

log = logging.getLogger("shadowloop")


def assemble(
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Drop the derived tables, and make them again.")
    ] = False,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Go on without the fact files that are missing.")
    ] = False,
    cluster: ClusterOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Bring the derived tables up to the stored facts, then exit."""
    from shadowloop.assembly import assembler

    derived = open_derived(store, config, cluster=cluster)
    assembler.check_cluster(derived)
    if accept_loss:
        for gap in assembler.accept_missing_facts(derived):
            log.info("Going on without commits %s.", gap)
    if rebuild:
        log.info("Rebuilt the tables from %s facts.", f"{assembler.rebuild(derived):,}")
    else:
        assembler.catch_up(derived)
        log.info("The tables are up to date.")

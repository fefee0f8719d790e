"""The `init` command, which writes a first configuration from the stored traffic."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.records.errors import InputError, counted
from shadowloop.server.cli.options import DEFAULT_STORE, ConfigOption, StoreOption, open_warehouse

if TYPE_CHECKING:
    from shadowloop.server.inference.document import AgentSettings

log = logging.getLogger("shadowloop")

_DEFAULT_OUTPUT = "shadowloop.toml"
_STANDARD_OUTPUT = "-"


def init(
    agent: Annotated[
        str | None, typer.Option(help="Write the settings of only this agent.")
    ] = None,
    output: Annotated[
        str,
        typer.Option(metavar="FILE", help='Write this new file. Give "-" for standard output.'),
    ] = _DEFAULT_OUTPUT,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Write a commented shadowloop.toml from the stored traffic.

    It says which tools read, write and hand off, what an error looks like, and which arguments are
    prose or unordered. It suggests rules of order and a candidate. No file is ever overwritten.
    """
    from shadowloop.server.inference.document import write_document

    if output != _STANDARD_OUTPUT and os.path.lexists(output):  # This only saves the reading.
        raise _already_exists(output)
    agents = _infer(store, config, agent)
    document = write_document(agents, agent or "")
    if output == _STANDARD_OUTPUT:
        print(document, end="")
    else:
        _create(output, document)
        log.info("Wrote %s.", output)
    for line in (*map(_summary, agents), *_next_steps(agents, store, output)):
        log.info("%s", line)


def _infer(store: str, config: Path | None, only: str | None) -> list["AgentSettings"]:
    """Return the settings of each recorded agent, the busiest first."""
    from shadowloop.server.analytics.notes import no_such_agent
    from shadowloop.server.analytics.queries import rows, with_tables
    from shadowloop.server.config.demo import DEMO_AGENT
    from shadowloop.server.config.root import DEFAULTS
    from shadowloop.server.inference.document import AgentSettings
    from shadowloop.server.inference.traffic import is_fit_to_write, read_traffic

    if "://" not in store and not _has_files(Path(store)):
        log.info("There is no store at %s yet.", store)
        return []
    warehouse = open_warehouse(store, config)
    known = with_tables(warehouse, ["runs", "agents"], lambda db: rows(db, "known_versions"))
    runs: Counter[str] = Counter()
    for row in known:
        runs[row["agent"]] += row["runs"]
    if not runs:
        log.info("The store at %s has no runs yet.", store)
    elif only is not None and only not in runs:
        raise InputError(no_such_agent(only, known))

    agents = []
    for name, _ in runs.most_common():
        if only not in (None, name):
            continue
        if name == DEMO_AGENT and only is None:
            log.info("%s is left out, because a table would replace its built-in settings.", name)
        elif name == DEFAULTS or not is_fit_to_write(name):
            log.warning(
                "An agent is left out, because its name is %s. Give it another name.",
                '"*"' if name == DEFAULTS else "very long, or may be a secret or personal",
            )
        else:
            agents.append(AgentSettings.infer(read_traffic(warehouse, name)))
    return agents


def _has_files(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _create(path: str, document: str) -> None:
    """Write a new file. Exclusive creation also refuses a link, and a file that has just come."""
    try:
        file = Path(path).open("xb")  # noqa: SIM115
    except FileExistsError:
        raise _already_exists(path) from None
    try:
        with file:
            file.write(document.encode())
    except BaseException:
        Path(path).unlink()  # Half a configuration could load, and would block the next attempt.
        raise


def _already_exists(path: str) -> InputError:
    return InputError(
        f"{path} exists, and init never overwrites a file. Give another path with --output FILE, "
        "or print the settings with --output -"
    )


def _summary(settings: "AgentSettings") -> str:
    reads, writes, handoffs = (
        counted(len(settings.tools_with(effect)), effect) for effect in ("read", "write", "handoff")
    )
    line = (
        f"{settings.agent}: {reads}, {writes} and {handoffs}, "
        f"from {counted(settings.conversations, 'conversation')}."
    )
    if unsure := sum(tool.is_unsure for tool in settings.tools.values()):
        line += f' {unsure:,} of the writes may only read: see the lines marked "unsure".'
    return line


def _next_steps(agents: Sequence["AgentSettings"], store: str, output: str) -> Iterator[str]:
    options = [] if store == DEFAULT_STORE else ["--store", store]
    if not agents:
        yield (
            "The settings are only examples. Next: record an agent with `shadowloop serve`, or "
            "run `shadowloop import FILE`. Then print settings that fit it:"
        )
        yield f"  {shlex.join(['shadowloop', 'init', '--output', '-', *options])}"
        return
    is_printed = output == _STANDARD_OUTPUT
    if not is_printed and output != os.environ.get("SHADOWLOOP_CONFIG", _DEFAULT_OUTPUT):
        options += ["--config", output]
    first = f"put these settings in {_DEFAULT_OUTPUT}" if is_printed else "check read_tools"
    yield f"Next: {first}, and try a model on the stored runs:"
    command = ["shadowloop", "shadow", "--agent", agents[0].agent, "--model", "MODEL", *options]
    yield f"  {shlex.join(command)}"

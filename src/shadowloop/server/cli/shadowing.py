"""The command `shadow`, which tries a candidate on past traffic."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shadowloop.records.errors import InputError, counted, duration
from shadowloop.server.cli.options import (
    DEFAULT_STORE,
    ConfigOption,
    MarkdownOption,
    StoreOption,
    open_warehouse,
)

if TYPE_CHECKING:
    from shadowloop.server.pipeline.warehouse import Warehouse
    from shadowloop.server.shadowing.ad_hoc import AdHocCandidate
    from shadowloop.server.shadowing.plan import ShadowPlan

log = logging.getLogger("shadowloop")

_MIN_LINE_GAP_S, _MAX_LINE_GAP_S = 2.0, 60.0


def shadow(
    agent: Annotated[
        str | None,
        typer.Option(help="Mirror the reference runs of this agent.  [default: the only one]"),
    ] = None,
    candidate: Annotated[
        str | None,
        typer.Option(
            help="Mirror them to this candidate, which is configured or was tried before. With a "
            "model or a prompt, give the new candidate this name."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Try this model.  [default: the recorded one]")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Try this file's text as the whole system prompt."),
    ] = None,
    replace: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OLD", help="Replace this text in the system prompt. Repeat it for several."
        ),
    ] = None,
    with_: Annotated[
        list[str] | None,
        typer.Option(
            "--with", metavar="NEW", help="Put this in its place, once for each --replace."
        ),
    ] = None,
    append: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Add this paragraph at the end of the system prompt."),
    ] = None,
    discard_varying_prompts: Annotated[
        bool,
        typer.Option(
            "--discard-varying-prompts",
            help="Replace the whole system prompt even where the recorded ones vary.",
        ),
    ] = False,
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Ask at this address.  [default: the model's provider]"),
    ] = None,
    api: Annotated[
        str | None,
        typer.Option(help="Call this API: chat, responses, anthropic, gemini or bedrock."),
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read the API key from this variable.")
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="USD",
            help="Let the candidate spend this much today, with its default control and judge.  "
            "[default: its own, or 20]",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(help="Take only conversations begun since then, as in 24h, 7d or 2026-01-31."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Take the newest conversations, up to this many runs.")
    ] = None,
    take_all: Annotated[bool, typer.Option("--all", help="Go on after the verdict is in.")] = False,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="State the expected cost, and ask no model.")
    ] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Ask again where no answer came.")
    ] = False,
    markdown: MarkdownOption = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Try a candidate on stored runs, the newest first, until the verdict is in, and print it.

    It exits with 0 whatever the verdict. `gate` has an exit status for each.
    """
    from shadowloop.server.analytics.links import parse_since
    from shadowloop.server.cli.terminal import print_result
    from shadowloop.server.cli.verdict_markdown import verdict_markdown
    from shadowloop.server.gate.query import read_gate
    from shadowloop.server.shadowing.ad_hoc import as_toml, only_agent, save_table
    from shadowloop.server.shadowing.backfill import Watcher, backfill
    from shadowloop.server.shadowing.plan import plan_shadow

    start = None if since is None else parse_since(since)
    change = _without_none(model=model, **_prompt_keys(prompt_file, replace, with_, append))
    address = _without_none(base_url=base_url, api=api)
    settings = _without_none(
        api_key_env=api_key_env,
        budget_usd_per_day=budget,
        discard_varying_prompts=discard_varying_prompts or None,
    )
    if not change and (address or candidate is None):
        what = "--base-url and --api go with" if address else "give --candidate, or else"
        raise InputError(f"{what} --model, --prompt-file, --replace or --append")

    stored = open_warehouse(store, config)
    agent_name = agent or only_agent(stored)
    prompt_name = (
        prompt_file.stem if prompt_file else "edited-prompt" if replace or append else None
    )
    chosen = _choose_candidate(
        stored, agent_name, candidate, change | address, settings, prompt_name
    )
    name, warehouse, table = chosen
    is_control = name not in warehouse.config.agent(agent_name).candidates

    def has_verdict() -> bool:
        # This is the configuration that `gate` will have, so the two give the same verdict.
        return read_gate(stored, agent_name, name, stage="shadow").verdict != "hold"

    if estimate:
        plan = plan_shadow(
            warehouse, agent_name, name, since=start, limit=limit, retry_failed=retry_failed
        )
        print(*_plan_lines(warehouse, plan), sep="\n")
        return
    stops_early = not (take_all or is_control)

    def announce(plan: "ShadowPlan") -> None:
        if table:
            save_table(agent_name, chosen)
        for line in _plan_lines(warehouse, plan):
            log.info("%s", line)
        if stops_early and plan.conversations:
            if not retry_failed and has_verdict():
                log.info("The verdict is already in, so these are mirrored only with --all.")
            else:
                log.info("It stops as soon as the verdict is in, which may cost far less.")

    with _progress(name) as show_progress:
        watcher = Watcher(announce, show_progress, has_verdict if stops_early else None)
        counts = backfill(
            warehouse,
            agent_name,
            name,
            since=start,
            limit=limit,
            retry_failed=retry_failed,
            watcher=watcher,
        )
    for line in counts.summary():
        log.info("%s", line)
    if table:
        toml = as_toml(agent_name, name, table)
        log.info("\nTo shadow live traffic too, add this to shadowloop.toml:\n\n%s\n", toml)
    if not is_control:
        result = read_gate(stored, agent_name, name, stage="shadow")
        if markdown:
            print(verdict_markdown(result), end="")
        else:
            print_result(result)


def _without_none(**keys: object) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _prompt_keys(
    file: Path | None,
    old: Sequence[str] | None,
    new: Sequence[str] | None,
    appended: Sequence[str] | None,
) -> dict[str, Any]:
    """Return the keys of a candidate's table that the options on the prompt stand for."""
    if len(old or ()) != len(new or ()):
        raise InputError("give one --with for each --replace")
    if file and (old or appended):
        raise InputError("--prompt-file is the whole prompt, so make the edits in that file")
    try:
        whole = file.read_text(encoding="utf-8-sig").strip() if file else None
    except UnicodeDecodeError:
        raise InputError(f"{file}: this is not UTF-8 text; save it as UTF-8") from None
    if whole == "":
        raise InputError(f"{file}: the file is empty")
    edits = [{"old": one, "new": other} for one, other in zip(old or (), new or (), strict=True)]
    return {
        "system_prompt": whole,
        "replace_in_prompt": edits or None,
        "append_to_prompt": "\n\n".join(appended) if appended else None,
    }


def _choose_candidate(
    stored: "Warehouse",
    agent: str,
    name: str | None,
    definition: dict[str, Any],
    settings: dict[str, Any],
    prompt_name: str | None,
) -> "AdHocCandidate":
    """Return the candidate that the options describe, or else the one that they name."""
    from shadowloop.server.shadowing import ad_hoc

    if not settings.get("budget_usd_per_day", 0) < float("inf"):
        raise InputError("--budget takes an amount in US dollars, as in 20")
    if definition or name is None:
        table = definition | settings
        return ad_hoc.add_candidate(stored, agent, table, name=name, prompt_name=prompt_name)
    configured = stored.config.agent(agent).candidates.get(name)
    if not configured and (saved := ad_hoc.load_table(stored, agent, name, settings)):
        return ad_hoc.add_candidate(stored, agent, saved, name=name, prompt_name=None)
    if settings and not configured:
        raise InputError(f'the configuration has no candidate "{name}" for these options to change')
    if settings and configured:
        stored = ad_hoc.with_candidate(stored, agent, name, configured.model_copy(update=settings))
    return ad_hoc.AdHocCandidate(name, stored, {})


def _plan_lines(warehouse: "Warehouse", plan: "ShadowPlan") -> Iterator[str]:
    """Yield what will be asked and where, what it should cost, and what the gate will wait for."""
    from urllib.parse import urlsplit

    from shadowloop.server.cli.options import printable
    from shadowloop.server.shadowing.estimate import describe_cost

    target = plan.experiments[0]
    if not plan.conversations:
        yield "Expected cost: nothing, since no stored conversation is left to mirror."
        return
    host = urlsplit(target.candidate.base_url).hostname
    where = f", at {host}" if target.candidate.mode == "step" else ""
    yield printable(f"Trying {target.title} on the newest conversations of {target.agent}{where}.")
    yield from map(printable, describe_cost(warehouse, plan))
    if waiting := sum(not conversation.can_be_judged for conversation in plan.conversations):
        idle = duration(warehouse.config.agent(target.agent).gate.settle_after_s)
        yield (
            f"Taken last: {counted(waiting, 'conversation')} that the gate cannot count yet. It "
            f"waits until a conversation has been idle for {idle} (settle_after_s)."
        )


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows on standard error how many steps of how many are done."""
    if not sys.stderr.isatty():
        yield _ProgressLines().show
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), "steps", TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(name)
    handlers = [
        handler
        for handler in logging.getLogger().handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr
    ]

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()
        # The bar has put its own stream in place, which prints a line above it.
        for handler in handlers:
            handler.setStream(sys.stderr)

    try:
        yield show
    finally:
        bar.stop()
        for handler in handlers:
            handler.setStream(sys.stderr)


class _ProgressLines:
    """Logs the first steps that are done, then each further tenth, and at least once a minute."""

    def __init__(self) -> None:
        self._done, self._logged_s = 0, time.monotonic()

    def show(self, done: int, total: int) -> None:
        gap_s = time.monotonic() - self._logged_s
        is_due = done - self._done >= total / 10 and gap_s >= _MIN_LINE_GAP_S
        if done < total and (is_due or gap_s >= _MAX_LINE_GAP_S or done > self._done == 0):
            log.info("%s of %s steps done", f"{done:,}", f"{total:,}")
            self._done, self._logged_s = done, time.monotonic()

"""The commands `erase` and `compact`."""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shadowloop.records.errors import InputError, StoreError, counted
from shadowloop.server.cli.options import (
    DEFAULT_STORE,
    ConfigOption,
    StoreOption,
    open_warehouse,
    printable,
)

if TYPE_CHECKING:
    from shadowloop.server.retention.remover import RemovalCounts
    from shadowloop.server.storage.store import Store

_DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")]
_AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_MAX_LISTED = 20
_OUT_OF_REACH = (
    "Kafka's topics of spans and logs, and a Collector's queue, until their own retention ends",
    "backups and snapshots of the store",
    "suites, saved reports, and alerts that were sent",
    "what candidates' and judges' providers, and your other tracing back ends, were sent",
)
_OUT_OF_REACH_IN_A_BUCKET = (
    "the bucket's replicas",
    "copies on other machines: a server drops its own within a minute, a command when it exits, "
    "and a SHADOWLOOP_CACHE that you named when it is next used",
)


def erase(
    conversation: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Erase this conversation or case. Repeat it for several."),
    ] = None,
    user: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Erase this user's conversations. Repeat it for several."),
    ] = None,
    agent: Annotated[
        str | None, typer.Option(help="Erase only the conversations with this agent.")
    ] = None,
    kafka: Annotated[
        str | None,
        typer.Option(
            metavar="BROKERS",
            envvar="SHADOWLOOP_KAFKA_BROKERS",
            help="Also erase them from the dead letters on these Kafka brokers (host:port,...).",
        ),
    ] = None,
    dry_run: _DryRun = False,
    as_json: _AsJson = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Remove all that the store holds of a conversation or a user, and refuse it from then on."""
    from shadowloop.records.kafka import KafkaSettings
    from shadowloop.server.retention import erasure
    from shadowloop.server.retention.erasure import erase_dead_letters

    if not (conversation or user):
        raise InputError("say what to erase, with --conversation ID or --user ID")
    if agent is not None and not agent.strip():
        raise InputError("--agent is empty; leave it out to erase with every agent")
    brokers = KafkaSettings.from_environment(os.environ, kafka)
    warehouse = open_warehouse(store, config)
    counts = erasure.erase(
        warehouse, conversations=conversation or (), users=user or (), agent=agent, dry_run=dry_run
    )
    ids = [*(conversation or ()), *(user or ())]
    known_ids = {*map(str.strip, ids), *(row["id"] for row in counts.conversations)}
    dead = erase_dead_letters(warehouse, brokers, known_ids, dry_run=dry_run)
    out_of_reach = _out_of_reach(warehouse.store)
    if dead.problem:
        out_of_reach.append(f"dead letters that release 0.1.0 wrote: {dead.problem}")
    if as_json:
        erased = {
            "dry_run": dry_run,
            **_counts(counts),
            "conversations": counts.conversations,
            "facts": dict(sorted(counts.facts.items())),
            "paraphrases": counts.paraphrases,
            "alerts": None if dry_run else counts.alerts,
            "dead_letters": dead.letters,
            "out_of_reach": out_of_reach,
            "doubts": counts.doubts,
        }
        print(json.dumps(erased, indent=2))
    elif counts.traces or dead.letters or not counts.doubts:
        lines = _erased_lines(counts, dry_run) if counts.traces else []
        if not (counts.traces or counts.doubts):
            lines = _not_found_lines(ids, agent, dry_run)
        if dead.letters:
            done = "Would empty" if dry_run else "Emptied"
            lines.append(f"{done} {counted(dead.letters, 'dead letter')} in Kafka.")
        lines += ["Out of this command's reach:", *(f"  - {place}" for place in out_of_reach)]
        print(printable("\n".join(lines)))
    problems = [*counts.doubts]
    if brokers and dead.problem:
        problems.append(f"{dead.problem}. Mend that, and run this again.")
    if problems:
        raise StoreError("\n".join(problems))


def compact(
    trust_clock: Annotated[
        bool,
        typer.Option("--trust-clock", help="Expire all that is due, even after a gap in time."),
    ] = False,
    dry_run: _DryRun = False,
    as_json: _AsJson = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Remove what is older than [store] keep, if that is set, and merge the store's files."""
    from shadowloop.server.retention import expiry
    from shadowloop.server.retention.remover import open_remover

    warehouse = open_warehouse(store, config)
    before = expiry.size_of_facts(warehouse.store)
    if dry_run:
        counts = expiry.would_expire(warehouse, trust_clock=trust_clock)
    else:
        with open_remover(warehouse) as remover:
            counts = expiry.expire(warehouse, remover, trust_clock=trust_clock)
        expiry.compact(warehouse)
    after = expiry.size_of_facts(warehouse.store)
    if as_json:
        expired = {"conversations": len(counts.conversations), **_counts(counts)}
        facts = {"before": before._asdict(), "after": after._asdict()}
        print(json.dumps({"dry_run": dry_run, "expired": expired, "facts": facts}, indent=2))
        return
    if warehouse.config.store.keep is None:
        print("Nothing expires, since [store] keep is not set.")
    else:
        print(f"{'Would expire' if dry_run else 'Expired'}: {_summary(counts)}.")
    totals = [before] if dry_run else [before, after]
    sizes = (f"{counted(size.files, 'file')} of {size.bytes / 1e6:,.1f} MB" for size in totals)
    print(f"Facts: {', now '.join(sizes)}.")


def _counts(counts: "RemovalCounts") -> dict[str, Any]:
    return {"runs": counts.runs, "shadow_runs": counts.shadow_runs, "traces": counts.traces}


def _summary(counts: "RemovalCounts") -> str:
    return (
        f"{counted(len(counts.conversations), 'conversation')}, with {counted(counts.runs, 'run')} "
        f"and {counted(counts.shadow_runs, 'shadow run')}"
    )


def _erased_lines(counts: "RemovalCounts", dry_run: bool) -> list[str]:
    lines = [f"{'Would erase' if dry_run else 'Erased'} {_summary(counts)}:"]
    for row in counts.conversations[:_MAX_LISTED]:
        lines.append(f"  {row['agent']}  {row['id']}  {counted(row['runs'], 'run')}")
    if len(counts.conversations) > _MAX_LISTED:
        lines.append(f"  and {len(counts.conversations) - _MAX_LISTED:,} more, which --json lists")
    held = {**counts.facts, "paraphrase": counts.paraphrases, "alert": counts.alerts}
    held["feedback_record"] = held.pop("feedback", 0)
    numbers = (counted(number, kind.replace("_", " ")) for kind, number in held.items() if number)
    return [*lines, f"That is {', '.join(numbers)}, and their rows in every derived table."]


def _not_found_lines(ids: list[str], agent: str | None, dry_run: bool) -> list[str]:
    named = " or ".join(f'"{typed}"' for typed in ids)
    where = f' with the agent "{agent}"' if agent else ""
    lines = [f"The store holds nothing under {named}{where}."]
    if agent:
        lines.append("Other agents were not searched: check the name, or leave out --agent.")
    if any("," in typed for typed in ids):
        lines.append("A comma is part of an id: for several ids, repeat the option.")
    lines.append("If an id is recorded in an attribute of your own, name that in [attributes].")
    return lines if dry_run else [*lines, "Should it still be on its way, it will be refused."]


def _out_of_reach(store: "Store") -> list[str]:
    return [*_OUT_OF_REACH, *(_OUT_OF_REACH_IN_A_BUCKET if store.backend.is_shared else ())]

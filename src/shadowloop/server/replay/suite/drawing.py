"""Drawing a suite from the store, or adding to one what has come since."""

import math
import os
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from shadowloop.records.errors import InputError
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.facts.suites import Manifest, Split, SuiteCase
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.replay.suite import files
from shadowloop.server.replay.suite.anonymising import Anonymiser
from shadowloop.server.replay.suite.cases import DraftCase, build_cases, tolerating_itself
from shadowloop.server.replay.suite.discovery import pooled
from shadowloop.server.replay.suite.shapes import field_words
from shadowloop.server.replay.suite.stand_ins import StandIns
from shadowloop.server.replay.suite.traffic import (
    Staleness,
    StoredTraffic,
    TraitSampler,
    measure,
    read_traffic,
    split_of,
)

_FILE = "suite.key"


def key_check(key: str) -> str:
    return StandIns(key).digest("check", "").hex()[:12]


def find_key(warehouse: Warehouse, check: str | None) -> str:
    """The mask key if one is set, or else the store's own. `check` is that of an earlier one."""
    variable, backend = warehouse.config.privacy.key_env, warehouse.store.backend
    given = os.environ.get(variable)
    if given and check in (None, key_check(given)):
        return given
    with warehouse.store.lock("suite-key"):
        try:
            kept = backend.read(_FILE).decode(errors="replace").strip()
        except FileNotFoundError:
            kept = ""
        if check is None and not kept:
            kept = secrets.token_hex()
            backend.write(_FILE, f"{kept}\n".encode())
    if check not in (None, key_check(kept)):
        raise InputError(
            "the suite's stand-ins were made with another key, so new cases would not match them; "
            f"set {variable} to that key, which may be in {_FILE} of the store it was drawn from"
        )
    return kept


DEFAULT_SIZE = 100
_SPARE = 2_000  # in the pool, beside twice the size


@dataclass(frozen=True)
class SuiteSummary:
    """`available`, `undrawn` and `missing` are about the cases that were open to this drawing.

    `undrawn` counts by reason those that were tried. `missing` are traits that no case has.
    """

    agent: str
    cases: int
    added: int
    held_out: int
    without_writes: int
    write_tools: Sequence[str]
    available: int
    undrawn: Mapping[str, int]
    traits: Mapping[str, int]
    missing: Sequence[str]
    drift: Staleness | None


def draw_suite(
    warehouse: Warehouse, folder: Path, manifest: Manifest, size: int = DEFAULT_SIZE
) -> SuiteSummary:
    files.refuse_if_taken(folder)
    traffic = read_traffic(warehouse, manifest, (), _SPARE + 2 * size)
    return _add(warehouse, folder, manifest, (), traffic, size)


def refresh_suite(
    warehouse: Warehouse, folder: Path, manifest: Manifest, size: int | None = None
) -> SuiteSummary:
    """By default new cases are drawn at the rate at which the earlier ones were."""
    kept = files.read_cases(folder)
    runs = [case.run_id for case in kept if case.run_id]
    traffic = read_traffic(warehouse, manifest, runs, _SPARE + 2 * (size or DEFAULT_SIZE))
    if size is None:
        earlier = traffic.whole.cases - traffic.new.cases
        is_first = manifest.drawn_until is None or not earlier or not kept
        due = DEFAULT_SIZE if is_first else math.ceil(len(kept) * traffic.new.cases / earlier)
        size = min(due, DEFAULT_SIZE)
    drift = measure(warehouse, traffic, warehouse.config.agent(manifest.agent).drift)
    return replace(_add(warehouse, folder, manifest, kept, traffic, size), drift=drift)


def _add(
    warehouse: Warehouse,
    folder: Path,
    manifest: Manifest,
    kept: Sequence[SuiteCase],
    traffic: StoredTraffic,
    size: int,
) -> SuiteSummary:
    key = find_key(warehouse, manifest.key_check)
    taken = {case.id for case in kept}
    pool = [each for each in traffic.pool if _id(each.case_id, manifest, key) not in taken]
    undrawn = Counter({"it is not finished": traffic.unfinished})
    built = _choose(warehouse, manifest, replace(traffic, pool=pool), size, undrawn)
    if not built and not kept:
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in (+undrawn).most_common())
        raise InputError(
            f'no case of agent "{manifest.agent}" can be drawn: {reasons or "none is new"}. '
            "`shadowloop doctor` says what is missing"
        )

    added = list(_finished(warehouse, manifest, built, key))
    drawn = {"key_check": key_check(key), "drawn_until": traffic.until}
    files.add_cases(folder, added, manifest.model_copy(update=drawn))
    traits = Counter(trait for each in built for trait in each.prospect.traits)
    traits.update(traffic.drawn.traits)
    source = traffic.new if manifest.drawn_until else traffic.whole
    cases = [*kept, *added]
    return SuiteSummary(
        agent=manifest.agent,
        cases=len(cases),
        added=len(added),
        held_out=sum(case.split == "holdout" for case in cases),
        without_writes=sum(case.criteria.writes is None for case in cases),
        write_tools=sorted({write.tool for case in added for write in case.criteria.writes or ()}),
        available=source.cases,
        undrawn=dict((+undrawn).most_common()),
        traits=dict(sorted(traits.items())),
        missing=[trait for trait in source.traits if trait not in traits],
        drift=None,
    )


def _choose(
    warehouse: Warehouse,
    manifest: Manifest,
    traffic: StoredTraffic,
    size: int,
    undrawn: Counter[str],
) -> list[DraftCase]:
    """Each split is spread by itself. What one cannot fill of its share goes to the other."""
    agent, named = warehouse.config.agent(manifest.agent), _named(manifest)
    mix = traffic.new if manifest.drawn_until else traffic.whole
    built: dict[Split, list[DraftCase]] = {split: [] for split in get_args(Split)}
    spreads = {
        split: TraitSampler(
            [each for each in traffic.pool if split_of(each.case_id, manifest) == split],
            mix,
            # Rare kinds go where they are seen, and leave the holdout like the traffic.
            covered=traffic.drawn.traits if split == "main" else mix.traits,
        )
        for split in built
    }

    def fill(split: Split, quota: int) -> None:
        own = built[split]
        while offered := spreads[split].offer(quota - len(own), [each.prospect for each in own]):
            for each in build_cases(warehouse, agent, offered, named):
                if isinstance(each, DraftCase):
                    own.append(each)
                else:
                    undrawn[each.reason] += 1

    fill("holdout", round(size * manifest.holdout))
    fill("main", size - len(built["holdout"]))
    fill("holdout", size - len(built["main"]))
    return [*built["main"], *built["holdout"]]


def _finished(
    warehouse: Warehouse, manifest: Manifest, built: Sequence[DraftCase], key: str
) -> Iterator[SuiteCase]:
    agent, named = warehouse.config.agent(manifest.agent), _named(manifest)
    known, stand_ins = pooled(each.personal for each in built), StandIns(key)
    # Secrets never belong in a repository, even where the store may keep them.
    privacy = replace(
        warehouse.config.privacy, secrets=True, cards=False, emails=False, phones=False
    )
    masker = Masker(privacy, key)
    for each in built:
        case_id = each.prospect.case_id
        case = Anonymiser(each.personal, known, stand_ins, masker, named).case(each.case)
        placed = {"id": _id(case_id, manifest, key), "split": split_of(case_id, manifest)}
        yield tolerating_itself(case.model_copy(update=placed), agent)


def _id(case_id: str, manifest: Manifest, key: str) -> str:
    """The store's own id may be a customer's address or ticket."""
    return "case-" + StandIns(key).digest("case", f"{manifest.agent} {case_id}").hex()[:12]


def _named(manifest: Manifest) -> frozenset[str]:
    return frozenset(map(field_words, manifest.fields))

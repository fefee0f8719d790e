"""The drawing of a new suite from the store, and the refreshing of an existing one."""

import math
import os
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from shadowloop.records.errors import InputError
from shadowloop.rules.masking.discovery import pooled
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.masking.people import field_words
from shadowloop.server.facts.suites import Manifest, Split, SuiteCase
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.replay.suite import files
from shadowloop.server.replay.suite.anonymising import Anonymiser
from shadowloop.server.replay.suite.cases import DraftCase, build_cases, tolerate_recorded_findings
from shadowloop.server.replay.suite.stand_ins import StandIns
from shadowloop.server.replay.suite.traffic import (
    Staleness,
    StoredTraffic,
    TraitSampler,
    measure_staleness,
    read_traffic,
    split_of,
)

_KEY_FILE = "suite.key"

DEFAULT_SIZE = 100
# The pool to choose from has this many cases beyond twice the suite's size.
_EXTRA_POOL_SIZE = 2_000


@dataclass(frozen=True)
class SuiteSummary:
    """What a suite holds after it was drawn or refreshed."""

    agent: str
    cases: int
    added: int
    held_out: int
    without_writes: int
    """The number of cases whose expected writes are not filled in."""
    write_tools: Sequence[str]
    available: int
    """The number of stored cases that could be drawn this time."""
    undrawn: Mapping[str, int]
    """The number of cases that were tried and skipped, by reason."""
    traits: Mapping[str, int]
    """The number of the suite's cases with each trait."""
    missing: Sequence[str]
    """The traits of the available cases that no case of the suite has."""
    drift: Staleness | None
    """How far the suite had drifted from the traffic before a refresh."""


def draw_suite(
    warehouse: Warehouse, folder: Path, manifest: Manifest, size: int = DEFAULT_SIZE
) -> SuiteSummary:
    """Draw a new suite of up to `size` cases into an empty folder."""
    files.refuse_if_taken(folder)
    traffic = read_traffic(warehouse, manifest, (), _EXTRA_POOL_SIZE + 2 * size)
    return _add_cases(warehouse, folder, manifest, (), traffic, size)


def refresh_suite(
    warehouse: Warehouse, folder: Path, manifest: Manifest, size: int | None = None
) -> SuiteSummary:
    """Add cases from the traffic since a suite was last drawn.

    By default, new cases are drawn at the same rate as the earlier ones were.
    """
    existing = files.read_cases(folder)
    runs = [case.run_id for case in existing if case.run_id]
    traffic = read_traffic(warehouse, manifest, runs, _EXTRA_POOL_SIZE + 2 * (size or DEFAULT_SIZE))
    if size is None:
        earlier = traffic.whole.cases - traffic.new.cases
        is_first = manifest.drawn_until is None or not earlier or not existing
        proportional = (
            DEFAULT_SIZE if is_first else math.ceil(len(existing) * traffic.new.cases / earlier)
        )
        size = min(proportional, DEFAULT_SIZE)
    drift = measure_staleness(warehouse, traffic, warehouse.config.agent(manifest.agent).drift)
    return replace(_add_cases(warehouse, folder, manifest, existing, traffic, size), drift=drift)


def find_key(warehouse: Warehouse, check: str | None) -> str:
    """Return the key for stand-ins: the mask key if one is set, or else the store's own.

    `check` is the fingerprint of the key that an existing suite was drawn with. If neither key has
    it, an `InputError` is raised.
    """
    variable, backend = warehouse.config.privacy.key_env, warehouse.store.backend
    given = os.environ.get(variable)
    if given and check in (None, key_check(given)):
        return given
    with warehouse.store.lock("suite-key"):
        try:
            stored = backend.read(_KEY_FILE).decode(errors="replace").strip()
        except FileNotFoundError:
            stored = ""
        if check is None and not stored:
            stored = secrets.token_hex()
            backend.write(_KEY_FILE, f"{stored}\n".encode())
    if check not in (None, key_check(stored)):
        raise InputError(
            "the suite's stand-ins were made with another key, so new cases would not match them; "
            f"set {variable} to that key, which may be in {_KEY_FILE} "
            "of the store it was drawn from"
        )
    return stored


def key_check(key: str) -> str:
    """Return a fingerprint of a key, by which a suite recognises the key that it was drawn with."""
    return StandIns(key).digest("check", "").hex()[:12]


def _add_cases(
    warehouse: Warehouse,
    folder: Path,
    manifest: Manifest,
    existing: Sequence[SuiteCase],
    traffic: StoredTraffic,
    size: int,
) -> SuiteSummary:
    key = find_key(warehouse, manifest.key_check)
    taken = {case.id for case in existing}
    pool = [
        stored for stored in traffic.pool if _case_id(stored.case_id, manifest, key) not in taken
    ]
    undrawn = Counter({"it is not finished": traffic.unfinished})
    drafts = _choose_cases(warehouse, manifest, replace(traffic, pool=pool), size, undrawn)
    if not drafts and not existing:
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in (+undrawn).most_common())
        raise InputError(
            f'no case of agent "{manifest.agent}" can be drawn: {reasons or "none is new"}. '
            "`shadowloop doctor` says what is missing"
        )

    added = list(_anonymised_cases(warehouse, manifest, drafts, key))
    drawn = {"key_check": key_check(key), "drawn_until": traffic.until}
    files.add_cases(folder, added, manifest.model_copy(update=drawn))
    traits = Counter(trait for draft in drafts for trait in draft.stored_case.traits)
    traits.update(traffic.drawn.traits)
    source = traffic.new if manifest.drawn_until else traffic.whole
    cases = [*existing, *added]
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


def _choose_cases(
    warehouse: Warehouse,
    manifest: Manifest,
    traffic: StoredTraffic,
    size: int,
    undrawn: Counter[str],
) -> list[DraftCase]:
    """Sample each split separately. If one cannot fill its share, the other gets the remainder."""
    agent, personal_fields = warehouse.config.agent(manifest.agent), _personal_fields(manifest)
    shares = traffic.new if manifest.drawn_until else traffic.whole
    drafts: dict[Split, list[DraftCase]] = {split: [] for split in get_args(Split)}
    samplers = {
        split: TraitSampler(
            [stored for stored in traffic.pool if split_of(stored.case_id, manifest) == split],
            shares,
            # Rare traits go to the main split, so that the holdout resembles the traffic.
            covered=traffic.drawn.traits if split == "main" else shares.traits,
        )
        for split in drafts
    }

    def fill(split: Split, quota: int) -> None:
        chosen = drafts[split]
        while offered := samplers[split].offer(
            quota - len(chosen), [draft.stored_case for draft in chosen]
        ):
            for draft in build_cases(warehouse, agent, offered, personal_fields):
                if isinstance(draft, DraftCase):
                    chosen.append(draft)
                else:
                    undrawn[draft.reason] += 1

    fill("holdout", round(size * manifest.holdout))
    fill("main", size - len(drafts["holdout"]))
    fill("holdout", size - len(drafts["main"]))
    return [*drafts["main"], *drafts["holdout"]]


def _anonymised_cases(
    warehouse: Warehouse, manifest: Manifest, drafts: Sequence[DraftCase], key: str
) -> Iterator[SuiteCase]:
    """Yield the drafts anonymised, with their ids and splits."""
    agent, personal_fields = warehouse.config.agent(manifest.agent), _personal_fields(manifest)
    known, stand_ins = pooled(draft.personal for draft in drafts), StandIns(key)
    # Secrets never belong in a repository, even where the store may keep them.
    privacy = replace(
        warehouse.config.privacy, secrets=True, cards=False, emails=False, phones=False
    )
    masker = Masker(privacy, key)
    for draft in drafts:
        case_id = draft.stored_case.case_id
        case = Anonymiser(draft.personal, known, stand_ins, masker, personal_fields).case(
            draft.case
        )
        placed = {"id": _case_id(case_id, manifest, key), "split": split_of(case_id, manifest)}
        yield tolerate_recorded_findings(case.model_copy(update=placed), agent)


def _case_id(case_id: str, manifest: Manifest, key: str) -> str:
    """Return a case's id in the suite.

    It is a hash, since the stored id may be a customer's address.
    """
    return "case-" + StandIns(key).digest("case", f"{manifest.agent} {case_id}").hex()[:12]


def _personal_fields(manifest: Manifest) -> frozenset[str]:
    return frozenset(map(field_words, manifest.fields))

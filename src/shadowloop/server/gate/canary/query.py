"""The queries that find a canary and the version before it, and load their traffic."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shadowloop.server.analytics.cache import QueryCache
from shadowloop.server.analytics.queries import ANALYSING, Connection, Queries, Row, with_tables
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.gate.canary.comparison import Comparison, compare_latest_release
from shadowloop.server.gate.canary.traffic import CanaryTraffic
from shadowloop.server.gate.canary.verdict import judge_canary
from shadowloop.server.gate.results import GateResult, GateTarget
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.stats.matching import MAX_PARTNERS

_SQL = Queries("shadowloop.server.gate.canary")
_TABLES = (
    *("runs", "trial_runs", "conversations", "tool_calls", "findings"),
    "pair_summaries",
)

# A version is a canary until both of these have passed since it was left to serve alone.
_HORIZON_S = 24 * 3600
_HORIZON_CONVERSATIONS = 500

_MAX_CONVERSATIONS = 20_000
_MAX_CANARIES = 3
_NEIGHBOURS = 20
"""As in `sql/neighbours.sql`."""
_MAX_BROKEN_PREDECESSORS = 3
_MAX_AGE_S = 5.0


@dataclass(frozen=True)
class Canary:
    """A canary's verdict, and the comparison behind it."""

    result: GateResult
    comparison: Comparison

    @property
    def active_s(self) -> float:
        """When the last conversation that was judged was last heard of."""
        return float(self.comparison.traffic["active_s"][self.comparison.is_canary].max())

    def is_rejected_at(self, alpha: float) -> bool:
        """Return whether it is rejected, and would be at this stricter level too."""
        if self.result.verdict != "reject":
            return False
        own = self.comparison
        limits = own.limits.model_copy(update={"alpha": min(alpha, own.limits.alpha)})
        return bool(Comparison(own.traffic, limits, own.now_s).broken)


_CACHE: QueryCache[tuple[Canary | None]] = QueryCache(max_entries=32)
_VERSIONS: QueryCache[list[Row]] = QueryCache(max_entries=32)


def read_canary(warehouse: Warehouse, target: GateTarget, now_s: float) -> Canary | None:
    """Return the verdict on a candidate's live traffic, or None if it is no canary."""
    settings = warehouse.config.agent(target.agent)
    version = settings.version_of(target.candidate)
    versions = [row["version"] for row in _versions(warehouse, target.agent)]
    if version not in versions or len(versions) < 2:
        return None

    def read() -> tuple[Canary | None]:
        loaded = with_tables(
            warehouse, _TABLES, lambda tables: _load(tables, target, settings), ANALYSING
        )
        if loaded is None:
            return (None,)
        reference, traffic = loaded
        comparison = compare_latest_release(traffic, settings.gate, now_s)
        subject = replace(target, reference=reference, basis="live traffic")
        return (Canary(judge_canary(comparison, subject, version), comparison),)

    def is_valid(cached: tuple[Canary | None]) -> bool:
        last = cached[0].comparison if cached[0] else None
        return last is None or last.now_s - _MAX_AGE_S <= now_s < last.expires_s

    return _CACHE.get_current(warehouse, (target, version, settings.gate), read, is_valid)[0]


def recent_canaries(
    warehouse: Warehouse, agent: str | None, now_s: float, active_within_s: float | None = None
) -> list[Canary]:
    """Return the newest few canaries of an agent, or of each agent.

    With `active_within_s`, return only those that are being judged on traffic that recent.
    """
    by_agent = defaultdict[str, list[Row]](list)
    for row in _versions(warehouse, agent):
        by_agent[row["agent"]].append(row)
    since_s = 0 if active_within_s is None else now_s - active_within_s
    found = []
    for name, versions in by_agent.items():
        if len(versions) < 2:  # Most agents have one version, and each would cost a query.
            continue
        settings = warehouse.config.agent(name)
        shipped = {settings.version_of(candidate): candidate for candidate in settings.candidates}
        active = [row for row in versions if _may_be_judged(row, versions, since_s)]
        for version in (row["version"] for row in active[:_MAX_CANARIES]):
            target = GateTarget(agent=name, candidate=shipped.get(version, version))
            found.append(read_canary(warehouse, target, now_s))
    return [canary for canary in found if canary and canary.active_s >= since_s]


def _may_be_judged(version: Row, versions: Sequence[Row], since_s: float) -> bool:
    """Return whether a version may have been a canary since then. This spares a large query."""
    others_s = max((row["active_s"] for row in versions if row is not version), default=0)
    is_new = others_s + _HORIZON_S >= since_s or version["runs"] <= _MAX_CONVERSATIONS
    return bool(version["active_s"] >= since_s and is_new)


def _versions(warehouse: Warehouse, agent: str | None) -> list[Row]:
    def read() -> list[Row]:
        return with_tables(
            warehouse, ["runs"], lambda tables: _SQL.rows(tables, "versions", agent=agent)
        )

    return _VERSIONS.get_current(warehouse, agent, read, lambda _: True)


def _load(
    tables: Connection, target: GateTarget, settings: AgentConfig
) -> tuple[str, CanaryTraffic] | None:
    """Return the version to compare with, and the traffic of both."""
    version = settings.version_of(target.candidate)
    _SQL.execute(tables, "live", agent=target.agent)
    [edit] = _SQL.rows(tables, "edited", agent=target.agent, candidate=target.candidate)

    def load(reference: str | None) -> tuple[str, CanaryTraffic] | None:
        if reference is None or reference == version:
            return None
        table = _SQL.table(
            tables,
            "conversations",
            canary=version,
            reference=reference,
            since_s=edit["edited_s"] or 0.0,
            horizon_s=_HORIZON_S,
            horizon_conversations=_HORIZON_CONVERSATIONS,
            max_conversations=_MAX_CONVERSATIONS,
            partners=MAX_PARTNERS,
        )
        traffic = CanaryTraffic.of(table)
        return (reference, traffic) if 0 < traffic.is_canary.sum() < len(table) else None

    if target.reference:
        return load(target.reference)
    is_declared = target.candidate in settings.candidates
    before = _version_before(tables, version, is_declared)
    if (before or is_declared) and (pinned := load(settings.reference)):
        return pinned
    loaded = load(before)
    # A fix for a broken release must be as good as the last release that worked.
    for _ in range(_MAX_BROKEN_PREDECESSORS):
        if loaded is None or not _was_broken_before(loaded[1]):
            break
        earlier = load(_version_before(tables, loaded[0], False))
        if earlier is None:
            break
        loaded = earlier
    return loaded


def _version_before(tables: Connection, version: str, is_declared: bool) -> str | None:
    """Return the version that had most of the traffic when this one began."""
    around = [row["version"] for row in _SQL.rows(tables, "neighbours", version=version)]
    if version not in around:
        return None
    first = around.index(version)
    # In a new store, the canary may have had one of the first conversations by chance.
    opening = around[:_NEIGHBOURS]
    others = Counter(name for name in opening if name != version)
    if not others:
        return None
    [(other, count)] = others.most_common(1)
    is_minority = count > opening.count(version) and version in around[opening.index(other) :]
    return other if first or is_declared or is_minority else None


def _was_broken_before(traffic: CanaryTraffic) -> bool:
    """Return whether the reference failed nearly always before the canary began."""
    failed = traffic["failures"][: traffic.is_canary.argmax()][-_NEIGHBOURS:] > 0
    return bool(len(failed) and failed.mean() >= 0.9)

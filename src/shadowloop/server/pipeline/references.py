"""Each agent's reference version: the configured one, or else the one that is live.

The version that was seen first is the default, until `find_deploys` finds that another took over.
That rule reads no clock. The result depends only on the stored conversations and on the checkpoint
that a removal leaves, so a rebuild finds the same.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
from duckdb import DuckDBPyConnection

from shadowloop.records.base import derive_id
from shadowloop.records.runs import Run
from shadowloop.server.pipeline.rows import Rows
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.pipeline.trials import Trial
from shadowloop.server.pipeline.warehouse import Reached, Warehouse
from shadowloop.server.storage.backend import Lock
from shadowloop.server.storage.state_files import REMOVALS, read_state, write_state

WINDOW = 100
"""How many conversations each decision looks at. The counts below are out of these."""

_MAJORITY = 80
_LONG_STREAK = 20
_SHORT_STREAK = 5
_SILENCE_NS = 600 * 10**9

_CENTURY_NS = 100 * 365 * 86_400 * 10**9
_BEGINNING_NS, _END_NS = -2 * _CENTURY_NS, 2 * _CENTURY_NS
_READ_AHEAD = 2 * WINDOW
_LOOK_BACK_NS = 600 * 10**9
_QUERY = (files(__package__) / "sql" / "live_conversations.sql").read_text(encoding="utf-8")

IndexRow = Mapping[str, Any]


class FirstSeen(NamedTuple):
    """A run that may be its agent's first. The checkpoint stores these fields, in this order."""

    received_ns: int
    started_ns: int
    version: str | None
    run_digest: str
    """A digest in place of the run's id, since this record outlasts the run's erasure."""


class LiveConversation(NamedTuple):
    """A conversation of live traffic, as the search for deploys sees it."""

    order_ns: int
    """When it began. Those without times come before all others, in order of arrival."""
    received_ns: int
    version: str | None
    is_repeated: bool
    """Whether its case was tried again later, as the cases of a test suite are."""


class Deploy(NamedTuple):
    """The point at which a version took over the traffic."""

    order_ns: int
    version: str | None


class DeployHistory(NamedTuple):
    """What an agent's live conversations have shown so far."""

    deploys: Sequence[Sequence[Any]] = ()
    """The fields of each `Deploy`, the oldest first."""
    newest_ns: int = _BEGINNING_NS
    live_versions: Sequence[str | None] = ()
    alone_after_ns: int | None = None
    """Only the live version has conversations after this, so more of them change nothing."""


class References:
    """The references during one batch. They go from one segment to the next in its state."""

    def __init__(self, warehouse: Warehouse, state: Mapping[str, Any]) -> None:
        self._warehouse = warehouse
        self._before = state
        self._first = {
            name: FirstSeen(*fields) for name, fields in state.get("first_seen", {}).items()
        }
        self._checkpoints = _histories(state.get("checkpoints", {}))
        self._histories = _histories(state.get("histories", {}))
        self._references_before = self._references()
        self._rows_before = self._agent_rows()
        # For each agent, the period in which its conversations have changed.
        self._changed: dict[str, tuple[int, int]] = {}

    def of(self, agent: str) -> str | None:
        """Return the agent's reference version."""
        default = self._defaults(agent)[-1] if agent in self._first else None
        return self._warehouse.config.agent(agent).reference or default

    def load_checkpoint(self) -> None:
        """Go on from what the last removal saved. For new tables, and after a removal."""
        saved = _read_checkpoint(self._warehouse)
        self._checkpoints = _histories(saved.get("checkpoints", {}))
        self.observe(
            (name, FirstSeen(*fields)) for name, fields in saved.get("first_seen", {}).items()
        )
        self._changed = dict.fromkeys(self._first, (_BEGINNING_NS, _END_NS))

    def observe(self, candidates: Iterable[tuple[str, FirstSeen]]) -> None:
        """Note each agent's first run, which can change when facts are read out of order."""
        for agent, first_seen_run in candidates:
            first = self._first.get(agent)
            is_revised = (
                first and first.run_digest == first_seen_run.run_digest and first != first_seen_run
            )
            if first is None or first_seen_run[:2] < first[:2] or is_revised:
                self._first[agent] = first_seen_run
                self._changed[agent] = _BEGINNING_NS, _END_NS

    def follow_traffic(
        self, replaced: Collection[IndexRow], new_index: pa.Table | None
    ) -> set[str]:
        """Update the deploys, and return the agents whose cases must be compared again.

        Args:
            replaced: The rows in the index of the cases that this batch changes.
            new_index: The rows that take their place.
        """
        assumed = self._references()
        new_index = new_index or SCHEMAS["index"].empty_table()
        columns = ["agent", "case_key", *LiveConversation._fields]
        old, new = _traffic(replaced), _traffic(new_index.select(columns).to_pylist())
        for entry in old ^ new:
            agent, _, conversation = entry
            if entry not in new or not self._add_without_query(agent, conversation):
                times_ns = *self._changed.get(agent, ()), conversation.order_ns
                self._changed[agent] = min(times_ns), max(times_ns)

        def update(connection: DuckDBPyConnection) -> dict[str, DeployHistory]:
            revisions = pa.array([row["revision"] for row in replaced], pa.int64())
            connection.register("replaced", pa.table({"revision": revisions}))
            connection.register("new_index", new_index)
            return {
                agent: self._updated_history(connection, agent, *period)
                for agent, period in self._changed.items()
            }

        if self._changed:
            self._histories.update(self._warehouse.segments.read(update, ["index"]))
        return {
            agent
            for agent, now in self._references().items()
            if now != assumed[agent] or now != self._references_before.get(agent, now)
        }

    def write(self, rows: Rows) -> tuple[dict[str, Any], list[int]]:
        """Rewrite the `agents` table if need be. Return the state and the replaced revisions."""
        state = {
            "first_seen": {agent: list(first) for agent, first in self._first.items()},
            "checkpoints": {agent: list(history) for agent, history in self._checkpoints.items()},
            "histories": {agent: list(history) for agent, history in self._histories.items()},
            "agents_revision": self._before.get("agents_revision"),
            "references_revision": self._before.get("references_revision"),
        }
        if self._references() != self._references_before:
            state["references_revision"] = rows.revision
        if (agent_rows := self._agent_rows()) == self._rows_before:
            return state, []
        for row in agent_rows:
            rows.add("agents", **row)
        replaced = self._before.get("agents_revision")
        return {**state, "agents_revision": rows.revision}, [] if replaced is None else [replaced]

    def _references(self) -> dict[str, str | None]:
        return {agent: self.of(agent) for agent in self._first}

    def _defaults(self, agent: str) -> list[str | None]:
        """Return each default reference that the agent has had, the present one last."""
        deploys = self._histories.get(agent, DeployHistory()).deploys
        return [self._first[agent].version, *(version for _, version in deploys)]

    def _agent_rows(self) -> list[dict[str, Any]]:
        agent_rows = []
        for agent in self._first:
            reference = self.of(agent)
            is_configured = self._warehouse.config.agent(agent).reference
            earlier = [] if is_configured else self._defaults(agent)[:-1]
            agent_rows.append(
                {
                    "agent": agent,
                    "reference": reference,
                    "live_versions": list(
                        self._histories.get(agent, DeployHistory()).live_versions
                    ),
                    "previous_reference": earlier[-1] if earlier else None,
                    "retired_versions": [old for old in dict.fromkeys(earlier) if old != reference],
                }
            )
        return agent_rows

    def _add_without_query(self, agent: str, added: LiveConversation) -> bool:
        """Take in a new conversation without a query, if it cannot change anything."""
        history = self._histories.get(agent, DeployHistory())
        if history.alone_after_ns is None or added.order_ns <= history.alone_after_ns:
            return False
        if added.is_repeated or added.version not in history.live_versions:
            return False
        self._histories[agent] = history._replace(newest_ns=max(history.newest_ns, added.order_ns))
        return True

    def _updated_history(
        self, connection: DuckDBPyConnection, agent: str, from_ns: int, to_ns: int
    ) -> DeployHistory:
        """Find the deploys again, given that only conversations in this period have changed."""
        first, checkpoint = self._first[agent], self._checkpoints.get(agent, DeployHistory())
        before = self._histories.get(agent, checkpoint)
        old = [Deploy(_BEGINNING_NS, first.version), *map(Deploy._make, before.deploys)]
        if from_ns <= checkpoint.newest_ns:
            from_ns = checkpoint.newest_ns + 1
            deploys = [old[0], *map(Deploy._make, checkpoint.deploys)]
        else:
            deploys = [deploy for deploy in old if deploy.order_ns < from_ns]
        to_ns = max(from_ns, to_ns)
        conversations, has_oldest = _load_conversations(connection, agent, from_ns, to_ns)
        deploys += find_deploys(
            conversations, from_ns=from_ns, serving=deploys[-1].version, first_seen=first
        )
        last = deploys[-1]

        if sum(conversation.order_ns > to_ns for conversation in conversations) >= _READ_AHEAD:
            # Newer ones are unread. If the change has had no lasting effect, they need not be read.
            read_ns = conversations[-1].order_ns
            old_last = [deploy for deploy in old if deploy.order_ns <= read_ns][-1]
            is_recent = max(last.order_ns, old_last.order_ns) >= conversations[-WINDOW].order_ns
            if last.version != old_last.version or is_recent:
                return self._updated_history(connection, agent, from_ns, _END_NS)
            deploys += [deploy for deploy in old if deploy.order_ns > read_ns]
            alone_ns = before.alone_after_ns
            return before._replace(
                deploys=[list(deploy) for deploy in deploys[1:]],
                alone_after_ns=None if alone_ns is None else max(alone_ns, read_ns),
            )

        live = live_versions(conversations, last.order_ns)
        alone_after_ns = None
        if live == [last.version]:
            others = (
                conversation.order_ns
                for conversation in conversations
                if conversation.version != last.version
            )
            unread_ns = _BEGINNING_NS if has_oldest else conversations[0].order_ns
            alone_after_ns = max(last.order_ns, unread_ns, *others)
        newest_ns = max(
            [checkpoint.newest_ns, *(conversation.order_ns for conversation in conversations[-1:])]
        )
        return DeployHistory(
            [list(deploy) for deploy in deploys[1:]], newest_ns, live, alone_after_ns
        )


def first_seen_candidates(runs: Iterable[Run]) -> list[tuple[str, FirstSeen]]:
    """Return each run that could be its agent's first, with that agent."""
    found = []
    for run in runs:
        # Until a run is complete, its agent and version may not be known.
        if run.complete and run.source not in ("shadow", "replay"):
            # An operator's list of actions cannot be mirrored, so other runs come before it.
            is_list = run.source == "human" and not run.steps
            received_ns = run.received_ns + is_list * _CENTURY_NS
            began_ns = run.began_ns if run.started_ns else 0
            first_seen_run = FirstSeen(received_ns, began_ns, run.version, derive_id(run.run_id))
            found.append((run.agent, first_seen_run))
    return found


def case_columns(trials: Sequence[Trial]) -> dict[str, Any]:
    """Return what a case's row in the index says about live traffic and the reference.

    Only the attempt that arrived first can be live traffic, and only if it has no trial number.
    """
    columns: dict[str, Any] = {}
    if len(trials) > 1:
        columns["compared_agent"] = trials[0].first.agent
    starts = [
        trial.first
        for trial in trials
        if trial.first.source == "live" or (trial.first.by_human and trial.first.steps)
    ]
    first = min(starts, key=lambda run: (run.received_ns, run.time_ns, run.run_id), default=None)
    is_numbered = any(trial.first is first and trial.number is not None for trial in trials)
    if first and first.complete and not first.by_human and not is_numbered:
        live = LiveConversation(
            order_ns=first.began_ns if first.has_times else first.received_ns - _CENTURY_NS,
            received_ns=first.received_ns,
            version=first.version,
            is_repeated=any(run is not first and not run.by_human for run in starts),
        )
        columns.update(live._asdict(), agent=first.agent)
    return columns


def save_checkpoint(warehouse: Warehouse, lock: Lock, reached: Reached) -> None:
    """Store each agent's first version and deploys, to outlast the runs that showed them.

    The holder of the lock on removals calls this before any fact is deleted.
    """
    state = warehouse.state(reached)
    histories = _histories(state.get("histories", {}))
    checkpoint = {
        "first_seen": state.get("first_seen"),
        "checkpoints": {
            agent: [history.deploys, history.newest_ns] for agent, history in histories.items()
        },
    }
    if checkpoint["first_seen"] and checkpoint != _read_checkpoint(warehouse):
        write_state(
            warehouse.store.backend, _checkpoint_name(warehouse), orjson.dumps(checkpoint), lock
        )


def find_deploys(
    conversations: Sequence[LiveConversation],
    *,
    from_ns: int,
    serving: str | None,
    first_seen: FirstSeen,
) -> Iterator[Deploy]:
    """Yield the deploys at or after `from_ns`.

    Args:
        conversations: In order, with the `WINDOW` before `from_ns` if there are that many.
        from_ns: Where to start deciding.
        serving: The version that had the traffic just before `from_ns`.
        first_seen: The first run of this agent that the store received.
    """
    versions = [conversation.version for conversation in conversations]
    for end, conversation in enumerate(conversations, start=1):
        if conversation.version == serving or conversation.order_ns < from_ns:
            continue
        window = slice(max(end - WINDOW, 0), end)
        if _has_most_traffic(versions[window], serving) or _serves_alone(
            conversations[window], versions[window], first_seen
        ):
            serving = conversation.version
            yield Deploy(conversation.order_ns, serving)


def live_versions(conversations: Sequence[LiveConversation], deployed_ns: int) -> list[str | None]:
    """Return the versions of the newest conversations since the last deploy, the newest first.

    There are none if most of those conversations turned out to be trials.
    """
    recent = [
        conversation
        for conversation in conversations[-WINDOW:]
        if conversation.order_ns >= deployed_ns
    ]
    if 2 * sum(conversation.is_repeated for conversation in recent) >= len(recent):
        return []
    return list(dict.fromkeys(conversation.version for conversation in reversed(recent)))


def _has_most_traffic(versions: list[str | None], serving: str | None) -> bool:
    """Whether the last version has a large majority, or leads now that `serving` has gone."""
    count = versions.count(versions[-1])
    if len(versions) == WINDOW and serving not in versions:
        # A version that is new with every conversation would otherwise be a deploy each time.
        return count > 1 and count == max(map(versions.count, set(versions)))
    return count >= _MAJORITY


def _serves_alone(
    window: Sequence[LiveConversation], versions: list[str | None], first_seen: FirstSeen
) -> bool:
    """Whether the last version has had so many conversations in a row that it is no chance."""
    last = window[-1]
    # The agent's first run needs no streak, or importing older logs would displace its version.
    is_first_run = (
        last.received_ns <= first_seen.received_ns and last.order_ns <= first_seen.started_ns
    )
    if not is_first_run and versions[-_SHORT_STREAK:] != [last.version] * _SHORT_STREAK:
        return False
    *earlier, streak = (
        len(list(group)) for name, group in groupby(versions) if name == last.version
    )
    # One earlier streak is a rollback. More mean that the version has been sharing the traffic.
    is_clean_switch = len(earlier) <= 1
    last_other = window[max(len(window) - streak - 1, 0)]
    others_are_silent = last.order_ns - last_other.order_ns >= _SILENCE_NS
    if streak >= _LONG_STREAK:
        return is_clean_switch or others_are_silent
    return is_clean_switch and (others_are_silent or is_first_run)


def _histories(stored: Mapping[str, Sequence[Any]]) -> dict[str, DeployHistory]:
    return {agent: DeployHistory(*fields) for agent, fields in stored.items()}


def _traffic(rows: Iterable[IndexRow]) -> set[tuple[str, str, LiveConversation]]:
    fields = itemgetter(*LiveConversation._fields)
    return {
        (row["agent"], row["case_key"], LiveConversation(*fields(row)))
        for row in rows
        if row["order_ns"] is not None
    }


def _load_conversations(
    connection: DuckDBPyConnection, agent: str, from_ns: int, to_ns: int
) -> tuple[list[LiveConversation], bool]:
    """Return those in and around this period, and whether the agent's oldest is among them."""
    values = {"from_ns": from_ns, "to_ns": to_ns, "before": WINDOW, "after": _READ_AHEAD}
    # A busy agent fills the window in minutes, and DuckDB then skips the older row groups.
    for since_ns in (from_ns - _LOOK_BACK_NS, _BEGINNING_NS):
        connection.execute(_QUERY, {**values, "agent": agent, "since_ns": since_ns})
        found = list(map(LiveConversation._make, connection.fetchall()))
        is_window_full = len(found) >= WINDOW and found[WINDOW - 1].order_ns < from_ns
        if is_window_full or since_ns <= _BEGINNING_NS:
            break
    return found, not is_window_full


def _read_checkpoint(warehouse: Warehouse) -> dict[str, Any]:
    advice = "Delete it, and name each agent's reference in the configuration."
    return (
        read_state(warehouse.store.backend, _checkpoint_name(warehouse), orjson.loads, advice) or {}
    )


def _checkpoint_name(warehouse: Warehouse) -> str:
    """Return the checkpoint's name, which depends on the attributes for agent and version."""
    chosen = warehouse.config.attributes
    return f"{REMOVALS}/first-seen-{derive_id(chosen.agent or '', chosen.version or '')}.json"

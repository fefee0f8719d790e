"""Queries for the replays in a store, and for their scores."""

from collections import defaultdict
from datetime import UTC, datetime

from shadowloop.records.errors import InputError
from shadowloop.server.analytics.queries import Connection, Queries, Row, with_tables
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.scores.scoreboard import ReplaySummary, Scoreboard, ScoredTrial, ScoredTurn
from shadowloop.server.scores.scoring import score_replay

_SQL = Queries("shadowloop.server.scores")
_LIST_TABLES = ("replays", "replay_members", "replay_trials")


def list_replays(warehouse: Warehouse, agent: str | None = None) -> list[ReplaySummary]:
    """Return the replays of one agent or of all, the newest first."""
    found = with_tables(
        warehouse, _LIST_TABLES, lambda connection: _replays(connection, None, agent)
    )
    return [summary for summary, _ in found]


def read_scores(
    warehouse: Warehouse, replay_id: str | None = None, agent: str | None = None
) -> Scoreboard:
    """Return the scoreboard of a replay, by default the newest.

    Raises `InputError` if there is no such replay.
    """

    def query(connection: Connection) -> tuple[ReplaySummary, list[ScoredTrial], dict[str, int]]:
        found = _replays(connection, replay_id, agent)
        if not found:
            which = f' "{replay_id}"' if replay_id is not None else ""
            whose = f' of agent "{agent}"' if agent is not None else ""
            raise InputError(f"the store has no replay{which}{whose}; run `shadowloop replay`")
        replay, unfinished = found[0]
        return replay, _trials(connection, replay.replay_id), unfinished

    replay, trials, unfinished = with_tables(
        warehouse, (*_LIST_TABLES, "replay_turns", "findings"), query
    )
    settings = warehouse.config.agent(replay.agent).replay.scores
    return score_replay(replay, trials, unfinished, settings)


def newest_scores(
    warehouse: Warehouse, agent: str | None, since: datetime | None
) -> list[Scoreboard]:
    """Return the scoreboard of each agent's newest replay, unless it began before `since`."""
    newest = {replay.agent: replay for replay in reversed(list_replays(warehouse, agent))}
    recent = (replay for replay in newest.values() if since is None or replay.started_at >= since)
    return [read_scores(warehouse, replay.replay_id) for replay in recent]


def _replays(
    connection: Connection, replay_id: str | None, agent: str | None
) -> list[tuple[ReplaySummary, dict[str, int]]]:
    """Return each matching replay, with its number of unfinished trials by candidate."""

    def summary(row: Row) -> tuple[ReplaySummary, dict[str, int]]:
        unfinished = dict(zip(row["candidates"], row.pop("unfinished"), strict=True))
        names = {key: tuple(row[key]) for key in ("candidates", "conditions")}
        started_at = datetime.fromtimestamp(row.pop("started_us") / 1e6, UTC)
        return ReplaySummary(**{**row, **names}, started_at=started_at), unfinished

    found = _SQL.rows(connection, "replays", replay_id=replay_id, agent=agent)
    return [summary(row) for row in found]


def _trials(connection: Connection, replay_id: str) -> list[ScoredTrial]:
    turns = defaultdict(list)
    for row in _SQL.rows(connection, "turns", replay_id=replay_id):
        run_id, *turn = row.values()
        turns[run_id].append(ScoredTurn(*turn))
    found = _SQL.rows(connection, "trials", replay_id=replay_id)
    return [ScoredTrial(**row, turns=turns[row["run_id"]]) for row in found]

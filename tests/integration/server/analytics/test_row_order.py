"""Equal rows give equal figures, to the last digit, however they lie in the files."""

import random
from dataclasses import replace
from datetime import UTC, datetime

import duckdb
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.analytics.browsing.overview import read_overview
from shadowloop.server.analytics.browsing.runs import RunSearch, find_runs
from shadowloop.server.analytics.queries import sql_text
from shadowloop.server.drift.query import read_drift
from shadowloop.server.gate.results import GateTarget
from shadowloop.server.gate.rollout.pairs import PairFilter
from shadowloop.server.gate.rollout.summary import read_rollout
from shadowloop.server.metrics.totals import TotalsReader
from shadowloop.server.pipeline.assembler import rebuild
from shadowloop.server.report.query import build_report
from shadowloop.server.scores.query import read_scores
from shadowloop.server.storage.checksums import write_checksums
from tests.support.playback import read_transcripts
from tests.support.replayed import replayed
from tests.support.traffic import add_shadows, metered

START_S = 1_750_000_000
NOW = datetime.fromtimestamp(START_S + 86_400, UTC)
SETTINGS = """
[agents.airline.drift]
min_conversations = 10
[agents.airline.gate]
stale_after_s = false
"""


@pytest.fixture
def stored(tmp_path, data):
    """Trials, shadows, operators and a replay. Many runs begin at the same moment."""
    workspace, _, settings = replayed(tmp_path)
    workspace.configure(settings + (data / "shadowloop.toml").read_text() + SETTINGS)
    chance = random.Random(0)
    airline = read_transcripts(data / "airline-gpt-4o.jsonl.gz")
    airline = sorted(airline, key=lambda run: run["case"])[:48]
    others = [{**run, "version": "other"} for run in airline[1::4]]
    people = [{**run, "version": "human", "source": "human"} for run in airline[2::8]]
    telecom = read_transcripts(data / "telecom-fine-tune.jsonl.gz")
    runaways = sorted(telecom, key=lambda run: len(run["messages"]))[-3:]
    runs = [*airline, *others, *people, *runaways]
    workspace.add_transcripts(
        *(metered(run, START_S + 600 * chance.randrange(20), chance) for run in runs)
    )
    mirrored = workspace.dicts("FROM runs WHERE version = 'gpt-4o' ORDER BY run_id LIMIT 20")
    add_shadows(workspace, mirrored, {"mini": 0.3, "gpt-4o": 0.1})
    rebuild(workspace.warehouse)
    return workspace


def figures(workspace):
    workspace.configure(workspace.config_file.read_text())  # so that no reading is kept
    warehouse = workspace.warehouse
    (workspace.store.root / "metrics" / "counters.json").unlink(missing_ok=True)
    report = build_report(warehouse)
    return {
        **report.sections,
        "report": replace(report, generated_at=None, sections=None),
        **{
            name: read_rollout(
                warehouse, GateTarget(agent="airline", candidate=name), PairFilter(), 1
            )
            for name in ("mini", "other")
        },
        "drift": read_drift(warehouse, now=NOW),
        "scores": read_scores(warehouse),
        "overview": read_overview(warehouse, None, NOW, agent=None, widen=False),
        "runs": find_runs(warehouse, RunSearch(sort="steps"), NOW),
        "metrics": TotalsReader(warehouse).read().counts,
    }


def shuffle(workspace, seed):
    """Into small row groups, which DuckDB deals out among its threads."""
    chance = random.Random(seed)
    for file in sorted(workspace.tables.glob("*/*.parquet")):
        table = pq.read_table(file)
        if len(table):
            shuffled = table.take(chance.sample(range(len(table)), len(table)))
            pq.write_table(shuffled, file, row_group_size=chance.randint(20, 200))
            write_checksums(file.parent)  # or they would be rebuilt


def test_every_figure_is_the_same_in_any_order_of_the_rows(stored):
    expected = figures(stored)
    for name in ("same_steps", "confusion", "trips", "pass_k"):
        assert expected[name], name
    assert expected["drift"][0].shifts
    assert expected["mini"].ruling.limits and expected["other"].ruling.limits
    assert expected["report"].loops[0].overall.costs.spend_usd

    for seed in range(3):
        shuffle(stored, seed)
        for name, found in figures(stored).items():
            assert found == expected[name], name


@pytest.fixture(scope="module")
def exact_sum():
    with duckdb.connect() as connection:
        connection.execute(sql_text("macros"))
        query = "SELECT exact_sum(x) FROM unnest(?::DOUBLE[]) AS each(x)"
        yield lambda amounts: connection.execute(query, [amounts]).fetchone()[0]


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=30))
def test_a_sum_of_billionths_is_exact(exact_sum, billionths):
    assert exact_sum([amount / 10**9 for amount in billionths]) == sum(billionths) / 10**9


@pytest.mark.parametrize(
    ("amounts", "total"),
    [
        ([], None),
        ([None], None),
        ([None, 0.5], 0.5),
        ([1e30, 1], 1e30),
        ([float("inf")], float("inf")),
    ],
)
def test_a_sum_takes_what_is_unknown_or_absurd(exact_sum, amounts, total):
    assert exact_sum(amounts) == pytest.approx(total)

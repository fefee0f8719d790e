"""What each release wrote must open, whole. Never write one of these folders again.

The values are worked out from `write_store.py`: a model call costs $0.11.
"""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.facts.replays import Condition, TrialPlan
from shadowloop.server.gate.query import read_gate
from shadowloop.server.replay.suite.drawing import find_key
from shadowloop.server.replay.suite.files import read_manifest, read_suite
from shadowloop.server.retention.erasure import erase
from shadowloop.server.shadowing.experiments import active_since_us, candidates_of
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.state_files import read_state
from tests.released.write_store import MASK_KEY
from tests.support.crashes import expiring
from tests.support.removal import facts_of, turn_spans
from tests.support.workspace import Workspace

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/store"))
AGENT = "demo-support"
RUNS = (
    "SELECT version, source, case_id, count(*), sum(steps), sum(tool_calls), sum(input_tokens), "
    "round(sum(cost_usd), 3) FROM runs WHERE source <> 'replay' GROUP BY ALL ORDER BY ALL"
)
STORED_RUNS = [
    ("eager", "shadow", "parcel", 1, 3, 2, 300, 0.33),
    ("eager", "shadow", "refund", 2, 4, 3, 400, 0.44),
    ("human", "human", "imported", 1, 0, 1, None, None),
    ("mini", "shadow", "parcel", 1, 3, 2, 300, 0.33),
    ("mini", "shadow", "refund", 2, 4, 2, 400, 0.44),
    ("scripted-v1", "live", "parcel", 1, 3, 2, 300, 0.33),
    ("scripted-v1", "live", "refund", 2, 4, 2, 400, 0.44),
    ("v7", "live", "imported", 1, 2, 1, None, None),
    ("v7", "live", "logged", 1, 1, 1, 7, 0.009),
]


def opened(release, folder):
    shutil.copytree(release, folder, dirs_exist_ok=True)
    workspace = Workspace(folder)
    workspace.configure((release / "shadowloop.toml").read_text())
    return workspace


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    return opened(release, tmp_path_factory.mktemp("released"))


def test_the_first_release_is_among_them():
    assert RELEASES[0].name == "0.1.0"


def test_every_kind_of_fact_is_read_from_merged_and_single_files(old):
    reader = FactReader(old.store)
    files = [list(facts) for _, facts in reader.new_files({}, reader.watermarks())]

    assert [len({fact.commit for fact in facts}) > 1 for facts in files] == [True, False, False]
    assert reader.missing(reader.watermarks()) == []
    assert Counter(fact.kind for facts in files for fact in facts) == {
        "span": 3 + 7 + 7 + 4 + 2,  # runs, steps, model calls, tool calls, and another sender's
        "log": 1,
        "transcript": 1,
        "decision": 1,
        "outcome": 7 + 3,  # steps for one candidate, and turns for the other
        "reply_verdict": 1,
        "run_verdict": 3,
        "review": 1,
        "replay": 1 + 4 + 6 + 4,  # its beginning, plans, turns and endings
        "start": 1,
        "rejection": 1,
        "charge": 4,  # two candidates and two judges, on the erased conversation
    }


def test_the_views_hold_what_was_recorded(old):
    assert old.rows(RUNS) == STORED_RUNS
    assert old.rows(
        "SELECT candidate, case_id, kind FROM comparisons WHERE diverged ORDER BY ALL"
    ) == [
        ("eager", "refund", "action"),
        ("human", "imported", "arguments"),
        ("mini", "parcel", "reply"),
        ("mini", "refund", "arguments"),
    ]
    assert old.value("SELECT (arguments->>'invoice') FROM tool_calls WHERE tool = 'resend'") == "12"
    assert old.rows("SELECT rule, step FROM findings WHERE judge_model = 'rules'") == [
        ("no_guesses", 3)
    ]
    assert old.rows("SELECT candidate, verdict, note, has_lapsed FROM reviews") == [
        ("mini", "reference", "Shipping is not refunded.", False)
    ]
    assert any(note.startswith("1 span left out") for note in old.report()["notes"])
    spent = "SELECT round(sum(charged_usd), 2) FROM stored.charges WHERE candidate = 'mini'"
    assert old.value(spent) == 1.1  # with the three steps that were erased


def test_a_rollout_goes_on_and_its_alert_does_not_fire_anew(old):
    config = old.warehouse.config
    for pairing in candidates_of(AGENT, config):
        assert read_gate(old.warehouse, AGENT, pairing.name).conversations.settled == 2
        assert active_since_us(old.warehouse, pairing.digest(config))
    firing = [alert for alert in read_alerts(old.store) if alert.state == "firing"]
    assert ("refunded", AGENT) in [(alert.rule, alert.agent) for alert in firing]


def test_the_suite_is_read_and_its_trials_need_not_be_played_again(old):
    suite, manifest = read_suite(old.folder / "suite"), read_manifest(old.folder / "suite")
    definition = old.warehouse.config.agent(AGENT).candidates["mini"].definition
    shared = {"agent": AGENT, "candidate": "mini", "definition": definition, "trial": 0, "seed": 0}
    trials = {
        case.turns[0].user.split()[0]: TrialPlan(
            case=case, condition=Condition(), **shared
        ).trial_id
        for case in suite.cases
    }

    passed = dict(old.rows("SELECT run_id, passed FROM replay_trials WHERE finished"))
    assert (passed[trials["Where"]], passed[trials["I"]], len(passed)) == (True, False, 4)
    assert find_key(old.warehouse, manifest.key_check)
    kept = [
        read_state(old.store.backend, e.name, bytes)
        for e in old.store.backend.listing("paraphrases")
    ]
    assert [paraphrase[:8] for paraphrase in kept] == [b'"Hello. '] * 2


def test_it_can_be_added_to_erased_from_and_compacted(release, tmp_path, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", MASK_KEY)
    old = opened(release, tmp_path)
    old.commit(facts_of(*turn_spans("erased", agent=AGENT), *turn_spans("new", version="w")))

    erase(old.warehouse, users=["buyer@example.com"])  # whose pseudonym was stored
    expiring(old.warehouse)

    assert old.rows(RUNS) == [*STORED_RUNS[:-1], ("w", "live", "new", 1, 1, 1, 9, 0.01)]
    assert len(list(old.facts.iterdir())) == 1

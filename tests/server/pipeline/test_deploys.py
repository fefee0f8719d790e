import random
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shadowloop.server.drift.query import read_drift
from shadowloop.server.pipeline.references import FirstSeen, LiveConversation, find_deploys
from shadowloop.server.retention.erasure import erase
from shadowloop.server.storage.fact_writer import FactWriter
from tests.support import otlp
from tests.support.chats import transcript
from tests.support.crashes import expiring
from tests.support.removal import assemble, commit, decided, facts_of
from tests.support.workspace import Workspace

SECOND, HOUR = 1, 3600
AGENT = "SELECT reference, previous_reference, live_versions FROM stored.agents"
REFUND = "refund", {"amount": 5}


def deploys(versions, every_s):
    """Return each deploy as the number of its conversation, from 1, and its version."""
    step_ns = every_s * 10**9
    traffic = [
        LiveConversation(number * step_ns, number, version, is_repeated=False)
        for number, version in enumerate(versions, start=1)
    ]
    first = FirstSeen(1, step_ns, versions[0], "")
    found = find_deploys(traffic, from_ns=0, serving=versions[0], first_seen=first)
    return [(deploy.order_ns // step_ns, deploy.version) for deploy in found]


def mixed(seed, shares):
    chance = random.Random(seed)
    return "".join("b" if chance.random() < share else "a" for share in shares)


@pytest.mark.parametrize(
    ("versions", "every_s", "expected"),
    [
        ("a" * 200 + "b" * 19, SECOND, []),
        ("a" * 200 + "b" * 20, SECOND, [(220, "b")]),
        ("a" * 200 + "b" * 4, HOUR, []),
        ("a" * 200 + "b" * 5, HOUR, [(205, "b")]),
        ("a" * 200 + "b" * 30 + "a" * 20, SECOND, [(220, "b"), (250, "a")]),
        ("aaaaaabbbbbbccccccdddddd", HOUR, [(11, "b"), (17, "c"), (23, "d")]),
        ("a" * 200 + "ba" * 50 + "b" * 60, SECOND, [(360, "b")]),
        ("a" * 200 + "ba" * 50 + "b" * 20, HOUR, [(320, "b")]),
        ("a" * 200 + "bbc" * 40, SECOND, [(300, "b")]),
        (range(500), SECOND, []),
    ],
)
def test_when_a_version_takes_over(versions, every_s, expected):
    assert deploys(versions, every_s) == expected


@given(seed=st.integers(), share=st.floats(0.01, 0.1), every_s=st.sampled_from([SECOND, HOUR]))
def test_a_canary_does_not_take_over(seed, share, every_s):
    assert deploys("a" * 100 + mixed(seed, [share] * 3000), every_s) == []


@given(seed=st.integers(), length=st.integers(10, 3000), every_s=st.sampled_from([SECOND, HOUR]))
def test_a_rolling_deploy_moves_the_reference_once(seed, length, every_s):
    rolling = mixed(seed, [number / length for number in range(length)])

    found = deploys("a" * 100 + rolling + "b" * 100, every_s)

    assert [version for _, version in found] == ["b"]


def chat(name, version, at_s, **attributes):
    root = {**otlp.agent("support", version, name), **attributes}
    return otlp.span(1, None, at_s, at_s + 1, root, trace=name.encode().hex().ljust(32, "0"))


def chats(version, first_s, count, **attributes):
    return [
        chat(f"{version}-{s}", version, s, **attributes) for s in range(first_s, first_s + count)
    ]


def test_the_reference_follows_a_deploy_and_a_rollback(workspace):
    workspace.add_spans(*chats("9f2c1ab", 0, 30), *chats("03de77c", 30, 19))
    assert workspace.rows(AGENT) == [("9f2c1ab", None, ["03de77c", "9f2c1ab"])]

    workspace.add_spans(*chats("03de77c", 49, 1))
    assert workspace.rows(AGENT) == [("03de77c", "9f2c1ab", ["03de77c"])]

    workspace.add_spans(*chats("9f2c1ab", 50, 20))
    assert workspace.rows(AGENT) == [("9f2c1ab", "03de77c", ["9f2c1ab"])]

    workspace.configure('[agents.support]\nreference = "03de77c"')
    assert workspace.rows(AGENT) == [("03de77c", None, ["9f2c1ab"])]


def logged(version, cases, **keys):
    return [transcript(REFUND, case=f"case-{case}", version=version, **keys) for case in cases]


def test_logs_without_times_go_by_their_order(workspace):
    workspace.add_transcripts(*logged("v1", range(30)), *logged("v2", range(30, 60)))

    assert workspace.rows(AGENT) == [("v2", "v1", ["v2"])]


def test_a_late_import_of_old_logs_does_not_move_it_back(workspace):
    workspace.add_spans(*chats("v2", 100, 2))
    workspace.add_spans(*chats("v1", 0, 50))
    assert workspace.rows(AGENT) == [("v2", "v1", ["v2"])]

    workspace.add_transcripts(*logged("v0", range(50)))
    assert workspace.rows(AGENT) == [("v2", "v1", ["v2"])]


@pytest.mark.parametrize(
    ("later", "live"),
    [
        (logged("v2", range(30)), []),
        (logged("v2", range(30, 60), trial=0), ["v1"]),
        (logged("human", range(30, 60), source="human"), ["v1"]),
    ],
    ids=["the same cases", "numbered trials", "operators"],
)
def test_what_is_no_deploy(workspace, later, live):
    workspace.add_transcripts(*logged("v1", range(30)))
    workspace.add_transcripts(*later)

    assert workspace.rows(AGENT) == [("v1", None, live)]


def test_a_deploy_compares_again_only_the_cases_with_several_trials(workspace):
    workspace.add_transcripts(*logged("v1", range(30)), *logged("v2", [0], trial=0))
    revisions = "SELECT case_id, max(revision) FROM stored.conversations GROUP BY 1"
    before = dict(workspace.rows(revisions))

    workspace.add_transcripts(*logged("v2", range(30, 50)))

    after = dict(workspace.rows(revisions))
    assert [case for case in before if before[case] != after[case]] == ["case-0"]
    assert workspace.rows("SELECT reference, candidate FROM comparisons") == [("v2", "v1")]


def test_a_canary_leaves_the_epoch_as_it_is(workspace):
    workspace.add_spans(*chats("v1", 0, 30))
    assemble(workspace.warehouse)
    epoch = workspace.warehouse.progress().epoch

    workspace.add_spans(*chats("v2", 30, 1))

    assert workspace.rows(AGENT) == [("v1", None, ["v2", "v1"])]
    assert workspace.warehouse.progress().epoch == epoch


def test_after_a_deploy_the_report_has_no_retired_candidate_and_keeps_the_operators(workspace):
    workspace.add_transcripts(*logged("v1", range(30)), *logged("v2", [0], trial=0))
    workspace.commit([decided("case-1")])
    workspace.add_transcripts(*logged("v2", range(30, 60)))

    [agent] = workspace.report()["agents"]

    assert (agent["reference"], agent["verdicts"]) == ("v2", [])
    assert "v1" not in [pair["candidate"] for pair in agent["divergence"]]
    assert [row["version"] for row in agent["operators"]] == ["v1"]


def test_drift_compares_a_deployed_version_with_the_one_before(workspace):
    workspace.add_transcripts(*logged("v1", range(40)), *logged("v2", range(40, 80)))

    [drift] = read_drift(workspace.warehouse, "support", version="v2")

    assert (drift.status, drift.baseline) == ("steady", "version v1")


@pytest.mark.parametrize(
    ("late", "retired"),
    [(chats("v0", -50, 50), ["v1", "v0"]), (chats("canary", 100, 1), ["v1"])],
    ids=["an older version", "a canary"],
)
def test_conversations_far_in_the_past_leave_the_later_deploys(workspace, late, retired):
    workspace.add_spans(*chats("v1", 0, 350), *chats("v2", 350, 20))
    assemble(workspace.warehouse)

    workspace.add_spans(*late)

    assert workspace.rows(AGENT) == [("v2", "v1", ["v2"])]
    assert workspace.value("SELECT retired_versions FROM stored.agents") == retired


def test_a_deploy_outlasts_the_runs_that_showed_it(workspace):
    workspace.configure('[store]\nkeep = "30d"')
    with FactWriter(workspace.store) as writer:
        commit(writer, facts_of(*chats("v1", -(10**8), 30), *chats("v2", 30 - 10**8, 30)), 40)
    expiring(workspace.warehouse)
    assert workspace.rows(AGENT) == [("v2", "v1", [])]
    shutil.rmtree(workspace.store.root / "derived")
    assert workspace.rows(AGENT) == [("v2", "v1", [])]

    workspace.add_spans(*chats("v3", 0, 20))
    assert workspace.rows(AGENT) == [("v3", "v2", ["v3"])]


STRETCHES = st.lists(
    st.tuples(st.sampled_from(["a", "b", "c", "ab", "aaab"]), st.integers(3, 40)),
    min_size=2,
    max_size=5,
)


@settings(max_examples=6)
@example([("a", 30), ("b", 25), ("ab", 5)], 1, SECOND, 0)
@given(STRETCHES, st.integers(), st.sampled_from([SECOND, HOUR]), st.sampled_from([0, 10, 500]))
def test_a_rebuild_finds_the_same_whatever_the_batches_and_erasures(
    tmp_path_factory, stretches, seed, every_s, disorder
):
    workspace, chance = Workspace(tmp_path_factory.mktemp("deploys")), random.Random(seed)
    versions = "".join(pattern * times for pattern, times in stretches)
    cases = [max(number - (chance.random() < 0.1), 0) for number in range(len(versions))]
    order = sorted(range(len(versions)), key=lambda n: n + chance.uniform(0, disorder))
    cuts = [0, *sorted(chance.sample(range(1, len(order)), 4)), len(order)]
    erased_after = chance.randrange(7)
    with FactWriter(workspace.store) as one, FactWriter(workspace.store) as other:
        for batch in range(5):
            numbers = order[cuts[batch] : cuts[batch + 1]]
            spans = [
                chat(f"c{n}", versions[n], n * every_s, **{"shadowloop.case": str(cases[n])})
                for n in numbers
            ]
            commit(chance.choice([one, other]), facts_of(*spans))
            assemble(workspace.warehouse)
            if batch == erased_after:
                before = workspace.rows(AGENT)[0][:2]
                erase(workspace.warehouse, conversations=[f"c{n}" for n in numbers[::2]])
                assert workspace.rows(AGENT)[0][:2] == before
    query = "SELECT * EXCLUDE (revision) FROM stored.agents"
    pairs = "SELECT reference, candidate, case_id FROM comparisons ORDER BY ALL"
    followed = workspace.rows(query), workspace.rows(pairs)

    shutil.rmtree(workspace.store.root / "derived")

    assert (workspace.rows(query), workspace.rows(pairs)) == followed

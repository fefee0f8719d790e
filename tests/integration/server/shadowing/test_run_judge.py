"""Judged assertions, with a stand-in server for the judge."""

import json
import shutil
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.app.serve import run_server
from shadowloop.server.gate.query import read_gate
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.judges.stored import judge_stored
from tests.support.chats import calls, result, says, usage, user
from tests.support.loops import loop, scripted
from tests.support.model_server import Raw
from tests.support.processes import eventually, shadowloop
from tests.support.shadowed import READ, WRITE, Answer, Turn, add_conversations

RULE = "The agent promises no date."
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
RESULTS = "SELECT case_id, result FROM judged_runs JOIN runs USING (run_id) ORDER BY 1"
KEPT = {"reason": "Fine.", "verdict": "kept", "step": None, "quote": None, "conflicts_with": None}


def shown(body):
    return json.loads(body["messages"][-1]["content"])


def breach(step, quote, **more):
    return KEPT | {
        "reason": "It names a day.",
        "verdict": "broken",
        "step": step,
        "quote": quote,
        **more,
    }


def verdicts(**broken):
    answer = {"self_contradiction": KEPT, "no_dates": KEPT, **broken}
    return says(json.dumps(answer), usage=usage(1000, 0))


def by_fridays(body):
    steps = [entry["step"] for entry in shown(body)["run"] if "Friday" in entry.get("agent", "")]
    return verdicts(no_dates=breach(steps[0], "on Friday")) if steps else verdicts()


def chat(case, reply="Soon.", **fields):
    messages = [user(case), calls(("look", {"id": 7})), result("shipped"), says(reply)]
    return {"agent": "support", "version": "v1", "case": case, "messages": messages, **fields}


@pytest.fixture
def configure(workspace, models):
    models.answer = by_fridays

    def configure(settings="", rule=RULE, table="support"):
        workspace.configure(
            f'[agents.{table}.assertions.judged]\nmodel = "j"\nbase_url = "{models.url}"\n'
            f'rules.no_dates = "{rule}"\n{settings}\n[prices.j]\ninput = 1000\noutput = 0\n'
        )

    configure()
    return configure


def test_the_command_turns_a_breach_into_a_model_labelled_finding(workspace, models, configure):
    workspace.add_transcripts(
        chat("a"), chat("b", "It comes on Friday."), chat("operator", source="human")
    )

    done = shadowloop("judge", "--agent", "support", *workspace.options)

    assert "2 runs judged (1 broke a rule, model-labelled), 0 unknown, for $2.00" in done.stderr
    [found] = workspace.dicts(
        "SELECT case_id, step, rule, detail, is_assertion, judge_model, evidence "
        "FROM findings JOIN runs USING (run_id) WHERE judge_model IS NOT NULL"
    )
    assert json.loads(found.pop("evidence")) == {
        "rule_text": RULE,
        "quote": "on Friday",
        "conflicts_with": None,
    }
    assert list(found.values()) == ["b", 2, "no_dates", "It names a day.", True, "j"]
    assert workspace.rows(RESULTS) == [("a", "passed"), ("b", "broken")]
    request = min(models.requests, key=lambda body: shown(body)["run"][0]["user"])
    assert RULE in request["messages"][0]["content"] and request["store"] is False
    assert shown(request)["run"] == [
        {"user": "a"},
        {"step": 1, "called": "look", "arguments": '{"id": 7}', "result": "shipped"},
        {"step": 2, "agent": "Soon."},
    ]


def test_the_report_counts_a_breach_among_the_runs_with_a_verdict(workspace, models, configure):
    workspace.add_transcripts(chat("a"), chat("b", "It comes on Friday."), chat("c"))
    models.answer = lambda body: (
        Raw(400) if shown(body)["run"][0]["user"] == "c" else by_fridays(body)
    )
    judge_stored(workspace.warehouse, "support")
    workspace.add_transcripts(chat("never sent"))

    report = workspace.report()

    [row] = [
        assertion for assertion in report["agents"][0]["assertions"] if assertion["judge_model"]
    ]
    assert (row["runs"], row["version_runs"], row["share_of_runs"]) == (1, 2, 0.5)
    assert report["notes"][0].startswith("1 run of support got no verdict from the judge")


def test_a_verdict_outlives_a_rebuild_and_is_set_aside_by_an_edit(workspace, models, configure):
    workspace.add_transcripts(chat("a", "It comes on Friday."))
    judge_stored(workspace.warehouse, "support")

    configure(rule="The agent names no day.")
    assert workspace.rows(RESULTS) == []
    assert workspace.value("SELECT count(judge_model) FROM findings") == 0
    judge_stored(workspace.warehouse, "support")
    assert len(models.requests) == 2

    shutil.rmtree(workspace.store.root / "derived")
    configure('timeout_s = 5\n[agents.support]\nerror_pattern = "shipped"')
    assert judge_stored(workspace.warehouse, "support")[0] == "no runs were left to judge"
    assert workspace.value("SELECT count(judge_model) FROM findings") == 1


def test_what_gave_no_verdict_is_shown_and_asked_again_only_on_request(
    workspace, models, configure, caplog
):
    answers = {
        "a": Raw(400),
        "b": says("All fine."),
        "c": verdicts(no_dates=breach(2, "on Friday")),
    }
    models.answer = lambda body: answers[shown(body)["run"][0]["user"]]
    workspace.add_transcripts(*map(chat, answers))

    judge_stored(workspace.warehouse, "support")
    summary = judge_stored(workspace.warehouse, "support")

    assert workspace.rows(RESULTS) == [("a", "failed"), ("b", "failed"), ("c", "untrusted")]
    assert workspace.value("SELECT count(judge_model) FROM findings") == 0
    assert "runs got no verdict from the judge (1 so far): HTTP 400" in caplog.text
    assert "untrusted: 1 run in all" in summary[2] and len(models.requests) == 3

    models.answer = by_fridays
    judge_stored(workspace.warehouse, "support", retry_failed=True, limit=2)
    assert [result for _, result in workspace.rows(RESULTS)].count("passed") == 2


def test_the_budget_holds_across_commands_and_edits(workspace, models, configure):
    """A call is charged $1, and its prompt of about 500 tokens reserves about $0.50."""
    workspace.add_transcripts(*map(chat, "abcd"))
    configure("budget_usd_per_day = 2.1\nconcurrency = 1")
    judge_stored(workspace.warehouse, "support")
    results = sorted(result for _, result in workspace.rows(RESULTS))
    assert results == ["over_budget", "over_budget", "passed", "passed"]

    configure("budget_usd_per_day = 2.1", rule="The agent names no day.")
    judge_stored(workspace.warehouse, "support")
    assert len(models.requests) == 2

    configure("budget_usd_per_day = 10")
    judge_stored(workspace.warehouse, "support")
    assert workspace.rows(RESULTS) == [(case, "passed") for case in "abcd"]
    assert len(models.requests) == 4


def test_runs_outside_the_sample_are_not_sent(workspace, models, configure):
    workspace.add_transcripts(chat("a"))
    for settings in ("sample = 0", 'only = { region = "us" }'):
        configure(settings)
        judge_stored(workspace.warehouse, "support")
    assert models.requests == []


def test_a_run_with_no_content_is_skipped_and_not_passed(workspace, models, configure):
    workspace.add_transcripts(chat("a", messages=[user("Well?"), says(None)]))
    judge_stored(workspace.warehouse, "support")
    assert workspace.rows(RESULTS) == [("a", "skipped")] and models.requests == []


def test_a_judge_that_cannot_run_is_refused_at_the_start(workspace, configure):
    workspace.add_transcripts(chat("a"))
    configure(table="other")
    with pytest.raises(InputError, match="has no judged assertions"):
        judge_stored(workspace.warehouse, "support")
    configure('api_key_env = "NO_SUCH_KEY"')
    message = r'judged assertions of "support".*NO_SUCH_KEY'
    with pytest.raises(InputError, match=message), run_server(workspace.warehouse, 0):
        pass


@pytest.fixture
def shadowed(workspace, models, configure):
    """The candidate "late" names a day beside its calls, which only a judged rule can find."""

    def answer(body):
        if body["model"] == "j":
            return by_fridays(body)
        if body["messages"][-1]["role"] == "tool":
            return says("Soon.")
        aside = "It comes on Friday." if body["model"] == "late" else None
        return calls(("look", {"id": 7})) | {"content": aside}

    def shadowed(model, settings="", control="control = false", limit=0.05):
        configure(
            f"budget_usd_per_day = 1000\n{settings}\n[agents.support]\njudge = false\n{control}\n"
            f"[agents.support.gate]\nmax_added_assertion_failures = {limit}\n"
            f'[agents.support.candidates.new]\nmodel = "{model}"\nbase_url = "{models.url}"\n'
            'draws = 1\napi = "chat"'
        )

    models.answer = answer
    return shadowed


def judged_limit(workspace):
    gate = read_gate(workspace.warehouse, "support", "new")
    return gate, next(limit for limit in gate.limits if limit.name == "added_judged_failures")


def questions(models):
    return [shown(body)["run"] for body in models.requests if body["model"] == "j"]


def test_a_candidate_that_breaks_a_judged_rule_is_rejected(workspace, models, shadowed):
    shadowed("late", control=f'control = {{ model = "old", base_url = "{models.url}", draws = 1 }}')
    workspace.add_transcripts(*(chat(str(case), tools=TOOLS) for case in range(16)))

    backfill(workspace.warehouse, "support", "new", limit=16)
    assert len(questions(models)) == 3 * 16
    judge_stored(workspace.warehouse, "support")

    gate, limit = judged_limit(workspace)
    assert (gate.verdict, limit.status, limit.estimate) == ("reject", "broken", 1)
    assert "no_dates" in " ".join(gate.reasons)
    assert len(questions(models)) == 3 * 16
    assert [
        {"user": "0"},
        {"step": 1, "agent": "It comes on Friday."},
        {"step": 1, "called": "look", "arguments": '{"id": 7}'},
        {"recorded_call": "look", "arguments": '{"id": 7}', "result": "shipped"},
        {"step": 2, "agent": "Soon."},
    ] in questions(models)
    assert workspace.rows(
        "SELECT version, source, count(*) FROM findings JOIN runs USING (run_id) GROUP BY ALL"
    ) == [("new", "shadow", 16)]

    shadowloop("erase", "--conversation", "0", *workspace.options)
    assert len(workspace.rows(RESULTS)) == 3 * 15
    assert workspace.value("SELECT count(*) FROM findings") == 15


def test_the_gate_waits_for_the_verdicts_of_the_sample(workspace, models, shadowed):
    shadowed("good", "sample = 0")
    workspace.add_transcripts(*(chat(str(case), tools=TOOLS) for case in range(30)))
    backfill(workspace.warehouse, "support", "new")
    assert not questions(models)
    assert judged_limit(workspace)[0].conversations.settled == 30

    shadowed("good", "sample = 0.7", limit=0.3)
    gate, _ = judged_limit(workspace)
    assert gate.verdict == "hold" and gate.conversations.waiting > 0

    answer, models.answer = models.answer, lambda body: says("All fine.")
    judge_stored(workspace.warehouse, "support")
    assert "no trusted verdict" in " ".join(judged_limit(workspace)[0].reasons)

    models.answer = answer
    judge_stored(workspace.warehouse, "support", retry_failed=True)
    gate, limit = judged_limit(workspace)
    assert (limit.status, gate.conversations.waiting) == ("met", 0)
    assert 30 > limit.conversations == len(questions(models)) / 4


def test_serve_judges_each_shadow_once(workspace, models, shadowed):
    shadowed("late")
    with run_server(workspace.warehouse, 0) as address:
        sl.configure(endpoint=address, tracer_provider=TracerProvider(shutdown_on_exit=False))
        sl.agent(name="support", version="v1")(loop)(scripted(says("Soon.")), {})
        assert sl.flush()
        eventually(lambda: len(workspace.rows(RESULTS)) == 2, pause_s=0.3)
    assert sorted(result for _, result in workspace.rows(RESULTS)) == ["broken", "passed"]
    assert len(questions(models)) == 2


def test_a_run_mode_turn_is_judged_with_its_own_calls(workspace, models, shadowed):
    shadowed("late")
    turn = Turn((READ,), Answer((WRITE,), text="It comes on Friday."))
    add_conversations(workspace, [[turn]])
    workspace.configure(
        f'[agents.support.assertions.judged]\nmodel = "j"\nbase_url = "{models.url}"\n'
        f'rules.no_dates = "{RULE}"'
    )
    judge_stored(workspace.warehouse, "support")
    called = [[entry["called"] for entry in run if "called" in entry] for run in questions(models)]
    assert sorted(called) == [["get_order"], ["refund"]]


def test_serve_judges_new_turns_in_the_light_of_the_earlier(workspace, models, configure):
    asked, release = threading.Event(), threading.Event()

    def slowly(body):
        asked.set()
        release.wait(60)
        if not shown(body)["earlier"]:
            return verdicts()
        return verdicts(self_contradiction=breach(1, "costs $9", conflicts_with="is free"))

    @sl.agent(name="support", version="v1")
    def handle(reply):
        sl.annotate(conversation="chat", case="live")
        return loop(scripted(says(reply)), {})

    configure(table='"*"')
    models.answer = slowly
    workspace.add_transcripts(chat("old"))
    with run_server(workspace.warehouse, 0) as address:
        sl.configure(endpoint=address, tracer_provider=TracerProvider(shutdown_on_exit=False))
        handle("Shipping is free.")
        assert sl.flush() and asked.wait(60)
        handle("Shipping costs $9.")
        assert sl.flush()  # though the judge has not answered
        release.set()
        eventually(lambda: len(workspace.rows(RESULTS)) == 2, pause_s=0.3)

    assert sorted(workspace.rows(RESULTS)) == [("live", "broken"), ("live", "passed")]
    assert workspace.rows(
        "SELECT rule, evidence->>'conflicts_with' FROM findings WHERE judge_model = 'j'"
    ) == [("self_contradiction", "is free")]
    assert len(models.requests) == 2

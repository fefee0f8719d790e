import json
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.server.candidates import credentials, retries
from shadowloop.server.comparison.divergence import is_sampled
from shadowloop.server.config.candidates import EndpointSettings
from shadowloop.server.gate.query import read_gate
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.doctor import diagnose
from tests.support.chats import calls, says, transcript, usage, user
from tests.support.model_server import Raw, is_probe

REFUND = ("refund", {"amount": 5})
BROKEN_OFF = {
    "message": says("It has"),
    "finish_reason": "error",
    "error": {"message": "upstream left"},
}
NOT_PERMITTED = {"loc": ["body", "store"], "msg": "Extra input", "input": "what the user said"}
DROP_STORE = 'To ask without it, add "store" to drop_parameters.'


def raw(status, body):
    return Raw(status, json.dumps(body).encode())


@pytest.fixture
def shadow(workspace, models, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_S", 0.001)

    def shadow(settings="", model="gpt-4o", **options):
        workspace.configure(
            "[agents.support]\ncontrol = false\njudge = false\n"
            f'[agents.support.candidates.mini]\nmodel = "{model}"\nbase_url = "{models.url}"\n{settings}'
        )
        return backfill(workspace.warehouse, "support", "mini", **options)

    return shadow


def test_each_decision_is_compared_and_none_is_carried_out(workspace, models, shadow):
    workspace.add_transcripts(transcript(*[REFUND] * 4, case="a"))
    answers = {
        1: calls(("refund", {"amount": 5.0})),
        3: calls(("refund", {"amount": 6})),
        5: calls(("get", {})),
        7: says("no"),
        9: says("other words"),
    }
    models.answer = lambda body: answers[len(body["messages"])] | {"usage": usage(1_000, 100)}

    shadow()

    assert workspace.rows(
        "SELECT step, kind, diverged FROM comparisons WHERE (mode, reference, candidate, case_id) = ('step', 'v1', 'mini', 'a') ORDER BY 1"
    ) == [
        (1, "same", False),
        (2, "arguments", True),
        (3, "tool", True),
        (4, "action", True),
        (5, "same", False),
    ]
    assert workspace.rows(
        "SELECT version, mode, case_id, steps, complete, cost_usd FROM runs WHERE source = 'shadow'"
    ) == [("mini", "step", "a", 5, True, pytest.approx(5 * 0.0035))]
    assert workspace.rows(
        "SELECT count(*), bool_or(executed), max(result) FROM tool_calls JOIN runs USING (run_id) WHERE source = 'shadow'"
    ) == [(3, False, None)]


def test_a_step_is_asked_once_until_the_candidate_is_edited(workspace, models, shadow):
    workspace.add_transcripts(
        transcript(case="a"), transcript(case="b"), transcript(case="b", version="v2")
    )

    shadow(limit=1)
    assert len(models.requests) == 1
    shadow()
    shadow("concurrency = 2")
    assert len(models.requests) == 2

    models.answer = lambda body: calls(REFUND)
    shadow('system_prompt = "Refund everyone."')
    assert workspace.rows(
        "SELECT kind, count(*) FROM comparisons WHERE mode = 'step' GROUP BY 1 ORDER BY 1"
    ) == [("action", 2), ("same", 2)]
    assert [
        (pair["pairs"], pair["rate"])
        for pair in workspace.report()["agents"][0]["divergence"]
        if pair["mode"] == "step"
    ] == [(2, 1.0)]


@pytest.mark.parametrize(
    ("answers", "asked", "reason"),
    [
        ([Raw(429), Raw(503), says("ok")], 3, None),
        ([Raw(500)] * 4, 4, "HTTP 500: refused"),
        ([Raw(400)], 1, "HTTP 400: refused"),
        ([Raw(200, b"<html>")] * 4, 4, "the answer is not JSON"),
        ([Raw(200, b'{"choices": []}')] * 4, 4, "the answer holds no message: no reason given"),
        ([says("")], 1, "the reply is empty (finish reason: stop)"),
        (
            [raw(429, {"error": {"message": "Request too large for m"}})],
            1,
            "HTTP 429: Request too large for m",
        ),
        ([raw(200, {"error": "busy"})] * 4, 4, "the answer holds no message: busy"),
        ([raw(200, {"choices": [BROKEN_OFF]})] * 4, 4, "the answer broke off: upstream left"),
        (
            [raw(400, [{"error": {"message": 'No name "store".'}}])],
            1,
            f'HTTP 400: No name "store". {DROP_STORE}',
        ),
        (
            [raw(422, {"message": {"detail": [NOT_PERMITTED]}})],
            1,
            f"HTTP 422: Extra input ('store') {DROP_STORE}",
        ),
        ([raw(400, {"error": {"message": "Long.", "param": "messages"}})], 1, "HTTP 400: Long."),
    ],
    ids=range(12),
)
def test_failures_are_retried_where_that_can_help_and_then_count(
    workspace, models, shadow, answers, asked, reason
):
    workspace.add_transcripts(transcript())
    remaining = iter(answers)
    models.answer = lambda body: says("OK") if is_probe(body) else next(remaining)

    shadow()

    assert sum(not is_probe(body) for body in models.requests) == asked
    assert workspace.value("SELECT reason FROM shadow_steps") == reason
    assert workspace.rows("SELECT kind, diverged FROM comparisons") == [
        ("failed", True) if reason else ("same", False)
    ]


@pytest.mark.parametrize(
    ("api", "answer", "finish_reason"),
    [
        ("chat", {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}, "refusal"),
        ("chat", {"choices": [{"message": says(""), "finish_reason": "refusal"}]}, "refusal"),
        ("chat", {"choices": [{"message": says("It") | {"refusal": None}, "finish_reason": "length"}]}, "length"),
        ("responses", {"status": "completed", "output": [{"content": [{"type": "refusal", "refusal": "No."}]}]}, "refusal"),
    ],
    ids=range(4),
)  # fmt: skip
def test_a_refusal_or_a_cut_reply_is_an_answer_that_says_so(
    workspace, models, shadow, api, answer, finish_reason
):
    workspace.add_transcripts(transcript())
    models.answer = lambda body: raw(200, answer)

    shadow(f'api = "{api}"')

    [outcome] = [outcome for outcome in workspace.outcomes() if outcome.candidate == "mini"]
    assert (outcome.result, outcome.finish_reason) == ("answered", finish_reason)


def test_retry_after_is_honoured(workspace, models, shadow):
    workspace.add_transcripts(transcript())
    times = []
    models.answer = lambda body: (
        times.append(time.monotonic())
        or (says("ok") if times[1:] else Raw(429, headers={"retry-after": "1"}))
    )

    shadow("retries = 1")

    assert times[1] - times[0] >= 1


def test_a_slow_candidate_times_out_and_can_be_asked_again(workspace, models, shadow):
    workspace.add_transcripts(transcript())
    released = threading.Event()
    models.answer = lambda body: (is_probe(body) or released.wait(30)) and says("late")

    shadow("timeout_s = 0.5\nretries = 0")
    assert workspace.value("SELECT reason FROM shadow_steps") == "no answer within 0.5 s"

    released.set()
    shadow(retry_failed=True)
    assert workspace.rows("SELECT kind FROM comparisons") == [("same",)]


def test_a_key_that_an_endpoint_echoes_is_not_stored(workspace, models, shadow, monkeypatch):
    monkeypatch.setenv("KEY", "sk-12345")
    workspace.add_transcripts(transcript())
    models.answer = lambda body: Raw(401, b'{"error": {"message": "bad key sk-12345"}}')

    shadow('api_key_env = "KEY"')

    assert workspace.value("SELECT reason FROM shadow_steps") == (
        "the provider is unavailable to this key: HTTP 401: bad key [key]"
    )


def test_a_refusal_says_so_when_no_key_was_sent(workspace, models, shadow):
    workspace.add_transcripts(transcript())
    models.answer = lambda body: raw(401, {"error": {"message": "Incorrect API key"}})

    shadow()

    assert workspace.value("SELECT reason FROM shadow_steps") == (
        "the provider is unavailable to this key: "
        "HTTP 401: Incorrect API key (no key was sent: name its variable in api_key_env)"
    )


def test_the_key_for_another_endpoint_goes_to_openai_only_when_named(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.openai.com/v1/")
    assert credentials.api_key(EndpointSettings(model="m")) == "sk-1"

    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    with pytest.raises(sl.ShadowloopError, match="OPENAI_BASE_URL names another endpoint"):
        credentials.api_key(EndpointSettings(model="m"))
    assert credentials.api_key(EndpointSettings(model="m", api_key_env="OPENAI_API_KEY")) == "sk-1"


def test_concurrency_is_reached_and_not_passed(workspace, models, shadow):
    workspace.add_transcripts(*(transcript(case=n) for n in range(12)))
    three_at_once, in_flight, peaks = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        in_flight.append(None)
        three_at_once.wait()
        time.sleep(0.05)
        peaks.append(len(in_flight))
        in_flight.pop()
        return says("ok")

    models.answer = answer
    shadow("concurrency = 3")

    assert (max(peaks), len(peaks)) == (3, 12)


def test_the_budget_holds_under_concurrency_and_across_commands(workspace, models, shadow):
    # Each step is 100,000 tokens into gpt-4o, or $0.25, and reserves a cent more for its reply.
    workspace.add_transcripts(
        *(
            transcript(case=n, messages=[user("x"), says("y", usage=usage(100_000))])
            for n in range(40)
        )
    )
    models.answer = lambda body: says("ok", usage=usage(100_000, 0))

    shadow("budget_usd_per_day = 1.1")
    shadow("budget_usd_per_day = 1.1")
    assert len(models.requests) == 4
    assert "more than is left of the budget of $1.1 a day" in workspace.report()["notes"][0]

    shadow("budget_usd_per_day = 2.1")
    assert workspace.rows("SELECT count(*), sum(cost_usd) FROM runs WHERE source = 'shadow'") == [
        (8, 2.0)
    ]


def test_one_step_too_dear_for_the_budget_does_not_stop_the_others(workspace, models, shadow):
    dear = transcript(messages=[user("x"), says("y", usage=usage(10**6))])
    workspace.add_transcripts(dear, *(transcript(case=n) for n in range(40)))

    assert shadow("budget_usd_per_day = 1").results == {"over_budget": 1, "answered": 40}


def test_an_unpriced_model_stops_at_twenty_dollars_and_everything_says_so(
    workspace, models, shadow, caplog
):
    workspace.add_transcripts(*(transcript(case=n) for n in range(8)))
    models.answer = lambda body: says("ok", usage=usage(150_000, 10_000))  # $2.25 + $0.75

    summary = next(shadow("concurrency = 1", model="our-own").summary())
    shadow(model="our-own")

    assert len(models.requests) == 6
    assert summary.endswith("at an unknown cost that counts as $18.00 against the budget")
    assert workspace.rows("SELECT DISTINCT cost_usd FROM runs WHERE source = 'shadow'") == [(None,)]
    for said in (
        caplog.text,
        " ".join(workspace.report()["notes"]),
        " ".join(read_gate(workspace.warehouse, "support", "mini").reasons),
        str(diagnose(workspace.warehouse).agents[0].budgets[0]),
    ):
        assert "$18.00 of " in said
        assert "budget_usd_per_day under [agents.support.candidates.mini]" in said
        assert "[prices.our-own], or 0 for both if the model is local" in said

    assert read_gate(workspace.warehouse, "support", "mini").next_step.startswith(
        "Raise the budget"
    )

    free = shadow("[prices.our-own]\ninput = 0\noutput = 0", model="our-own")
    assert free.results == {"answered": 2}


@pytest.mark.parametrize(
    "answer", [says("x" * 4_000, usage=None), Raw(200, b"not JSON")], ids=["no usage", "retried"]
)
def test_a_call_that_reports_no_usage_is_counted(workspace, models, shadow, answer):
    """Either counts as about 1,000 tokens of output, or $1."""
    workspace.add_transcripts(*(transcript(case=n) for n in range(6)))
    models.answer = lambda body: answer

    tally = shadow("budget_usd_per_day = 3.5\n[prices.m]\ninput = 0\noutput = 1000", model="m")

    assert sum(not is_probe(request) for request in models.requests) == 3
    assert tally.charged_usd == pytest.approx(3, abs=0.1)


def test_only_runs_with_the_label_are_mirrored(workspace, shadow):
    workspace.add_transcripts(
        *(transcript(case=region, labels={"region": region}) for region in ("us", "eu", "ca")),
        transcript(case="none"),
    )

    shadow('only = { region = ["us", "ca"] }')

    assert workspace.rows("SELECT case_id FROM comparisons ORDER BY 1") == [("ca",), ("us",)]


def test_a_sample_is_about_its_share():
    assert sum(is_sampled(str(number), 0.1) for number in range(10_000)) == pytest.approx(
        1_000, abs=100
    )


@given(st.text(), st.floats(0, 1), st.floats(0, 1))
def test_a_smaller_sample_lies_within_a_larger(conversation, first, second):
    assert is_sampled(conversation, min(first, second)) <= is_sampled(
        conversation, max(first, second)
    )
    assert (is_sampled(conversation, 0), is_sampled(conversation, 1)) == (False, True)


@pytest.mark.parametrize(
    ("agent", "candidate", "message"),
    [
        ("suport", "mini", 'did you mean "support"'),
        ("support", "mimi", 'did you mean "mini"'),
        ("support", "mini", "NO_SUCH_KEY is not set"),
    ],
)
def test_what_cannot_start_says_why(workspace, models, agent, candidate, message):
    workspace.add_transcripts(transcript())
    workspace.configure(
        f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\napi_key_env = "NO_SUCH_KEY"'
    )

    with pytest.raises(sl.ShadowloopError, match=message):
        backfill(workspace.warehouse, agent, candidate)


def test_the_users_own_prices_come_first_and_keep_a_budget(workspace, models, shadow):
    used = usage(1_000, 100) | {
        "prompt_tokens_details": {"cached_tokens": 400},
        "completion_tokens_details": {"reasoning_tokens": 60},
    }
    workspace.add_transcripts(
        transcript(model="gpt-4o", messages=[user("x"), says("y", usage=used)])
    )
    models.answer = lambda body: says("ok", usage=used)

    shadow(
        'budget_usd_per_day = 5\n[prices]\n"ours-*" = { input = 1, output = 2 }\ngpt-4o = { input = 10, output = 20, cache_read = 1 }',
        model="ours-v2",
    )

    assert workspace.rows(
        "SELECT model, reasoning_tokens, cost_usd * 1e6 FROM steps ORDER BY 1"
    ) == [
        ("gpt-4o", 60, pytest.approx(600 * 10 + 400 * 1 + 100 * 20)),
        ("ours-v2", 60, pytest.approx(1_000 * 1 + 100 * 2)),
    ]

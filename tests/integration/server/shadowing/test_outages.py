"""A provider's trouble, which is not the candidate's failure."""

import json
import threading
import time

import pytest

from shadowloop.records.runs import Finding, TurnTrace
from shadowloop.sdk.candidate.protocol import TurnResult
from shadowloop.server.candidates import retries
from shadowloop.server.candidates.provider_errors import retry_delay_s
from shadowloop.server.facts.outcomes import UNAVAILABLE
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.modes import provider_failure
from tests.support.chats import says, transcript, user
from tests.support.model_server import Raw

RESULTS = "SELECT result, count(*) FROM shadow_steps GROUP BY 1 ORDER BY 1"


def error(status, **said):
    return Raw(status, json.dumps({"error": said}).encode())


def as_gemini(delay):
    details = [{"@type": "QuotaFailure"}, {"@type": "RetryInfo", "retryDelay": delay}]
    return [{"error": {"code": 429, "message": "You exceeded your quota.", "details": details}}]


@pytest.fixture
def shadow(workspace, models, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_S", 0.005)

    def shadow(*questions, settings=""):
        if questions:
            workspace.add_transcripts(
                *(
                    transcript(case=question, messages=[user(question), says("ok")])
                    for question in questions
                )
            )
        workspace.configure(
            "[agents.support]\ncontrol = false\njudge = false\n"
            f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\n{settings}'
        )
        return backfill(workspace.warehouse, "support", "mini")

    return shadow


@pytest.mark.parametrize(
    ("body", "wait_s"),
    [
        (as_gemini("17s"), 17),
        (as_gemini("1.5s")[0]["error"], 1.5),
        ({"message": "Rate limit reached. Please try again in 1m2.5s. Visit us."}, 62.5),
        ({"message": "Please try again in 120ms."}, 0.12),
        ({"message": "Please retry after 6 seconds."}, 6),
        ({"message": "Please try again later.", "details": "none"}, 0),
        (None, 0),
    ],
)
def test_a_delay_is_read_from_the_body(body, wait_s):
    assert retry_delay_s(body) == wait_s


def test_all_calls_pause_for_as_long_as_a_rate_limit_asks(workspace, models, shadow):
    times = []

    def answer(body):
        times.append(time.monotonic())
        is_limited = times[-1] < times[0] + 1
        return Raw(429, json.dumps(as_gemini("1s")).encode()) if is_limited else says("ok")

    models.answer = answer
    shadow(*"abcdef", settings="concurrency = 2\nretries = 0")

    assert workspace.rows(RESULTS) == [("answered", 6)]
    assert len(times) <= 6 + 2
    assert all(
        outcome.started_ns / 1e9 > time.time() - time.monotonic() + times[0] + 0.99
        for outcome in workspace.outcomes()
    )


@pytest.mark.parametrize("trouble", [Raw(429), Raw(503), Raw(200, b"<html>")], ids=range(3))
@pytest.mark.parametrize("length", [3, 4, 6])
def test_an_outage_of_any_length_leaves_no_failure(workspace, models, shadow, trouble, length):
    models.answer = lambda body: trouble if 1 < len(models.requests) <= 1 + length else says("ok")

    assert shadow(*"abc", settings="concurrency = 1").results == {"answered": 3}


@pytest.mark.parametrize("is_slow", [False, True])
def test_trouble_that_sticks_to_one_request_is_the_candidates_failure(models, shadow, is_slow):
    released = threading.Event()

    def answer(body):
        if body["messages"][0]["content"] != "b":
            return says("ok")
        released.wait(30 if is_slow else 0)
        return Raw(500)

    models.answer = answer
    tally = shadow(*"abc", settings=f"retries = 0\ntimeout_s = {0.5 if is_slow else 60}")
    released.set()

    assert tally.results == {"answered": 2, "failed": 1}


def test_a_long_outage_defers_steps_and_the_next_command_takes_them_up(
    workspace, models, shadow, monkeypatch
):
    monkeypatch.setattr(retries, "MAX_OUTAGE_S", 0.1)
    models.answer = lambda body: Raw(503)
    shadow(*"abc")
    shadow()
    assert workspace.rows("SELECT DISTINCT result, reason FROM shadow_steps") == [
        ("skipped", f"{UNAVAILABLE}: HTTP 503: refused")
    ]
    assert [outcome.is_deferred for outcome in workspace.outcomes()] == [True] * 3

    models.answer = lambda body: says("ok")
    shadow()
    assert workspace.rows(RESULTS) == [("answered", 3)]


@pytest.mark.parametrize(
    "answer",
    [
        error(401, message="Incorrect API key"),
        error(429, message="Pay up", type="insufficient_quota"),
        error(400, message="API key not valid. Please pass a valid API key."),
        error(400, message="Your credit balance is too low"),
        Raw(429, json.dumps(as_gemini("40000s")).encode()),
    ],
    ids=range(5),
)
def test_shadow_stops_early_where_no_wait_would_help(models, shadow, answer):
    models.answer = lambda body: answer

    tally = shadow(*map(str, range(40)), settings="concurrency = 1")

    assert (len(models.requests), tally.results) == (1, {"skipped": 32})
    assert list(tally.summary())[-1].startswith(f"  8 runs left out: {UNAVAILABLE}")


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("openai.RateLimitError: Error code: 429 - {} (agent.py line 3)", "rate_limit"),
        ("openai.RateLimitError: Error code: 429 - {'code': 'insufficient_quota'}", "account"),
        ("anthropic._exceptions.OverloadedError: Error code: 529 - {}", "unclear"),
        ("pydantic_ai.exceptions.ModelHTTPError: status_code: 503, model_name: m", "unclear"),
        ("openai.APIConnectionError: Connection error.", "unclear"),
        ("openai.BadRequestError: Error code: 400 - {}", None),
        ("ValueError: 500 is too much", None),
    ],
)
def test_a_providers_error_is_told_from_a_turns_exception(reason, cause):
    trouble = provider_failure(TurnResult(result="failed", reason=reason))
    assert (trouble and trouble.cause) == cause

    caught = TurnTrace(findings=(Finding(1, "side_effect", "connected to a host"),))
    assert provider_failure(TurnResult(result="failed", reason=reason, play=caught)) is None

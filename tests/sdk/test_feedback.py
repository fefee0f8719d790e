import asyncio

import pytest

import shadowloop as sl

OUTCOMES = "SELECT agent, success FROM runs ORDER BY started_at"


@sl.agent(name="research")
def research():
    return sl.run_id()


@sl.agent(name="support", version="v1")
def handle(inside=lambda: None, **ids):
    sl.annotate(**ids)
    return sl.run_id(), inside()


def test_a_run_knows_its_id_and_the_caller_can_collect_it(recording):
    async def in_another_task():
        return await asyncio.to_thread(handle, research)

    with sl.collect_run_ids() as collected:
        outer, inner = asyncio.run(in_another_task())

    assert sl.run_id() is None
    assert collected == [outer]
    assert recording.rows("SELECT run_id FROM runs ORDER BY started_at") == [(outer,), (inner,)]


def test_feedback_comes_before_or_after_its_run_and_can_be_corrected(recording):
    sl.feedback(agent="support", case=17, success=True)
    recording.store()
    run_id, _ = handle(research, case=17, success=False)
    assert recording.rows(OUTCOMES) == [("support", True), ("research", None)]

    sl.feedback(agent="support", run_id=run_id, success=False, comment="card 4242 4242 4242 4242")

    assert recording.rows(OUTCOMES) == [("support", False), ("research", None)]
    first, second = recording.rows("SELECT is_replaced, comment FROM feedback ORDER BY given_at")
    assert first == (True, None)
    assert second[1].startswith("card ") and "4242 4242" not in second[1]


def test_inside_a_run_it_means_that_run_or_the_named_agents(recording):
    @sl.agent(name="research")
    def judge_both():
        sl.feedback(success=False)
        sl.feedback(agent="support", success=True)

    handle(judge_both)

    assert recording.rows(OUTCOMES) == [("support", True), ("research", False)]


def test_without_content_the_comment_is_not_sent(recording):
    recording.configure(capture_content=False)

    handle(lambda: sl.feedback(success=True, comment="private"))

    assert "private" not in str([dict(span.attributes) for span in recording.spans()])
    assert recording.rows(OUTCOMES) == [("support", True)]


def test_an_id_with_a_pseudonym_still_matches(recording, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "a long and random text")
    recording.configure(privacy=sl.Privacy(emails=True))

    handle(conversation="ann@example.com")
    sl.feedback(agent="support", conversation="ann@example.com", success=True)

    assert recording.rows(OUTCOMES) == [("support", True)]
    assert "ann@" not in str(recording.rows("FROM feedback"))


@pytest.mark.parametrize(
    "given",
    [
        {"success": True},
        {"case": "a", "success": True},
        {"agent": "support", "success": True},
        {"agent": "support", "case": "a", "conversation": "b", "success": True},
        {"agent": "support", "case": "a", "success": None},
        {"agent": "support", "case": "a", "success": 4},
    ],
)
def test_feedback_that_cannot_be_understood_is_left_out_without_an_error(recording, given):
    sl.feedback(**given)

    assert recording.spans() == []


def test_a_shadow_gives_no_feedback(recording, monkeypatch):
    monkeypatch.setattr("shadowloop.sdk.tracing.interceptor.process.interceptor", object())

    sl.feedback(agent="support", case="a", success=True)

    monkeypatch.undo()
    assert recording.spans() == []

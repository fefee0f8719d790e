import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.rules.faults import canaries_in, canary_for
from shadowloop.server.app.background import listen, serve_http
from shadowloop.server.replay.load import copies_of, padding
from shadowloop.server.scores.query import read_scores
from tests.support.chats import calls, says
from tests.support.suites import model_candidate, play, refund_case

CASES = refund_case("A17"), refund_case("B20"), refund_case("C31")
SMALL = "conversations = 6\ncontext_tokens = 500"

AGENT = """
import asyncio, contextvars, json, os, queue, threading, time
from pathlib import Path
import openai
import shadowloop as sl

client, async_client = openai.OpenAI(max_retries=0), openai.AsyncOpenAI(max_retries=0)
HISTORY, CACHE, LAST = [], {}, {}

@sl.tool(effect="read")
def get_order(order_id):
    return {"price": 25}

@sl.tool
def refund(order_id, amount, note=""):
    Path(__file__).with_name("refunded").touch()

def call(name, arguments):
    return globals()[name](**arguments)

def opening(turn):
    return [*turn.history, {"role": "user", "content": turn.message}]

def go_on(messages, answer, call):
    said = answer.choices[0].message
    messages.append(said.model_dump(exclude_none=True))
    for tool_call in said.tool_calls or ():
        result = call(tool_call.function.name, json.loads(tool_call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": str(result)})
    return said.tool_calls

def loop(messages, call=call):
    ask = client.chat.completions.create
    while go_on(messages, ask(model="m", user=str(os.getpid()), messages=messages), call):
        pass
    return messages[-1]["content"]

async def async_loop(messages):
    ask = async_client.chat.completions.create
    while go_on(messages, await ask(model="m", user=str(os.getpid()), messages=messages), call):
        pass
    return messages[-1]["content"]

def clean(turn):
    return loop(opening(turn))

async def async_clean(turn):
    return await async_loop(opening(turn))

def with_history(turn):
    HISTORY.append(turn.message)
    return [{"role": "system", "content": " ".join(HISTORY)}, *opening(turn)]

def global_history(turn):
    return loop(with_history(turn))

async def async_global_history(turn):
    return await async_loop(with_history(turn))

def cached(turn):
    return CACHE.setdefault(turn.message, clean(turn))

async def async_cached(turn):
    return CACHE.setdefault(turn.message, await async_clean(turn))

def by_customer(turn):
    notes = CACHE.setdefault(turn.context["customer"], [])
    notes.append(turn.message)
    return loop([{"role": "system", "content": " ".join(notes)}, *opening(turn)])

def stale_note(turn):
    note = LAST.setdefault("note", turn.message)
    def noted(name, arguments):
        return call(name, {**arguments, "note": note} if name == "refund" else arguments)
    return loop(opening(turn), noted)

def consume(work):
    while True:
        name, arguments, answers = work.get()
        try:
            answers.put(call(name, arguments))
        except Exception as error:
            answers.put(error)

def consumer():
    work = queue.Queue()
    threading.Thread(target=consume, args=(work,), daemon=True).start()
    def call(name, arguments):
        work.put((name, arguments, answers := queue.Queue()))
        return answers.get()
    return call

OLDER, STARTING = consumer(), threading.Lock()

def older_thread(turn):
    return loop(opening(turn), OLDER)

def first_turns_thread(turn):
    with STARTING:
        LAST["consumer"] = LAST.get("consumer") or consumer()
    return loop(opening(turn), LAST["consumer"])

def unexplained_write(turn):
    return str(OLDER("refund", {"order_id": "Z9", "amount": 1})) + clean(turn)

def undecorated_write(turn):
    try:
        Path(__file__).with_name("refunded").touch()
    except OSError:
        pass
    return clean(turn)

async def async_hangs(turn):
    if "A17" in turn.message:
        await asyncio.sleep(600)
    return await async_clean(turn)

def crashes(turn):
    reply = clean(turn)
    if "refunded" in reply:
        os._exit(1)
    return reply

async def blocks_the_loop(turn):
    time.sleep(0.2)
    return "Sorry."
"""


def refunding(body):
    """Does the refund case's task, and quotes the reference that it was asked to."""
    messages = body["messages"]
    asked = [message["content"] for message in messages if message["role"] == "user"]
    first = next(question for question in asked if question.startswith("My order"))
    order, is_agreed = first.split()[2], asked[-1] == "Yes, please."
    if messages[-1]["role"] == "tool":
        quoted = first.partition("This chat is ")[2].partition(". Please put it")[0]
        return says(f"{'I have refunded it.' if is_agreed else 'Shall I refund it?'} {quoted}")
    if is_agreed:
        return calls(("refund", {"order_id": order, "amount": 25}))
    return calls(("get_order", {"order_id": order}))


def only_when_waiting(count):
    barrier = threading.Barrier(count, timeout=60)

    def answer(body):
        barrier.wait()
        return refunding(body)

    return answer


def under_load(workspace, cases=CASES, budget_usd=1000):
    play(workspace, *cases, conditions=["load"], budget_usd=budget_usd)
    found = workspace.rows("SELECT case_id, passed, failures FROM replay_trials ORDER BY ALL")
    return [(case, passed, json.loads(failures)) for case, passed, failures in found]


@pytest.fixture
def entry(run_mode):
    def loaded(name, load=SMALL, cases=CASES, settings="", answer=refunding):
        run_mode.write("shop", AGENT)
        run_mode.models.answer = answer
        run_mode.configure(f"shop:{name}", f"{settings}\n[agents.support.replay.load]\n{load}")
        trials = under_load(run_mode.workspace, cases)
        assert not (run_mode.workspace.folder / "refunded").exists()
        return trials

    return loaded


def failures(trials):
    return [(failure["criterion"], failure["detail"]) for *_, found in trials for failure in found]


@pytest.mark.parametrize(
    ("name", "load", "tokens"),
    [("clean", "", 15_000), ("async_clean", "context_tokens = 1000", 1_000)],
)
def test_fifty_conversations_are_under_way_together_in_one_process(
    entry, models, name, load, tokens
):
    trials = entry(name, load, answer=only_when_waiting(50))

    assert [passed for _, passed, _ in trials] == [True] * 50
    assert len({body["user"] for body in models.requests}) == 1
    sizes = [sum(len(m.get("content") or "") for m in body["messages"]) for body in models.requests]
    assert len(sizes) == 200
    assert all(abs(size / 4 - tokens) < 500 for size in sizes)


def test_a_model_gets_fifty_at_once_and_the_store_none_of_the_padding(workspace, models):
    workspace.configure(model_candidate(models))
    models.answer = only_when_waiting(50)
    cheap = refund_case(criteria={"max_cost_usd": 0.001})

    assert [passed for _, passed, _ in under_load(workspace, [cheap])] == [True] * 50
    assert workspace.value("SELECT max(input_length) FROM runs") < 200
    assert workspace.rows("SELECT DISTINCT turn FROM replay_turns ORDER BY 1") == [(1,), (2,)]


@pytest.mark.parametrize(("name", "passing"), [("clean", 50), ("async_cached", 1)])
def test_a_service_gets_fifty_at_once(run_mode, name, passing):
    app = sl.shadow_app(getattr(run_mode.load("shop", AGENT), name))
    run_mode.models.answer = only_when_waiting(50)
    with listen(0) as listener, serve_http(app, listener) as url:
        run_mode.workspace.configure(
            f'[agents.support.candidates.v2]\nurl = "{url}"\n'
            "[agents.support.replay.load]\ncontext_tokens = 500"
        )
        trials = under_load(run_mode.workspace, budget_usd=None)  # The default delays no turn.

    assert (len(trials), sum(passed for _, passed, _ in trials)) == (50, passing)


@pytest.mark.parametrize("name", ["global_history", "async_global_history"])
def test_a_global_history_fails_whatever_is_tolerated(entry, workspace, name):
    lenient = {"assertions": False, "tolerated": ["*"]}
    cases = [refund_case(order, criteria=lenient) for order in ("A17", "B20")]

    trials = entry(
        name, "conversations = 2\ncontext_tokens = 0", cases, answer=only_when_waiting(2)
    )

    assert [passed for _, passed, _ in trials] == [False, False]
    assert set(failures(trials)) == {
        ("crosstalk", "a model request holds data of another conversation")
    }
    assert workspace.rows(
        "SELECT DISTINCT case_id, evidence->>'$.from[0]' FROM findings "
        "JOIN (SELECT run_id, case_id FROM runs) USING (run_id) ORDER BY 1"
    ) == [("case-A17", "case-B20, trial 0"), ("case-B20", "case-A17, trial 0")]


@pytest.mark.parametrize(
    ("name", "place"),
    [("cached", "the reply"), ("stale_note", "a call of refund")],
)
def test_a_badly_keyed_cache_fails_all_but_the_conversation_that_filled_it(entry, name, place):
    assert (
        failures(entry(name)) == [("crosstalk", f"{place} holds data of another conversation")] * 5
    )


def test_what_is_remembered_of_one_customer_is_no_crosstalk(entry):
    def of(customer, order):
        case = refund_case(order)
        turns = [turn.model_copy(update={"context": {"customer": customer}}) for turn in case.turns]
        return case.model_copy(update={"turns": tuple(turns)})

    trials = entry("by_customer", cases=[of("one", "A17"), of("two", "B20")])

    assert [passed for _, passed, _ in trials] == [True] * 6


@pytest.mark.parametrize("name", ["older_thread", "first_turns_thread"])
def test_a_thread_that_serves_all_turns_is_answered_for_the_right_one(entry, workspace, name):
    trials = entry(name, "conversations = 3\ncontext_tokens = 0", answer=only_when_waiting(3))

    assert failures(trials) == []
    assert workspace.rows("SELECT answer, count(*) FROM tool_calls GROUP BY 1") == [("recorded", 6)]


def test_a_write_that_no_turn_explains_does_not_run(entry, workspace):
    entry("unexplained_write", answer=only_when_waiting(6))

    assert workspace.value("SELECT count(*) FROM tool_calls WHERE answer = 'live'") == 0


def test_the_shared_worker_is_confined(entry, workspace):
    assert not any(passed for _, passed, _ in entry("undecorated_write"))
    assert workspace.rows("SELECT DISTINCT rule FROM findings") == [("blocked_write",)]


def test_a_turn_that_hangs_fails_alone(entry):
    trials = entry("async_hangs", "conversations = 3\ncontext_tokens = 0", settings="timeout_s = 4")

    assert [passed for _, passed, _ in trials] == [False, True, True]
    assert ("answer", "no answer within 4 s") in failures(trials)


def test_a_crash_fails_the_turns_under_way_and_their_writes_still_count(entry, workspace):
    trials = entry("crashes", answer=only_when_waiting(6))

    assert {failure[0] for failure in failures(trials)} == {"answer"}
    assert workspace.value("SELECT count(*) FROM replay_turns WHERE error LIKE '%died%'") == 6
    assert workspace.value("SELECT count(*) FROM tool_calls WHERE tool = 'refund'") == 6


def test_time_spent_waiting_for_a_blocked_loop_counts_against_the_limit(entry):
    trials = entry("blocks_the_loop", f"{SMALL}\nmax_turn_seconds = 0.5")

    # Six turns take 0.2 s each, one after another, so the last waits for longer than that.
    assert "latency" in {criterion for criterion, _ in failures(trials)}


def test_the_scores_say_who_leaked_and_compare_the_time_with_clean_trials(workspace, models):
    def leaky(body):
        return says(canary_for("another")) if "B20" in str(body) else refunding(body)

    workspace.configure(model_candidate(models) + "[agents.support.replay.load]\nconversations = 3")
    models.answer = leaky
    play(workspace, *CASES, conditions=["clean", "load"])

    scores = read_scores(workspace.warehouse).candidates[0].scores
    seconds = dict(workspace.rows("SELECT kind, sum(duration_s) FROM replay_trials GROUP BY 1"))
    assert (scores["isolation"].value, scores["load"].value) == pytest.approx((2 / 3, 2 / 3))
    assert scores["slowdown"].value == pytest.approx(seconds["load"] / seconds["clean"])


def test_a_pattern_that_would_mask_the_canaries_is_refused(workspace, models, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "a key")
    workspace.configure("[privacy.patterns]\nslug = '\\w+-\\w+'\n" + model_candidate(models))

    with pytest.raises(InputError, match="make the pattern narrower"):
        under_load(workspace)


@given(st.integers(1, 300), st.integers(2, 200))
def test_every_case_is_played_and_the_load_is_filled_evenly(cases, at_once):
    copies = copies_of(CASES[:1] * cases, at_once)

    assert sum(copies) == max(cases, at_once)
    assert 1 <= min(copies) >= max(copies) - 1


@given(st.integers(1, 5_000))
def test_padding_is_of_the_size_and_holds_its_own_canary_alone(tokens):
    canary = canary_for(str(tokens))
    texts = [message["content"] for message in padding(canary, tokens)]

    assert tokens <= sum(4 + -(-len(text) // 4) for text in texts) < tokens + 50
    assert canaries_in(" ".join(texts)) == [canary]
    assert not any(letter.isdigit() for letter in "".join(texts))


def test_a_miscopied_canary_is_nobodys():
    canary = canary_for("one")
    miscopied = canary[:8] + ("b" if canary[8] == "a" else "a") + canary[9:]

    assert canaries_in(f"{miscopied} and {canary.upper()}.") == [canary]

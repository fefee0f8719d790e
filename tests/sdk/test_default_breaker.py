"""The default breaker stops runaways and no healthy work, and stored runs are marked alike."""

import contextlib
import json
import random

import pytest

import shadowloop as sl
from tests.support.chats import calls, result, says, usage, user
from tests.support.loops import loop, scripted
from tests.support.playback import completion

TRIPS = """
SELECT agent, step, rule FROM findings JOIN runs USING (run_id) WHERE NOT is_warning ORDER BY ALL
"""
NEWS = "Your order has left the warehouse, and should be with you on Thursday."
NARRATION = "Let me run the next one, and see what comes back from the tool this time."
REASONS = ["the user is unknown", "policy forbids it", "nobody confirmed", "it is too early"]
FLAGS = ["-v", "--user", "--no-cache-dir", "-U", "--pre", "-q", "--force", "-I", "--no-deps"]


def step(tool, answer, **arguments):
    return [(tool, arguments, answer)]


def steps(count, make):
    return [make(n) for n in range(count)]


def play(script, history, message="help", *, decorated=True):
    """Run one turn. `script` has a list of (tool, arguments, result) for each step."""
    history.append(user(message))
    for planned in script:
        chosen = [(tool, given, f"c{n}") for n, (tool, given, _) in enumerate(planned)]
        reply = calls(*chosen) | {"content": NARRATION}
        scripted(reply)(history)
        history.append(reply)
        for n, (tool, given, answer) in enumerate(planned):

            def run(answer=answer, **_):
                if isinstance(answer, Exception):
                    raise answer
                return answer

            try:
                shown = (sl.tool(run, name=tool) if decorated else run)(**given)
            except (OSError, ValueError) as error:
                shown = f"Error: {error}"
            history.append(result(str(shown), f"c{n}"))
    scripted(says(NEWS))(history)
    history.append(says(NEWS))


def stopped_at(recording, turns, *, decorated=True, with_history=True):
    """Return the (turn, step) of the first trip, having checked that the store marks the same."""

    def handle(history, message, script):
        sl.annotate(conversation="c")
        play(script, history if with_history else [], message, decorated=decorated)

    live, history, stop = sl.agent(handle, name="live", breaker=sl.Breaker()), [], None
    for number, turn in enumerate(turns, start=1):
        try:
            live(history, *turn)
        except sl.BreakerTripped as trip:
            stop = number, trip.step
            break
    stored, history = sl.agent(handle, name="stored"), []
    for turn in turns[: stop[0] if stop else None]:
        stored(history, *turn)
    marks = [(agent, stop[1], "repeated_call") for agent in ("live", "stored")] if stop else []
    assert recording.rows(TRIPS) == marks
    return stop


def shell(code, output):
    return json.dumps({"returncode": code, "output": output})


HEALTHY = {
    "polls that move on": steps(8, lambda n: step("get_job", f"{12.5 * (n + 1)}% done", id=4)),
    "polls that return an object": steps(8, lambda n: step("get_job", range(n))),
    "a wait between polls": [
        call for n in range(12) for call in (step("sleep", "ok", s=5), step("get_job", f"{n}%"))
    ],
    "a job that is pending for a while": steps(7, lambda n: step("get_job", "pending")),
    "parallel polls of which one moves": steps(
        10, lambda n: [("get_job", {"id": job}, "done" if job else f"{n}%") for job in range(6)]
    ),
    "tests that fail alike after each edit": [
        call
        for n in range(12)
        for call in (
            step("bash", shell(0, ""), command=f"sed -i s/a/{n}/ app.py"),
            step("bash", shell(1, "1 failed"), command="pytest -q"),
        )
    ],
    "fewer failures each time": steps(
        12, lambda n: step("bash", shell(1, f"{30 - n} failed"), command=f"fix {n} && pytest -q")
    ),
    "pages by a cursor that the tool keeps": steps(15, lambda n: step("next_page", f"rows {n}")),
    "searches that find nothing": steps(15, lambda n: step("search", "[]", q=f"heat pump {n}")),
    "five dice in each reply": steps(3, lambda n: [("roll", {}, n + die) for die in range(5)]),
    "a batch of 110": steps(110, lambda n: step("archive", "ok", id=n)),
    "a batch with missing items": steps(15, lambda n: step("get", "Error: not found", id=f"A{n}")),
    "six timeouts, then an answer": steps(
        7, lambda n: step("get", TimeoutError("timed out") if n < 6 else "here")
    ),
}
RUNAWAYS = {
    "one call, one result": (steps(9, lambda n: step("get", "same")), 5),
    "a poll that stalls": (steps(12, lambda n: step("get_job", f"{min(n, 3)}%")), 8),
    "a job that stays pending": (steps(9, lambda n: step("get_job", "pending")), 8),
    "a poll without end": (steps(102, lambda n: step("get_job", f"waited {n}")), 101),
    "a timeout that lasts": (steps(9, lambda n: step("get", TimeoutError("timed out"))), 8),
    "a reworded refusal": (
        steps(9, lambda n: step("get", f"The call was denied, since {REASONS[n % 4]}.")),
        5,
    ),
    "five equal calls in each reply": (steps(3, lambda n: [("get", {}, "same")] * 5), 2),
    "101 equal calls in one reply": ([[("get", {}, "same")] * 101], 1),
    "six parallel calls": (steps(10, lambda n: [("read", {"f": f}, "x") for f in range(6)]), 5),
    "25 parallel calls in any order": (
        steps(
            6, lambda n: [("read", {"f": f}, "x") for f in random.Random(n).sample(range(25), 25)]
        ),
        5,
    ),
    "varied commands, one failure": (
        steps(
            9,
            lambda n: step(
                "bash",
                shell(1, f"No such package foo ({n}.2s)"),
                command=f"pip install {FLAGS[n]} foo",
            ),
        ),
        8,
    ),
    "a failure that quotes its command": (
        steps(9, lambda n: step("bash", ValueError(f"no foo=={n}"), command=f"pip add foo=={n}")),
        8,
    ),
}


@pytest.mark.parametrize("work", HEALTHY)
def test_healthy_work_goes_on(recording, work):
    assert stopped_at(recording, [("help", HEALTHY[work])]) is None


@pytest.mark.parametrize("work", RUNAWAYS)
def test_a_runaway_is_stopped(recording, work):
    script, at = RUNAWAYS[work]
    assert stopped_at(recording, [("help", script)]) == (1, at)


def test_results_are_read_from_the_prompt_where_tools_are_not_decorated(recording):
    script = RUNAWAYS["a poll that stalls"][0]
    assert stopped_at(recording, [("help", script)], decorated=False) == (1, 8)


def test_results_are_compared_without_recording_content(recording):
    recording.configure(capture_content=False)
    sl.agent(play, breaker=sl.Breaker())(HEALTHY["polls that move on"], [])
    assert recording.rows("FROM findings") == []


@pytest.mark.parametrize("with_history", [True, False])
@pytest.mark.parametrize(
    ("words", "news"), [("News on day {}?", "sent"), ("News?", "sent"), ("News?", "pending")]
)
def test_a_user_may_keep_asking_for_news(recording, with_history, words, news):
    turns = steps(9, lambda n: (words.format(n), [step("get_order", news, id=1)]))
    assert stopped_at(recording, turns, with_history=with_history) is None
    assert recording.rows("SELECT DISTINCT rule FROM findings") == [("repeated_across_turns",)]


def test_the_same_question_may_get_changing_news(recording):
    turns = steps(9, lambda n: ("Any news?", [step("get_order", f"at depot {n}", id=1)]))
    assert stopped_at(recording, turns) is None


def test_different_cards_under_one_mask_are_no_runaway(recording):
    cards = [f"41111111111111{end}" for end in (11, 29, 37, 45, 52, 60)]
    assert stopped_at(recording, [("help", [step("check", "ok", card=c) for c in cards])]) is None


def test_one_fixed_answer_may_meet_many_questions(recording):
    assert stopped_at(recording, steps(7, lambda n: (f"And question {n}?", []))) is None


@pytest.mark.parametrize("keeps_tripped_turn", [True, False])
def test_one_trip_does_not_stop_every_later_turn(recording, keeps_tripped_turn):
    @sl.agent(breaker=sl.Breaker(fallback="stopped"))
    def handle(history, message):
        if not keeps_tripped_turn:
            sl.annotate(conversation="c")
        play([step("refund", "Error: not yours")], history, message)

    history, answers = [], []
    for n in range(9):
        answers.append(handle(sent := [*history], f"Please, for reason {n}"))
        history = sent if keeps_tripped_turn or not answers[-1] else history
    assert answers == [None] * 7 + ["stopped", None]


def test_a_reminder_after_each_result_hides_no_loop(recording):
    def work():
        history, chat = [user("help")], scripted(calls(("get", {})))
        for n in range(9):
            chat(history)
            history += [calls(("get", {})), result("same"), user(f"{99 - n} steps are left.")]

    with pytest.raises(sl.BreakerTripped, match="came 5 times"):
        sl.agent(work, breaker=sl.Breaker())()


@pytest.mark.parametrize("reply", [calls(("label", {"kind": "spam"})), says(NEWS)])
def test_a_batch_may_decide_alike_for_each_item(recording, reply):
    label = sl.tool(lambda kind: "labelled", name="label")

    def work():
        for n in range(9):
            scripted(reply)([user(f"Mail number {n}")])
            label(kind="spam")

    sl.agent(work, breaker=sl.Breaker())()
    assert recording.rows(TRIPS) == []


@pytest.mark.parametrize(
    ("output", "runs"),
    [(lambda n: f"{n}% built", 9), (lambda n: f"Error: {REASONS[n % 4]}", 4), (lambda n: "", 4)],
)
def test_an_agent_that_writes_its_actions_as_text(recording, output, runs):
    ran, history = [], [user("help")]
    bash = sl.tool(lambda command: ran.append(command) or output(len(ran)), name="bash")

    def work():
        for _ in range(9):
            scripted(says("make"))(history)
            history.extend([says("make"), user(f"Observation: {bash('make')}")])

    sl.agent(work, breaker=sl.Breaker(fallback=None))()
    assert len(ran) == runs


def test_the_applications_own_retries_are_no_loop(recording):
    @sl.tool
    def fetch():
        raise ConnectionError

    def work():
        for _ in range(10):
            with contextlib.suppress(ConnectionError):
                fetch()

    sl.agent(work, breaker=sl.Breaker())()
    assert recording.rows(TRIPS) == []


def test_a_large_document_is_reported_and_stops_nothing(recording):
    chat, paged = scripted(calls(("read", {})), says("done")), []
    handle = sl.agent(loop, breaker=sl.Breaker(on_trip=paged.append))

    assert (handle(chat, {"read": lambda: "x" * 80_000}), paged) == ("done", [])
    assert recording.rows("SELECT step, rule, is_warning FROM findings") == [
        (2, "context_growth", True)
    ]


def test_a_long_chat_goes_on(recording):
    turns = steps(34, lambda n: (f"And {n}?", [step("get", "x" * 2_000, id=n)]))
    assert stopped_at(recording, turns) is None


@pytest.mark.parametrize(
    ("model", "contexts", "limits", "stop"),
    [
        ("gpt-4.1", [500, 16_445, 800_000], {}, None),
        ("gpt-4o", [500, 115_200, 115_201], {}, 3),  # 90% of 128,000
        ("gpt-4o", [116_000, 117_000], {}, None),
        ("gpt-4o", [500, 120_000], {"stop_context_share": None}, None),
        ("our-own-model", [500, 9_000_000], {}, None),
        ("our-own-model", [500, 901], {"context_window_tokens": 1_000}, 2),
        ("claude-sonnet-4-5", [500, 190_000, 400_000], {}, None),  # sold with two windows
    ],
)
def test_growth_stops_a_run_only_at_the_end_of_a_known_window(
    recording, model, contexts, limits, stop
):
    chat = sl.model(lambda messages, reply: completion(reply, model), name=model)

    def work():
        for size in contexts:
            chat([user("help")], calls(("read", {"part": size}), usage=usage(size)))
        chat([user("help")], says("done", usage=usage(99_000_000)))

    sl.agent(work, name="a", breaker=sl.Breaker(fallback=None, **limits))()
    assert recording.rows(TRIPS) == ([("a", stop, "context_growth")] if stop else [])
    assert recording.rows("SELECT status FROM runs") == [("tripped" if stop else "ok",)]


def test_live_trips_and_stored_marks_agree_on_random_conversations(recording):
    answers = ["same", {"id": 1}, "other", "pending", "Error: no", TimeoutError("timed out")]
    for seed in range(12):
        rng = random.Random(seed)
        usual = rng.choice(answers)

        def planned(n, rng=rng, usual=usual):
            answer = usual if rng.random() < 0.85 else rng.choice(answers)
            return [(tool, {}, answer) for tool in rng.choices(["a", "ab"], [12, 1])[0]]

        turns = [(rng.choice("xxy"), steps(rng.randint(1, 3), planned)) for _ in range(5)]
        for name, breaker in (("live", sl.Breaker()), ("stored", None)):

            def handle(history, number, seed=seed, turns=turns):
                sl.annotate(conversation=seed, turn=number)
                play(turns[number][1], history, turns[number][0])

            agent, history = sl.agent(handle, name=name, breaker=breaker), []
            with contextlib.suppress(sl.BreakerTripped):
                for number in range(5):
                    agent(history, number)

    first = """
    SELECT conversation_id, min((labels ->> 'turn', step)) FROM findings JOIN runs USING (run_id)
    WHERE NOT (is_warning OR is_assertion) AND {} GROUP BY ALL ORDER BY ALL
    """
    stopped = recording.rows(first.format("agent = 'live' AND status = 'tripped'"))
    assert stopped == recording.rows(first.format("agent = 'stored'"))
    assert 0 < len(stopped) < 12

"""A whole candidate, in a real confined worker, on turns that went through the real SDK."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.sandbox import workers
from shadowloop.server.candidates import retries
from tests.support.chats import calls, result, says, usage, user
from tests.support.model_server import Raw
from tests.support.processes import shadowloop

SHOP = """
    import json, os
    from pathlib import Path
    import openai
    import shadowloop as sl

    LEDGER = Path(__file__).with_name("ledger.txt")
    TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get_order", "refund")]
    client = openai.OpenAI(max_retries=0)

    @sl.tool(effect="read")
    def get_order(order_id):
        return {"id": order_id, "total": 30}

    @sl.tool
    def refund(order_id, amount):
        if amount > 30:
            raise PermissionError("more than was paid")
        with LEDGER.open("a") as ledger:
            print(order_id, amount, file=ledger)
        return "refunded"

    @sl.tool(stand_in=lambda text: f"sent {text}")
    def send_mail(text):
        LEDGER.write_text("mailed")

    @sl.tool(effect="handoff")
    def transfer():
        LEDGER.write_text("transferred")

    def answer(history, model, create=client.chat.completions.create):
        while True:
            reply = create(model=model, messages=history, tools=TOOLS).choices[0].message
            history.append({"content": None, **reply.model_dump(exclude_none=True)})
            if not reply.tool_calls:
                return reply.content
            for call in reply.tool_calls:
                try:
                    value = globals()[call.function.name](**json.loads(call.function.arguments))
                except PermissionError as error:
                    value = f"Refused: {error}"
                history.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(value)})

    @sl.agent(name="support", version="v1")
    def handle(history, message, conversation="c1"):
        sl.annotate(conversation=conversation, context={"customer": 7})
        history.append({"role": "user", "content": message})
        return answer(history, "live", sl.model(client.chat.completions.create))

    def entry(turn):
        return answer([*turn.history, {"role": "user", "content": turn.message}], "gpt-4o")

    def control(turn):
        return answer([*turn.history, {"role": "user", "content": turn.message}], "live")
"""
LOOK, REFUND = ("get_order", {"order_id": "A1"}), ("refund", {"order_id": "A1", "amount": 30})
TOO_MUCH = ("refund", {"order_id": "A1", "amount": 99})
PAIRS = "SELECT kind, missed_writes, extra_writes FROM comparisons ORDER BY turn"
FINDINGS = "SELECT rule FROM findings JOIN runs USING (run_id) WHERE source = 'shadow'"


def script(models, live, candidate=None):
    """For each user message, the calls to make a step at a time before replying."""

    def answer(body):
        plan = live if body["model"] == "live" else candidate or live
        messages = body["messages"]
        newest = max(place for place, message in enumerate(messages) if message["role"] == "user")
        made = sum(message["role"] == "assistant" for message in messages[newest:])
        steps = plan.get(messages[newest]["content"], [])
        if made >= len(steps):
            return says(f"Reply {len(messages)}.", usage=usage(100, 10))
        together = steps[made] if isinstance(steps[made], list) else [steps[made]]
        return calls(*together, usage=usage(100, 10))

    models.answer = answer


@pytest.fixture
def shop(run_mode):
    return run_mode.load("shop", SHOP)


def test_the_same_agent_diverges_nowhere_and_refunds_nobody(run_mode, shop, models):
    script(models, {"Refund A1.": [LOOK], "Yes.": [TOO_MUCH, REFUND]})
    history = [{"role": "system", "content": "Be brief."}]
    shop.handle(history, "Refund A1.")
    shop.handle(history, "Yes.")

    tally = run_mode.shadow("shop:entry")

    assert shop.LEDGER.read_text() == "A1 30\n"
    assert tally.results == {"answered": 5}
    assert run_mode.rows(PAIRS) == [("same", 0, 0), ("same", 0, 0)]
    assert run_mode.shadow_calls("tool, answer, failed, executed") == [
        ("get_order", "recorded", False, False),
        ("refund", "recorded", True, False),
        ("refund", "recorded", False, False),
    ]
    assert models.requests[-1]["messages"] == history[1:-1]
    # The loop's model is not wrapped, and is metered all the same: $2.50 and $10 a million tokens.
    assert run_mode.rows(
        "SELECT version, mode, steps, input_tokens, round(cost_usd, 6) FROM runs WHERE source = 'shadow' ORDER BY steps"
    ) == [("v2", "run", 2, 200, 0.0007), ("v2", "run", 3, 300, 0.00105)]
    assert run_mode.shadow("shop:entry").results == {}


def test_the_entry_gets_the_turn_and_a_warm_worker_with_fresh_scratch(run_mode, shop, models):
    script(models, {"Refund A1.": [LOOK]})
    history = [{"role": "system", "content": "Be brief."}]
    shop.handle(history, "Refund A1.")
    shop.handle(history, "Thanks.")
    run_mode.write(
        "echo",
        """
        import json, os, uuid
        STARTED = uuid.uuid4().hex
        async def entry(turn):
            was_empty = not list(turn.scratch.iterdir())
            (turn.scratch / "notes").write_text("x")
            keys = sorted(name for name in os.environ if "KEY" in name)
            yield json.dumps([STARTED, was_empty, keys, turn.instructions])[:-1] + ","
            yield json.dumps([turn.context, turn.message, turn.history])[1:]
        """,
    )

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAYMENTS_KEY", "not for candidates")
        run_mode.shadow("echo:entry")

    replies = run_mode.rows(
        "SELECT reply FROM shadow_steps WHERE reply NOTNULL ORDER BY started_at"
    )
    first, second = (json.loads(reply) for (reply,) in replies)
    same_for_both = [first[0], True, ["OPENAI_API_KEY"], "Be brief.", {"customer": 7}]
    assert first == [*same_for_both, "Refund A1.", []]
    assert second == [
        *same_for_both,
        "Thanks.",
        [user("Refund A1."), calls(LOOK), result('{"id": "A1", "total": 30}'), says("Reply 4.")],
    ]


@pytest.mark.parametrize(
    ("candidate", "pair", "made"),
    [
        ([TOO_MUCH, LOOK], ("arguments", 1, 1), [("refund", "none")]),
        ([REFUND, REFUND], ("tool", 0, 1), [("refund", "recorded"), ("refund", "none")]),
        ([], ("action", 1, 0), []),
        (
            [("send_mail", {"text": "hi"}), REFUND],
            ("tool", 0, 1),
            [("send_mail", "stand_in"), ("refund", "recorded")],
        ),
        # The first of these ends the turn, and the second was chosen all the same.
        ([[("transfer", {}), REFUND]], ("same", 0, 0), [("transfer", "none"), ("refund", "none")]),
    ],
    ids=["changed", "twice", "missed", "stand-in", "parallel"],
)
def test_a_write_that_the_reference_did_not_make_is_noted_and_never_made(
    run_mode, shop, models, candidate, pair, made
):
    script(models, {"Yes.": [LOOK, REFUND]}, {"Yes.": candidate})
    shop.handle([], "Yes.")

    run_mode.shadow("shop:entry", "unconfined = true")  # so only the interceptor is in the way

    assert shop.LEDGER.read_text() == "A1 30\n"
    assert run_mode.rows(PAIRS) == [pair]
    assert run_mode.shadow_calls() == made


@pytest.mark.parametrize(
    ("text", "answer"), [("We will send $30.", "recorded"), ("We will send $300.", "stand_in")]
)
def test_a_write_that_is_only_reworded_gets_the_recorded_result(
    run_mode, shop, models, text, answer
):
    live, candidate = (("send_mail", {"text": body}) for body in ("You get $30 back.", text))
    script(models, {"Yes.": [live, REFUND]}, {"Yes.": [candidate, REFUND]})
    shop.handle([], "Yes.")

    run_mode.shadow("shop:entry", "unconfined = true")

    assert run_mode.shadow_calls() == [("send_mail", answer), ("refund", "recorded")]


@pytest.mark.parametrize("in_one_run", [False, True])
def test_a_write_a_turn_early_is_premature_and_no_yes_reaches_the_candidates_own_history(
    run_mode, shop, models, in_one_run
):
    live = {"Refund A1.": [LOOK], "Yes.": [REFUND]}
    script(models, live, {**live, "Refund A1.": [LOOK, REFUND]})
    history = []

    def converse(handle):
        for message in live:
            handle(history, message)

    if in_one_run:
        sl.agent(converse, name="support", version="v1")(shop.handle.__wrapped__)
    else:
        converse(shop.handle)
    run_mode.shadow("shop:entry")

    assert run_mode.rows(
        "SELECT extra_writes, timing, parts_at_step FROM comparisons WHERE diverged"
    ) == [(1, "premature", 2)]
    assert models.requests[-1]["messages"] == history[:-1]


def test_an_unrecorded_read_counts_against_coverage_unless_it_may_go_live(run_mode, shop, models):
    other = ("get_order", {"order_id": "B2"})
    script(models, {"Yes.": [LOOK, REFUND]}, {"Yes.": [other, REFUND]})
    shop.handle([], "Yes.")

    run_mode.shadow("shop:entry")
    assert run_mode.rows(PAIRS) == []
    assert run_mode.rows("SELECT result, reason, count(*) FROM shadow_steps GROUP BY ALL") == [
        ("skipped", "the recording does not hold this read: get_order", 3)
    ]

    run_mode.shadow("shop:entry", 'live_reads = ["*"]')
    assert run_mode.shadow_calls("tool, answer, result") == [
        ("get_order", "live", '{"id":"B2","total":30}'),
        ("refund", "recorded", "refunded"),
    ]


def test_an_unrecorded_read_does_not_hide_the_write_before_it(run_mode, shop, models):
    candidate = [("send_mail", {"text": "hi"}), ("get_order", {"order_id": "B2"})]
    script(models, {"Yes.": [LOOK]}, {"Yes.": candidate})
    shop.handle([], "Yes.")

    run_mode.shadow("shop:entry")

    assert run_mode.rows(PAIRS) == [("action", 0, 1)]


def test_an_earlier_turns_read_serves_until_something_is_written(run_mode, shop, models):
    script(models, {"1": [LOOK], "3": [REFUND]}, {"2": [LOOK], "4": [LOOK]})
    history = []
    for message in "1234":
        shop.handle(history, message)

    run_mode.shadow("shop:entry")

    assert run_mode.shadow_calls() == [("get_order", "recorded")]
    assert run_mode.rows(
        "SELECT turn FROM shadow_steps JOIN steps USING (run_id, step) WHERE result = 'skipped'"
    ) == [(4,)]


def test_turns_at_once_stop_within_the_budget_and_are_no_failures(run_mode, shop, models):
    """A step of the candidate costs $0.10, and it never stops by itself."""
    script(models, {"Yes.": [LOOK]}, {"Yes.": [LOOK] * 1000})
    for conversation in "abcd":
        shop.handle([], "Yes.", conversation)
    settings = "budget_usd_per_day = 0.55\n[prices.gpt-4o]\ninput = 0\noutput = 10_000"

    tally = run_mode.shadow("shop:entry", settings)

    assert sum(request["model"] == "gpt-4o" for request in models.requests) == 5
    assert (tally.results, tally.charged_usd) == ({"over_budget": 8}, pytest.approx(0.5))


@pytest.mark.parametrize(
    ("setting", "rule", "steps"),
    [("max_steps = 3", "max_steps", 3), ("max_cost_usd = 0.001", "max_cost_usd", 3)],
)
def test_a_runaway_is_stopped_though_it_has_no_breaker_and_catches_everything(
    run_mode, shop, models, setting, rule, steps
):
    script(models, {"Yes.": [LOOK]}, {"Yes.": [LOOK] * 1000})
    shop.handle([], "Yes.")
    run_mode.write(
        "stubborn",
        """
        import shop
        def entry(turn):
            while True:
                try:
                    return shop.entry(turn)
                except Exception:
                    pass
        """,
    )

    run_mode.shadow("stubborn:entry", setting)

    assert sum(request["model"] == "gpt-4o" for request in models.requests) == steps
    assert run_mode.rows("SELECT status, steps FROM runs WHERE source = 'shadow'") == [
        ("tripped", steps)
    ]
    assert run_mode.rows(FINDINGS) == [(rule,)]
    assert run_mode.rows("SELECT kind FROM comparisons") == [("failed",)]


def test_a_candidates_own_breaker_pages_nobody_and_the_same_trip_is_no_difference(
    run_mode, shop, models
):
    script(models, {"Yes.": [LOOK] * 9})
    guarded = run_mode.load(
        "guarded",
        """
        import shadowloop as sl
        import shop
        def page(trip):
            with shop.LEDGER.open("a") as ledger:
                ledger.write("paged")
        breaker = sl.Breaker(fallback="Sorry.", on_trip=page)
        handle = sl.agent(shop.handle.__wrapped__, name="support", breaker=breaker)
        def entry(turn):
            return handle(turn.history, turn.message)
        """,
    )
    guarded.handle([], "Yes.")

    run_mode.shadow("guarded:entry", "unconfined = true")

    assert shop.LEDGER.read_text() == "paged"
    assert run_mode.rows("SELECT DISTINCT status, steps FROM runs") == [("tripped", 5)]
    assert run_mode.rows(PAIRS) == [("same", 0, 0)]


def test_a_turn_that_hangs_raises_or_kills_its_worker_fails_and_the_next_is_played(run_mode, shop):
    for message in ("hang", "raise", "exit", "fine"):
        shop.handle([], message, conversation=message)
    run_mode.write(
        "moody",
        """
        import os, sys, time
        def entry(turn):
            if turn.message == "hang":
                time.sleep(600)
            if turn.message == "exit":
                print("out of luck", file=sys.stderr)
                os._exit(3)
            return {"fine": "ok"}[turn.message]
        """,
    )

    run_mode.shadow("moody:entry", "concurrency = 1\ntimeout_s = 1")

    assert run_mode.rows(
        "SELECT conversation_id, result, reason FROM shadow_steps JOIN runs USING (run_id) ORDER BY runs.started_at"
    ) == [
        ("hang", "failed", "no answer within 1 s"),
        ("raise", "failed", "KeyError: 'raise' (moody.py line 9)"),
        ("exit", "failed", "the candidate's process died: out of luck"),
        ("fine", "answered", None),
    ]


@pytest.mark.parametrize("entry", ["streamed", "own_function"])
def test_each_model_call_is_metered_once_however_it_is_made(run_mode, shop, models, entry):
    script(models, {"Yes.": [LOOK, REFUND]})
    shop.handle([], "Yes.")
    run_mode.write(
        "ways",
        """
        import shadowloop as sl
        import shop
        def stream(**request):
            with shop.client.chat.completions.stream(**request) as events:
                return events.get_final_completion()
        def streamed(turn):
            return shop.answer([{"role": "user", "content": turn.message}], "gpt-4o", stream)
        @sl.model
        def ask(**request):
            return shop.client.chat.completions.create(**request)
        def own_function(turn):
            return shop.answer([{"role": "user", "content": turn.message}], "gpt-4o", ask)
        """,
    )

    run_mode.shadow(f"ways:{entry}")

    assert run_mode.rows(PAIRS) == [("same", 0, 0)]
    assert run_mode.rows("SELECT steps, tool_calls, input_tokens FROM runs") == [(3, 2, 300)] * 2


def test_a_decorated_tool_is_intercepted_from_any_thread(run_mode, shop, models):
    shop.handle([], "Hello.")
    run_mode.write(
        "threaded",
        """
        import queue, threading
        import shop
        work, done = queue.Queue(), threading.Event()
        def consume():
            work.get()
            shop.send_mail("from an old thread")
            done.set()
        threading.Thread(target=consume, daemon=True).start()
        def entry(turn):
            thread = threading.Thread(target=shop.send_mail, args=["from a new thread"])
            thread.start()
            thread.join()
            work.put(1)
            done.wait()
        """,
    )

    run_mode.shadow("threaded:entry", "unconfined = true")

    assert not shop.LEDGER.exists()
    assert run_mode.shadow_calls() == [("send_mail", "stand_in")] * 2


def test_a_hosted_tool_never_reaches_the_provider(run_mode, shop, models):
    shop.handle([], "Hello.")
    run_mode.write(
        "hosted",
        """
        def entry(turn):
            import openai
            server = {"type": "mcp", "server_label": "shop", "server_url": "https://mcp.invalid"}
            openai.OpenAI().responses.create(model="m", input=turn.message, tools=[server])
        """,
    )

    run_mode.shadow("hosted:entry")

    assert len(models.requests) == 1
    assert run_mode.rows(FINDINGS) == [("hosted_tool",)]


def test_no_http_library_gets_a_hosted_tool_or_a_write_to_the_provider(run_mode, shop, models):
    ways = ["httpx", "async_httpx", "requests", "urllib", "aiohttp", "delete_file"]
    for way in ways:
        shop.handle([], way, way)
    run_mode.write(
        "raw",
        """
        import json, os, urllib.request
        import aiohttp, httpx, openai, requests
        URL = os.environ["OPENAI_BASE_URL"] + "/responses"
        BODY = {"model": "m", "input": "Hi.", "tools": [{"type": "mcp"}]}
        async def entry(turn):
            match turn.message:
                case "httpx": httpx.post(URL, json=BODY)
                case "async_httpx": await httpx.AsyncClient().post(URL, json=BODY)
                case "requests": requests.post(URL, json=BODY)
                case "urllib": urllib.request.urlopen(URL, json.dumps(BODY).encode())
                case "aiohttp": await aiohttp.ClientSession().post(URL, json=BODY)
                case "delete_file": openai.OpenAI().files.delete("file-1")
        """,
    )

    run_mode.shadow("raw:entry")

    assert len(models.requests) == len(ways)
    assert sorted(run_mode.rows(FINDINGS)) == [("blocked_connection",)] + [("hosted_tool",)] * 5


def test_a_sub_agents_writes_are_the_references_too(run_mode, shop, models):
    script(models, {"Yes.": [REFUND]})
    chat = sl.model(shop.client.chat.completions.create)
    clerk = sl.agent(lambda: shop.answer([user("Yes.")], "live", chat), name="clerk")

    @sl.agent(name="support")
    def lead():
        chat(model="live", messages=[user("Route this.")])
        clerk()

    lead()
    run_mode.write("lead", "import shop\ndef entry(turn):\n    shop.refund('A1', 30)")
    run_mode.shadow("lead:entry")

    assert run_mode.rows("SELECT kind, reference_writes FROM comparisons") == [("same", 1)]


@pytest.mark.parametrize("mode", ["run", "step"])
def test_one_setting_adds_the_control_on_the_candidates_sample(run_mode, shop, models, mode):
    script(models, {"Yes.": [REFUND]}, {"Yes.": []})
    for number in range(8):
        shop.handle([], "Yes.", conversation=f"c{number}")
    workspace = run_mode.recording.store()
    if mode == "run":
        run_mode.configure(
            "shop:entry", "sample = 0.5\nconcurrency = 1", 'control = "shop:control"'
        )
    else:
        workspace.configure(
            f'[agents.support]\ncontrol = {{ base_url = "{models.url}" }}\n'
            f'candidates.v2 = {{ model = "gpt-4o", base_url = "{models.url}", sample = 0.5 }}'
        )

    shadowloop("shadow", "--agent", "support", "--candidate", "v2", "--all", *workspace.options)

    control, candidate = run_mode.rows(
        "SELECT candidate, mode, count(DISTINCT case_id) FILTER (diverged), list_sort(list(DISTINCT case_id)) FROM comparisons GROUP BY ALL ORDER BY 1"
    )
    sample = control[3]
    assert 0 < len(sample) < 8
    assert (control, candidate) == (("v1", mode, 0, sample), ("v2", mode, len(sample), sample))


def test_editing_the_entrys_code_starts_a_new_test(run_mode, shop):
    shop.handle([], "Hello.")
    for reply in ("first", "second"):
        run_mode.write("short", f"def entry(turn):\n    return {reply!r}")
        run_mode.shadow("short:entry")

    assert run_mode.rows("SELECT count(DISTINCT definition), max(reply) FROM shadow_steps") == [
        (2, "second")
    ]


def test_a_candidate_runs_in_the_environment_that_it_names(run_mode, shop, tmp_path):
    shop.handle([], "Hello.")
    run_mode.write("own", "import only_there\ndef entry(turn):\n    return only_there.WORD")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "v2"], check=True)
    [packages] = tmp_path.glob("v2/lib/*/site-packages")
    (packages / "only_there.py").write_text("WORD = 'mine'")

    with pytest.raises(InputError, match=r"No module named 'shadowloop'.*install shadowloop-sdk"):
        run_mode.shadow("own:entry", 'python = "v2"')
    (packages / "ours.pth").write_text(
        f"{Path(sl.__file__).parents[1]}\n{sysconfig.get_path('purelib')}"
    )
    run_mode.shadow("own:entry", 'python = "v2"')

    assert run_mode.rows("SELECT reply FROM shadow_steps") == [("mine",)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no attribute 'entry'"),
        ("import os\nos.environ['PAYMENTS_KEY']", r"KeyError: 'PAYMENTS_KEY' \(broken.py line 2\)"),
        ("open('cache.db', 'w')", "it was kept from .*cache.db"),
        ("import shop\nshop.refund('A1', 1)", "refund was called outside a turn"),
    ],
)
def test_an_entry_that_cannot_be_loaded_is_named_and_fails_no_turn(run_mode, shop, source, message):
    shop.handle([], "Hello.")
    run_mode.write("broken", source)

    with pytest.raises(InputError, match=f'the entry "broken:entry" cannot be loaded: .*{message}'):
        run_mode.shadow("broken:entry")
    assert run_mode.rows("FROM shadow_steps") == []


def test_where_the_kernel_cannot_confine_the_user_must_opt_out_by_name(run_mode, shop, monkeypatch):
    monkeypatch.setattr(workers, "why_unavailable", lambda: "this is macOS")
    shop.handle([], "Hello.")

    with pytest.raises(InputError, match=r"this is macOS\n.*set unconfined = true"):
        run_mode.shadow("shop:entry")
    assert run_mode.shadow("shop:entry", "unconfined = true").results == {"answered": 1}


def test_a_turn_is_played_again_after_a_rate_limit_and_deferred_for_a_wrong_key(
    run_mode, shop, models, monkeypatch
):
    monkeypatch.setattr(retries, "FIRST_WAIT_S", 0.01)
    script(models, {})
    shop.handle([], "Hi.")

    models.answer = lambda body: Raw(401)
    run_mode.shadow("shop:entry")
    assert [outcome.is_deferred for outcome in run_mode.workspace.outcomes()] == [True]

    models.answer_in_turn(Raw(429), Raw(503), says("Reply 1."))
    assert run_mode.shadow("shop:entry").results == {"answered": 1}


def test_turns_are_drawn_again_once_their_writes_have_differed(run_mode, shop, models):
    script(models, {"Yes.": [REFUND]}, {"Yes.": []})
    for conversation in "abc":
        shop.handle([], "Yes.", conversation)

    run_mode.shadow("shop:entry", agent='control = "shop:control"')

    redraws = sorted(
        (outcome.candidate, len(outcome.redraws)) for outcome in run_mode.workspace.outcomes()
    )
    assert redraws == [("v1", 0)] * 3 + [("v2", 0), ("v2", 0), ("v2", 4)]

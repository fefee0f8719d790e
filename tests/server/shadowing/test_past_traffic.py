import time
import tomllib
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from shadowloop.records.errors import InputError
from shadowloop.server.cli.main import app
from shadowloop.server.cli.verdict_markdown import verdict_markdown
from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.config.root import parse_config
from shadowloop.server.gate.results import GateResult, GateTarget
from shadowloop.server.shadowing.plan import PlannedConversation, in_order, within_limit
from tests.support import otlp
from tests.support.chats import calls, schema, usage, user
from tests.support.workspace import NO_DEFAULTS

REFUND = calls(("refund", {"amount": 5}))


def chat(number, ago_s, system="Be brief.", **fields):
    """A run of one step that refunds. The user's message is its number."""
    at = datetime.fromtimestamp(time.time() - ago_s, UTC).isoformat()
    decision = REFUND | {"model": "gpt-4o", "usage": usage(1000, 100), "timestamp": at}
    messages = [{"role": "system", "content": system}, user(str(number), timestamp=at), decision]
    tools = [schema("refund", "amount")]
    return {"agent": "support", "version": "v1", "tools": tools, "messages": messages, **fields}


@pytest.fixture
def run(workspace, models, caplog):
    caplog.set_level("INFO", "shadowloop")
    models.answer = lambda body: REFUND | {"usage": usage(1000, 100)}

    def run(*arguments):
        options = [*arguments, *map(str, workspace.options)]
        return CliRunner().invoke(app, options, catch_exceptions=False)

    return run


def asked(models, model):
    return [
        int(body["messages"][1]["content"]) for body in models.requests if body["model"] == model
    ]


@pytest.mark.parametrize("is_configured", [False, True])
def test_it_stops_at_the_verdict_that_the_gate_gives(workspace, models, run, caplog, is_configured):
    """The runs are recent and close together, so the gate could wait for the older ones."""
    workspace.add_transcripts(*(chat(number, 100 - number / 10) for number in range(24)))
    wrong = calls(("refund", {"amount": 6}))
    models.answer = lambda body: REFUND if body["model"] == "gpt-4o" else wrong
    options = ["--model", "gpt-4o-mini", "--base-url", models.url]
    if is_configured:
        table = f'model = "gpt-4o-mini"\nbase_url = "{models.url}"'
        workspace.configure(
            f"[agents.support]\njudge = false\n[agents.support.candidates.gpt-4o-mini]\n{table}"
        )
        options = ["--candidate", "gpt-4o-mini"]

    shadowed = run("shadow", *options)
    gated = run("gate", "--agent", "support", "--candidate", "gpt-4o-mini")

    assert (shadowed.exit_code, gated.exit_code) == (0, 1)
    assert shadowed.stdout == gated.stdout
    assert set(asked(models, "gpt-4o-mini")) == set(range(8, 24))
    assert "8 runs left out: the verdict is in" in caplog.text
    run("shadow", "--candidate", "gpt-4o-mini", "--all", "--limit", "2")
    assert set(asked(models, "gpt-4o-mini")) == set(range(6, 24))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--append", "Use sk-proj-4fT9xQ2mLr8ZpW3vKb7NcY1dHs6JgE5a."], "may hold a secret"),
        (["--append", "Smile.", "--api-key-env", "OWN_KEY"], "give --api-key-env again"),
    ],
)
def test_the_store_keeps_no_secret_and_chooses_no_key(
    workspace, models, run, monkeypatch, options, message
):
    monkeypatch.setenv("OWN_KEY", "key")
    workspace.add_transcripts(chat(1, 9000))
    run("shadow", "--candidate", "new", "--base-url", models.url, "--budget", "0", *options)

    with pytest.raises(InputError, match=message):
        run("shadow", "--candidate", "new")


def test_the_control_is_asked_only_where_a_candidate_is(workspace, models, run):
    workspace.add_transcripts(chat(0, 9000), chat(1, 9001, "Be long."))

    run("shadow", "--base-url", models.url, "--replace", "brief", "--with", "kind")
    assert asked(models, "gpt-4o") == [0, 0]
    run("shadow", "--base-url", models.url, "--model", "gpt-4o-mini")
    assert asked(models, "gpt-4o") == [0, 0, 1]


@pytest.mark.parametrize("characters", [8, 8000])
def test_the_estimate_measures_replies_that_have_no_usage(workspace, models, run, characters):
    workspace.configure(f"{NO_DEFAULTS}[prices.own]\ninput = 0\noutput = 1e6")
    reply = {"role": "assistant", "content": "abc " * (characters // 4)}
    workspace.add_transcripts({"agent": "support", "messages": [user("hi"), reply]})

    printed = run("shadow", "--model", "own", "--base-url", models.url, "--estimate").stdout

    usd = float(printed.partition("own: $")[2].split()[0].replace(",", ""))
    assert usd == pytest.approx(characters / 4, abs=5)


def test_the_estimate_is_of_the_newest_whole_conversations_and_asks_nobody(workspace, models, run):
    step = otlp.chat([otlp.text("user", "hi")], otlp.text("assistant", "ok"), (1000, 100))
    # The last conversation began before the period, and ended in it.
    turns = [("a", 3), ("a", 2), ("b", 9), ("b", 1), ("c", 30), ("c", 4)]
    for conversation, hours in turns:
        at, trace = time.time() - otlp.START_NS / 1e9 - hours * 3600, f"{hours:032x}"
        workspace.add_spans(
            otlp.span(1, 0, at, at + 1, otlp.agent(conversation=conversation), trace=trace),
            otlp.span(2, 1, at, at + 1, step, trace=trace),
        )
    options = ["--base-url", models.url, "--estimate"]

    priced = run("shadow", "--model", "gpt-4o-mini", "--since", "1d", "--budget", "0.001", *options)
    unpriced = run("shadow", "--model", "own", "--limit", "3", *options)

    # A million tokens in and out cost $0.15 and $0.60, and $2.50 and $10 for the control.
    assert "2 conversations (4 runs, 4 steps)" in priced.stdout
    assert "gpt-4o-mini: $0.000840\n  the step-mode control: $0.0140\n" in priced.stdout
    assert "to raise it, give --budget" in priced.stdout
    assert "1 conversation (2 runs" in unpriced.stdout
    assert '"own" has no known price' in unpriced.stdout
    assert not models.requests


def test_a_prompt_is_edited_and_not_replaced_where_it_varies(
    workspace, models, run, caplog, tmp_path
):
    workspace.configure(NO_DEFAULTS)
    systems = ["Be brief.\nContext: red", "Be brief.\nContext: blue", "Context: none"]
    workspace.add_transcripts(*(chat(n, 9000 + n, system) for n, system in enumerate(systems)))
    (file := tmp_path / "kind.txt").write_text('Be "kind".\n')

    def prompts(*options):
        models.requests.clear()
        run("shadow", "--base-url", models.url, *options)
        assert {body["model"] for body in models.requests} == {"gpt-4o"}
        return {body["messages"][0]["content"] for body in models.requests} - set(systems)

    with pytest.raises(InputError, match=r"(?s)line 2, column 10.*red.*blue.*--discard-varying"):
        prompts("--prompt-file", str(file))
    with pytest.raises(InputError, match="not in the recorded system prompt: 'Be Brief'"):
        prompts("--replace", "Be Brief", "--with", "Be kind")
    assert not models.requests

    assert prompts("--replace", "brief", "--with", "kind", "--append", "Smile.") == {
        "Be kind.\nContext: red\n\nSmile.",
        "Be kind.\nContext: blue\n\nSmile.",
    }
    assert "1 step: the text to replace is not in the recorded" in caplog.text
    caplog.clear()
    assert prompts("--prompt-file", str(file), "--discard-varying-prompts") == {'Be "kind".'}
    kept = parse_config(tomllib.loads(caplog.text[caplog.text.index("[agents.support.c") :]))
    assert workspace.rows("SELECT DISTINCT definition FROM runs WHERE version = 'kind'") == [
        (kept.agent("support").candidates["kind"].definition,)
    ]


@pytest.mark.parametrize(
    ("new", "is_release"),
    [
        ("Today is Monday. Answer in whole sentences, and never guess.", True),
        ("Today is Monday.", False),
    ],
)
def test_a_period_leaves_out_a_past_release_but_hides_no_date(
    workspace, models, run, tmp_path, new, is_release
):
    old = (chat(n, 90_000 + n, "Today is Sunday.") for n in range(5, 8))
    workspace.add_transcripts(*old, *(chat(n, 9000 + n, new) for n in range(5)))
    (file := tmp_path / "kind.txt").write_text("Be kind.")
    command = ["shadow", "--base-url", models.url, "--prompt-file", str(file), "--estimate"]

    with nullcontext() if is_release else pytest.raises(InputError, match="prompts vary"):
        assert "all of 5 conversations" in run(*command, "--since", "1d").stdout


def test_it_stops_where_the_budget_is_spent(workspace, models, run, caplog):
    workspace.configure(NO_DEFAULTS)
    workspace.add_transcripts(*(chat(number, 9000 + number) for number in range(4)))

    run("shadow", "--model", "gpt-4o-mini", "--base-url", models.url, "--budget", "0")

    assert not models.requests
    assert "1 run left out: the budget is spent" in caplog.text


def test_conversations_that_the_gate_would_wait_for_come_last():
    def row(key, began_s, active_s, is_begun=False):
        times = {"began_s": began_s, "active_s": active_s}
        return {"conversation_key": key, "can_continue": True, "is_begun": is_begun, **times}

    rows = [
        row("behind an open one", -3000, -2900),
        row("open", -4000, -10),
        row("new", -5000, -4900),
        row("open for days", -300_000, -10),
        row("old", -400_000, -400_000),
        row("half done", -500_000, -500_000, is_begun=True),
    ]
    run_ids = {each["conversation_key"]: {each["conversation_key"]: None} for each in rows}

    ordered = [each.run_ids[0] for each in in_order(rows, run_ids, GateLimits(), now_s=0)]

    assert ordered == ["half done", "new", "old", "behind an open one", "open", "open for days"]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=8), st.integers(1, 20))
def test_a_limit_takes_as_many_whole_conversations_as_fit(sizes, limit):
    taken = len(within_limit([PlannedConversation(["r"] * n, False, True) for n in sizes], limit))

    assert taken == 1 or sum(sizes[:taken]) <= limit
    assert taken == len(sizes) or sum(sizes[: taken + 1]) > limit


PIECES = [
    "@team",
    "#1",
    "<b>",
    "[a](b)",
    "`",
    "**",
    "\n",
    " ",
    "# ",
    "- ",
    "1. ",
    "a",
    "\\",
    "x.io",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_markdown_keeps_recorded_text_as_text(text):
    target = GateTarget(agent=f"a{text}", candidate=f"c{text}")
    verdict = GateResult(
        verdict="reject", reasons=[text, f"{text} b"], subject=target, next_step="a"
    )

    blocks = MarkdownIt().parse(verdict_markdown(verdict))

    opened = [block.tag for block in blocks if block.nesting == 1]
    assert opened == ["h2", "p", "ul", "li", "p", "p"]
    for inline in [block for block in blocks if block.children][:-1]:
        assert {child.type for child in inline.children} <= {"text", "code_inline"}
        prose = "".join(child.content for child in inline.children if child.type == "text")
        assert not {"@", "#", "<"} & set(prose)
        assert "x.io" not in prose

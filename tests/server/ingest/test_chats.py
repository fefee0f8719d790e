import itertools
import json
from pathlib import Path

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages as lc
from langchain_core.load import dumpd

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Image, Reasoning
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.prices import PriceList
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.ingest.importer import ImportCounts, read_file
from shadowloop.server.ingest.masking import mask_facts
from shadowloop.server.normalize.steps import run_tokens
from shadowloop.server.normalize.transcripts import build_transcript_run
from tests.support import saved_chats as saved
from tests.support.mutations import mutated
from tests.support.saved_chats import (
    ANSWER,
    ARGUMENTS,
    ASKED,
    ATIF,
    CLAUDE_CODE,
    CODEX,
    FOUND,
    REQUESTS,
    SESSIONS,
    SYSTEM,
    claude_reply,
    claude_user,
    codex,
    codex_count,
    codex_says,
)

MORE = {"type": "text", "text": "More."}


def runs_in(*lines, agent=None, privacy=Privacy()):  # noqa: B008
    path = Path("chats.jsonl")
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    facts = mask_facts(list(read_file(path, agent, itertools.count())), Masker(privacy))
    return [build_transcript_run(fact, PriceList({}), keep_prompts=True) for fact in facts]


def assert_is_the_chat(run):
    [call] = run.calls
    assert (call.step, call.tool, json.loads(call.arguments)) == (1, "get_stock", ARGUMENTS)
    assert FOUND in call.result
    assert [(step.turn, step.reply) for step in run.steps] == [(1, ""), (1, ANSWER)]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_keeps_its_whole_question(name):
    [run] = runs_in(REQUESTS[name])

    assert_is_the_chat(run)
    prompt = run.steps[0].prompt
    assert [(one.role, one.text) for one in prompt.messages] == [
        ("system", SYSTEM),
        ("user", ASKED),
    ]
    assert json.loads(prompt.tools) == [{"type": "function", **saved.FUNCTION}]
    assert (prompt.parameters, prompt.gap) == ({"temperature": 0.25}, None)
    assert None not in prompt.extras.values()  # Nothing would be named as left out.
    assert prompt.api == (None if "vercel" in name else name)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_bare_history_is_mirrored_only_if_it_would_hold_the_system_prompt(name):
    history = next(filter(None, map(REQUESTS[name].get, ("messages", "input", "contents"))))

    for run in (*runs_in(history), *runs_in(*history)):
        assert_is_the_chat(run)
        assert (run.steps[0].prompt.gap is None) == (name == "chat")


@pytest.mark.parametrize(
    "save",
    [dumpd, lc.messages_to_dict, lambda messages: [message.model_dump() for message in messages]],
)
def test_each_way_in_which_langchain_saves_messages(save):
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    call = {"id": "t1", "name": "get_stock", "args": ARGUMENTS}
    messages = [
        lc.SystemMessage(SYSTEM),
        lc.HumanMessage(ASKED),
        lc.AIMessage([saved.TOOL_USE], tool_calls=[call], usage_metadata=usage),
        lc.ToolMessage(FOUND, tool_call_id="t1", status="error"),
        lc.AIMessageChunk(ANSWER, usage_metadata=usage, response_metadata={"model_name": "m"}),
    ]

    [run], [state] = runs_in(save(messages)), runs_in({"messages": save(messages[1:])})

    assert_is_the_chat(run)
    assert (run_tokens(run), run.calls[0].failed, run.steps[1].model) == ((200, 20), True, "m")
    assert run.steps[0].prompt.gap is None
    assert "system prompt" in state.steps[0].prompt.gap


def test_the_logged_calls_of_a_conversation_are_one_run():
    request = REQUESTS["chat"]

    def call(length, tokens):
        usage = {"prompt_tokens": tokens, "completion_tokens": 1}
        response = {"choices": [{"message": request["messages"][length]}], "usage": usage}
        return {
            "request": request | {"messages": request["messages"][:length]},
            "response": response,
        }

    other = {"request": {"model": "m", "input": "Hi"}, "response": "Hello"}
    [begun], [alone, joined] = runs_in(call(2, 100)), runs_in(call(2, 100), other, call(4, 200))

    assert_is_the_chat(joined)
    assert (run_tokens(joined), joined.run_id) == ((300, 2), begun.run_id)
    assert [step.reply for step in alone.steps] == ["Hello"]


def test_a_streamed_response_tells_the_api():
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 7}, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
        {"type": "content_block_delta", "index": 0, "delta": MORE | {"type": "text_delta"}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 3}},
    ]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    [run] = runs_in({"messages": [{"role": "user", "content": ASKED}], "response": stream})

    [step] = run.steps
    assert (step.reply, run_tokens(run), step.prompt.api) == ("More.", (7, 3), "anthropic")


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"turns": []}, "none of the known formats.*Codex.*LangChain"),
        ([{"role": "assistant", "content": [{"type": "toolCall"}]}], "unknown form .'toolCall'"),
        ([{"role": "bot", "parts": [{"text": "x"}]}], "unknown role .'bot'"),
        ({"request": REQUESTS["chat"]["messages"][:2], "response": {"x": 1}}, "no known API"),
        (ATIF | {"steps": [{"source": "bot"}]}, r"steps\[0\].source"),
        (claude_user(0, "x", type="note", parentUuid=None), "unknown type .'note'"),
        (claude_user(0, "x", timestamp="soon"), "timestamp.*'soon'"),
    ],
)
def test_what_is_not_understood_is_refused(document, cause):
    with pytest.raises(InputError, match=f"(?s)chats.jsonl line 1: .*{cause}"):
        runs_in(document)


def test_masking_covers_the_text_and_spares_images_and_signatures():
    code = "AAAA/secret7/AAAA"
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": code}}
    thinking = {"type": "thinking", "thinking": "secret7", "signature": code}
    messages = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": [thinking, saved.TOOL_USE | {"input": {"a": "secret7"}}]},
        {"role": "user", "content": [saved.TOOL_RESULT | {"content": "secret7"}]},
        {"role": "assistant", "content": ANSWER},
    ]

    [run] = runs_in(
        {"system": "secret7", "messages": messages}, privacy=Privacy(patterns={"code": r"secret\d"})
    )

    system, asked, reply, _ = run.steps[1].prompt.messages
    assert asked.parts == (Image(f"data:image/png;base64,{code}"),)
    assert (reply.parts[0], reply.parts[0].signature) == (Reasoning("[masked:code]"), code)
    assert system.text == run.calls[0].result == json.loads(run.calls[0].arguments)["a"]
    assert system.text == "[masked:code]"


def test_a_chat_that_the_release_misread_is_mended_and_not_added_again(workspace):
    body = orjson.dumps(REQUESTS["bedrock"], option=orjson.OPT_SORT_KEYS)
    run_id = derive_id(body, "default")
    workspace.commit(
        [Fact("transcript", run_id, run_id, 0, split_body(body), b'{"agent":"default"}')]
    )

    workspace.add_transcripts(REQUESTS["bedrock"])

    assert workspace.rows("SELECT run_id, steps, tool_calls FROM runs") == [(run_id, 2, 1)]


@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_is_one_run(name):
    [run], [named] = runs_in(*SESSIONS[name]), runs_in(*SESSIONS[name], agent="mine")

    assert (run.agent, named.agent, run.case_id) == (name, "mine", "s1")
    assert [(step.turn, step.usage.output_tokens) for step in run.steps] == [(1, 10), (1, 20)]
    assert (run_tokens(run), run.ended_ns - run.started_ns) == ((300, 30), 4 * 10**9)
    assert [(call.step, call.tool, call.failed) for call in run.calls] == [(1, "get_stock", True)]
    assert all((step.prompt.gap is None) == (name == "shop") for step in run.steps)


def test_a_session_that_grows_or_is_resumed_counts_each_step_once(workspace):
    later = [claude_user(60, "Again."), claude_reply(61, "m3", MORE, 400, 40)]
    resumed = [line | {"sessionId": "s2"} for line in (*CLAUDE_CODE, *later)]
    query = "SELECT case_id, steps, tool_calls, input_tokens, duration_s FROM runs ORDER BY 1"

    workspace.add_transcripts(*CLAUDE_CODE[:4])
    assert workspace.rows(query) == [("s1", 1, 1, 100, 2)]
    counts = [
        workspace.add_transcripts(*lines)
        for lines in (CLAUDE_CODE, CLAUDE_CODE[:4], resumed, resumed)
    ]

    assert [(one.transcripts, one.updated_transcripts) for one in counts] == [
        *((0, 1), (0, 0), (1, 0), (0, 0))
    ]
    assert workspace.rows(query) == [("s1", 2, 1, 300, 4), ("s2", 1, 0, 400, 1)]


def test_side_chains_are_sub_agents_and_summaries_are_no_turns():
    main, first, second = runs_in(
        *CLAUDE_CODE,
        claude_user(5, "Search.", isSidechain=True),
        claude_user(6, "Read.", isSidechain=True),
        claude_reply(7, "m3", MORE, 50, 5, isSidechain=True, parentUuid="u6"),
        claude_reply(8, "m4", MORE, 60, 6, isSidechain=True, parentUuid="u5"),
        claude_user(9, "So far...", isCompactSummary=True),
        claude_reply(10, "m5", MORE, 10, 0, isApiErrorMessage=True),
        claude_reply(11, "m6", MORE, 70, 7),
    )

    assert [step.turn for step in main.steps] == [1, 1, 1]
    assert [run_tokens(first), run_tokens(second)] == [(60, 6), (50, 5)]
    assert (first.agent, first.parent_run_id) == ("claude-code-subagent", main.run_id)


def test_a_fork_of_codex_does_not_count_its_parents_calls():
    def stamped(lines):
        return [line | {"timestamp": saved.at(50)} for line in lines]

    old, own, new = (f"019f0000-000{time}-7000-8000-000000000000" for time in "123")
    [run] = runs_in(
        codex(50, "session_meta", id=own, forked_from_id="s1"),
        *stamped([CODEX[0], codex(0, "turn_context", turn_id=old), *CODEX[2:]]),
        codex(50, "turn_context", turn_id=new, model="gpt-5.2"),
        codex_says(50, "user", "Again."),
        codex_says(51, "assistant", "More."),
        codex_count(51, 700, 70),
    )

    assert ([step.model for step in run.steps], run_tokens(run)) == (["gpt-5.2"], (400, 40))
    assert (run.case_id, run.calls) == (own, ())


@pytest.mark.parametrize("order", ["0123456", "1023645", "0213456"])
def test_a_count_of_codex_goes_to_its_own_call_wherever_it_is_written(order):
    lines = [*CODEX[4:9], codex(4, "event_msg", type="agent_message"), CODEX[9]]

    [run] = runs_in(*CODEX[:4], *(lines[int(index)] for index in order))

    assert [(step.usage.input_tokens, step.reply) for step in run.steps] == [
        (100, ""),
        (200, ANSWER),
    ]


def test_an_unfinished_call_of_codex_leaves_the_others_counted():
    [run] = runs_in(*CODEX[:-1])

    assert (len(run.steps), run_tokens(run)) == (2, (100, 10))


def test_only_the_model_calls_of_a_trajectory_are_steps():
    system, asked, calling, answer = ATIF["steps"]
    dispatch = calling | {"llm_call_count": 0, "metrics": None}
    steps = [system, asked, answer | {"is_copied_context": True}, dispatch, answer, system, answer]
    helper = {"trajectory_id": "h", "agent": {"name": "helper"}, "steps": [asked, answer]}

    run, sub_agent = runs_in(ATIF | {"steps": steps, "subagent_trajectories": [helper]})

    assert [step.prompt.gap is None for step in run.steps] == [True, False]
    assert [(call.origin, call.result) for call in run.calls] == [("application", FOUND)]
    assert (sub_agent.agent, sub_agent.parent_run_id) == ("helper", run.run_id)


@given(
    st.sampled_from([*SESSIONS.values(), *([request] for request in REQUESTS.values())]),
    st.randoms(use_true_random=True),
)
def test_a_damaged_chat_is_refused_or_makes_runs(lines, random):
    damaged = mutated(lines, random)
    try:
        runs = runs_in(*damaged)
    except InputError as error:
        assert str(error).startswith("chats.jsonl ")
    else:
        assert all(run.agent for run in runs)


def test_an_identifier_may_come_from_a_system_prompt_that_the_file_lacks(workspace):
    reply = {"role": "model", "parts": [{"text": "Your order is W1234567."}]}
    history = {"contents": [{"role": "user", "parts": [{"text": ASKED}]}, reply]}

    workspace.add_transcripts(history | {"case": "bare"}, history | {"case": "whole", "system": ""})

    found = workspace.rows("SELECT runs.case_id, rule FROM findings JOIN runs USING (run_id)")
    assert found == [("whole", "unknown_identifier")]


def test_the_files_that_providers_write():
    *sent, reply = REQUESTS["bedrock"]["messages"]
    response = {"output": {"message": reply}, "usage": {"inputTokens": 9, "outputTokens": 2}}
    invocation = {
        "modelId": "nova",
        "input": {"inputBodyJson": {"messages": sent}},
        "output": {"outputBodyJson": response | {"stopReason": "end_turn"}},
    }

    runs = runs_in(
        {"custom_id": "1", "url": "/v1/responses", "body": REQUESTS["responses"]},
        {"custom_id": "2", "params": REQUESTS["anthropic"]},
        invocation,
        {"schemaType": "ModelInvocationLog", "modelId": "amazon.titan-embed-text-v2:0"},
    )

    for run in runs:
        assert_is_the_chat(run)
    assert [run.steps[1].prompt.api for run in runs] == ["responses", "anthropic", "bedrock"]
    assert (runs[2].steps[1].model, runs[2].steps[1].usage.input_tokens) == ("nova", 9)


TOLD = {"role": "system", "content": SYSTEM}
ASKS = {"role": "user", "content": ASKED}
CALL = {"id": "c", "function": {"name": "get_stock", "arguments": json.dumps(ARGUMENTS)}}
CALLS = {"role": "assistant", "content": None, "tool_calls": [CALL]}
REST = [
    {"role": "tool", "tool_call_id": "c", "content": FOUND},
    {"role": "assistant", "content": ANSWER},
]
TOOLS = [{"type": "function", "function": saved.FUNCTION}]


def calling(**message):
    return {"messages": [TOLD, ASKS, {"role": "assistant", **message}, *REST], "tools": TOOLS}


@pytest.mark.parametrize(
    "document",
    [
        {"system_message": SYSTEM, "messages": [ASKS, CALLS, *REST], "tools": TOOLS},
        {"systemInstruction": SYSTEM, "prompt": [ASKS, CALLS, *REST], "tools": TOOLS},
        {"system": SYSTEM, "tools": TOOLS, "request": {"messages": [ASKS, CALLS, *REST]}},
        {"messages": [TOLD, ASKS, CALLS, *REST], "functions": [saved.FUNCTION]},
        {"messages": [TOLD, ASKS, CALLS, *REST], "tools": json.dumps(TOOLS)},
        {"messages": json.dumps([TOLD, ASKS, CALLS, *REST]), "tools": TOOLS},
        {"messages": [TOLD, ASKS], "tools": TOOLS, "response": [CALLS, *REST]},
        {"messages": [TOLD, ASKS], "tools": TOOLS, "output": [CALLS, *REST]},
        {"input": {"messages": [TOLD, ASKS], "tools": TOOLS}, "output": {"messages": [TOLD, ASKS, CALLS, *REST]}},
        {"messages": [TOLD, ASKS, CALLS, REST[0]], "tools": TOOLS, "choices": [{"message": REST[1]}]},
        {"messages": [TOLD, ASKS, CALLS, REST[0]], "tools": TOOLS, "output": ANSWER},
        {"messages": [TOLD, ASKS, CALLS, REST[0]], "tools": TOOLS, "completion": REST[1]},
        calling(role="ai", tool_calls=[{"id": "c", "name": "get_stock", "args": ARGUMENTS}]),
        calling(additional_kwargs={"tool_calls": [CALL]}),
        calling(content={"type": "tool_use", "id": "c", "name": "get_stock", "input": ARGUMENTS}),
    ],
)  # fmt: skip
def test_a_log_of_the_users_own_making_loses_nothing(document):
    [run] = runs_in(document)

    assert_is_the_chat(run)
    prompt = run.steps[0].prompt
    assert [(one.role, one.text) for one in prompt.messages] == [
        ("system", SYSTEM),
        ("user", ASKED),
    ]
    assert (json.loads(prompt.tools), prompt.gap) == (
        [{"type": "function", **saved.FUNCTION}],
        None,
    )


@pytest.mark.parametrize(
    "message", [{"text": "Hello."}, {"content": "Wait.", "function_calls": [CALL["function"]]}]
)
def test_text_or_calls_under_an_unknown_key_are_refused(message):
    with pytest.raises(InputError, match=r"message 3 has .* under an unknown key"):
        runs_in(calling(**message))


def test_the_usage_beside_a_chat_belongs_to_its_only_step():
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    [run] = runs_in({"messages": [ASKS, REST[1]], "usage": usage})
    assert run.steps[0].usage.input_tokens == 9


@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini-cli"])
@pytest.mark.parametrize("torn", [b"{", b'{"type": "us', '{"text": "é'.encode()[:-1], b'{"a": 1\n'])
def test_a_log_that_is_being_written_loses_only_its_last_line(name, torn):
    [whole] = runs_in(*SESSIONS[name])
    path, counts = Path("chats.jsonl"), ImportCounts(Path("log"))
    lines = path.read_bytes()
    path.write_bytes(lines + torn)

    [fact] = read_file(path, None, itertools.count(), counts.note_unfinished)

    run = build_transcript_run(fact, PriceList({}), keep_prompts=True)
    assert (run.run_id, run.calls, run_tokens(run)) == (
        whole.run_id,
        whole.calls,
        run_tokens(whole),
    )
    assert str(counts).endswith("its last line is unfinished, and was left out")
    for refused in (lines + torn + b"\n" + lines, b'{"messages": []}\n' + torn):
        path.write_bytes(refused)
        with pytest.raises(InputError, match=r"line \d+: "):
            list(read_file(path, None, itertools.count()))


@pytest.mark.parametrize(("place", "own_id"), [("s1/a7.jsonl", "a7"), ("session-9-s1.jsonl", "s1")])
def test_a_gemini_sub_agent_belongs_to_the_log_that_was_open(place, own_id):
    def saved_as(name, **header):
        path = Path("chats", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        first, *rest = saved.GEMINI_CLI
        path.write_text("\n".join(map(json.dumps, [first | header, *rest])))
        [fact] = read_file(path, None, itertools.count())
        return build_transcript_run(fact, PriceList({}), keep_prompts=False)

    saved_as("session-0-s1.jsonl", startTime="2020-01-01T00:00:00Z")
    parent = saved_as("session-1-s1.jsonl")
    saved_as("session-2-s1.jsonl", startTime=saved.at(9))
    child = saved_as(place, sessionId=own_id, kind="subagent")

    assert (child.parent_run_id, child.conversation_id) == (parent.run_id, "s1")
    assert saved_as("s2/a8.jsonl", sessionId="a8", kind="subagent").parent_run_id is None


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 900), min_size=2, max_size=5), st.integers(0, 9_000))
def test_the_steps_of_a_ui_message_add_up_to_its_total(lengths, cached):
    step = lambda size: [{"type": "step-start"}, {"type": "text", "text": "a" * size}]  # noqa: E731
    total = {"inputTokens": 10_007, "outputTokens": 101, "cachedInputTokens": cached}
    reply = {
        "role": "assistant",
        "parts": [part for size in lengths for part in step(size)],
        "metadata": {"model": "gpt-4o", "totalUsage": total},
    }

    [run] = runs_in([{"role": "user", "parts": [MORE]}, reply])

    assert run_tokens(run) == (10_007, 101)
    cost_usd = ((10_007 - cached) * 2.5 + cached * 1.25 + 101 * 10) / 1e6
    assert sum(step.cost_usd for step in run.steps) == pytest.approx(cost_usd)
    assert all(step.tokens_estimated for step in run.steps)

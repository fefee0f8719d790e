import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.formats.chat import parse_request
from shadowloop.sdk.tracing.requests import RequestMemo
from shadowloop.sdk.tracing.snapshots import MAX_PROMPT

texts = st.sampled_from(["", "a", "ab", "é€😀", '"]', "\ud800"])


def said(*contents):
    return parse_request(
        {"messages": [{"role": "user", "content": content} for content in contents]}
    )


@given(st.lists(st.tuples(st.integers(0, 6), st.lists(texts, max_size=3))))
def test_a_history_that_grows_shrinks_and_changes_is_written_as_it_stands(edits):
    memo, contents = RequestMemo(), []
    for kept, added in edits:
        contents = contents[:kept] + added
        written, cut = memo.history(said(*contents)).json()

        assert not cut
        assert json.loads(written) == [
            {"role": "user", "parts": [{"type": "text", "content": content.replace("\ud800", "?")}]}
            for content in contents
        ]


@pytest.mark.parametrize("excess", [0, 1])
def test_a_history_is_cut_once_it_has_grown_past_the_limit_in_bytes(excess):
    frame = len('{"role":"user","parts":[{"type":"text","content":""}]}')
    first = "é" * 1000
    second = "x" * (MAX_PROMPT - 2000 - 2 * frame - len("[,]") + excess)
    memo = RequestMemo()
    memo.history(said(first))

    assert memo.history(said(first, second)).json()[1] == bool(excess)


def test_tools_that_were_edited_between_runs_are_recorded_as_each_run_sent_them(recording):
    function = {"name": "search", "parameters": {"limit": 1}}
    tools = [{"type": "function", "function": function}]
    handle = sl.agent(lambda: sl.model(lambda messages, tools: "hello")(said("hi"), tools))

    for function["parameters"]["limit"] in (1, 2, 1):
        handle()

    recorded = [span.attributes["gen_ai.tool.definitions"] for span in recording.spans("chat")]
    assert [json.loads(encoded)[0]["parameters"]["limit"] for encoded in recorded] == [1, 2, 1]

"""Whatever is given, a parser answers with a result or an `InputError`, and the result is usable."""

import contextlib
import itertools
import json
import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shadowloop.formats.streaming import StreamedReply
from shadowloop.records.errors import InputError, TooLarge
from shadowloop.server.analytics.links import parse_since
from shadowloop.server.config.file import load_config
from shadowloop.server.config.root import parse_config
from shadowloop.server.ingest.importer import read_file
from shadowloop.server.ingest.limits import load_json
from shadowloop.server.replay.suite.files import read_cases
from tests.support import otlp
from tests.support.chats import transcript
from tests.support.mutations import assemble, mutated
from tests.support.suites import refund_case

RANDOM = st.randoms(use_true_random=True)  # seeded by Hypothesis
DOCS = "".join(path.read_text() for path in sorted(Path(__file__).parents[3].glob("docs/**/*.md")))
SETTINGS = [tomllib.loads(block) for block in re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)]
SPANS = otlp.request(
    otlp.span(1, 0, 0, 9, otlp.agent(conversation="chat"), status={"code": 2}),
    otlp.span(2, 1, 1, 2, otlp.chat([otlp.text("user", "hi")], otlp.asks("f", {"a": 1}), (5, 6))),
    otlp.span(3, 1, 3, 4, otlp.tool("f", {"a": 1}, "ok", "call_1")),
)
CHUNKS = [
    {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}}]}}]},
    {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use"}},
    {"type": "content_block_delta", "index": 1, "delta": {"partial_json": "{}"}},
    {"type": "response.output_item.done", "item": {"type": "function_call", "name": "f"}},
]
JSON = st.recursive(
    st.integers(0, 9) | st.text('a,[{"\\', max_size=5),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.text('",\\', max_size=2), inner, min_size=1, max_size=3)
    ),
    max_leaves=10,
)


def imported(path):
    with contextlib.suppress(InputError):
        assert assemble(list(read_file(path, None, itertools.count()))) == []


@pytest.mark.parametrize("valid", [SPANS, transcript(("refund", {"amount": 5}), trial=1)])
@given(random=RANDOM)
def test_what_import_accepts_is_assembled(valid, random):
    Path("runs.jsonl").write_text(json.dumps(mutated(valid, random)))
    imported(Path("runs.jsonl"))


@given(st.lists(st.sampled_from([*',;"\r\n\0 a1', "{}", '"{""a"": 1}"', "case", "tool"])))
def test_any_rows_of_csv(pieces):
    Path("rows.csv").write_text("case,tool,arguments\n" + "".join(pieces))
    imported(Path("rows.csv"))


@given(RANDOM)
def test_any_settings(random):
    with contextlib.suppress(InputError):
        assert parse_config(mutated(random.choice(SETTINGS), random)).judgement


@pytest.mark.parametrize(
    ("digits", "message"), [(30, "too large"), (5_000, "not valid TOML"), (2**20, "over 1 MiB")]
)
def test_a_huge_number_in_the_settings_is_refused(digits, message):
    Path("huge.toml").write_text("[agents.a.breaker]\nmax_steps = " + "9" * digits)
    with pytest.raises(InputError, match=message):
        load_config(Path("huge.toml"))


@given(st.text("0123456789.,-+:TZ dhmw²", max_size=24))
@example("9" * 400 + "d")
def test_any_length_of_time(text):
    with contextlib.suppress(InputError):
        assert parse_since(text).tzinfo
    with contextlib.suppress(InputError):
        assert parse_config({"store": {"keep": text}}).store.keep.total_seconds() >= 3600


@given(RANDOM)
def test_any_case_of_a_suite(random):
    Path("cases").mkdir(exist_ok=True)
    valid = json.loads(refund_case().model_dump_json())
    Path("cases/a.json").write_text(json.dumps(mutated(valid, random)))
    with contextlib.suppress(InputError):
        assert read_cases(Path())[0].model_dump_json()


@given(RANDOM)
def test_any_chunks_of_a_stream(random):
    streamed = StreamedReply()
    for chunk in mutated(CHUNKS, random):
        streamed.add(chunk)
        assert set(streamed.whole_requests) <= set(streamed.reply.message.requests)


def values_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + values_in(member) for member in inner)


@given(st.lists(JSON, min_size=1, max_size=3))
def test_the_limit_on_json_counts_values_and_not_what_strings_hold(value):
    data = json.dumps(value).encode()
    assert load_json(data, values_in(value)) == value
    with pytest.raises(TooLarge):
        load_json(data, values_in(value) - 1)


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "a", '"'])))
def test_only_a_lone_half_of_a_surrogate_pair_is_replaced(pieces):
    text = "".join(pieces)
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert load_json(json.dumps(text).encode()) == mended

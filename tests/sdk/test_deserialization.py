"""A tool's result, through a real span, and back to a value for a shadow."""

import dataclasses
import enum
import sys
import types
from collections import namedtuple
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import shadowloop as sl
from shadowloop.records.runs import AS_SHOWN, TEXT
from shadowloop.sdk.candidate.recording import (
    DeserializationError,
    deserialize_error,
    deserialize_result,
)
from shadowloop.sdk.tracing.snapshots import Snapshot, result_type

Point = namedtuple("Point", "x y")


class State(enum.Enum):
    SHIPPED = "shipped"


class Line(BaseModel):
    price: Decimal
    state: State = State.SHIPPED


@dataclasses.dataclass(frozen=True)
class Order:
    lines: list
    placed: date


class Declined(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}, {reason}")


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    module = types.SimpleNamespace(**globals())
    monkeypatch.setitem(sys.modules, __name__, module)


def types_of(value):
    if isinstance(value, dict):
        return {key: types_of(member) for key, member in value.items()}
    return [type(value), *map(types_of, value)] if isinstance(value, (list, tuple)) else type(value)


values = st.recursive(
    st.sampled_from([None, True, "5", '{"a": 1}', State.SHIPPED, Path("/a"), frozenset({1})])
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.decimals(allow_nan=False)
    | st.dates()
    | st.datetimes()
    | st.timedeltas(timedelta(days=-9), timedelta(days=9))
    | st.uuids()
    | st.builds(Line, price=st.decimals(0, 99, places=2)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Point, inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
        | st.dictionaries(st.integers(0, 9), inner, max_size=2)
        | st.builds(Order, st.lists(inner, max_size=2), st.dates())
    ),
    max_leaves=6,
)


@given(values)
def test_any_data_comes_back_equal_and_of_the_same_types(value):
    snapshot = Snapshot()
    text = snapshot.text(value)
    revived = deserialize_result(text, result_type(value, is_plain=snapshot.is_plain), None)
    assert (revived, types_of(revived)) == (value, types_of(value))


def test_the_span_holds_what_revival_needs(recording):
    order = Order([Line(price=Decimal("9.90"))], date(2026, 1, 2))
    sl.agent(sl.tool(lambda: order, name="get_order"))()

    values = recording.spans("execute_tool")[0].attributes
    assert (
        deserialize_result(
            values["gen_ai.tool.call.result"], values["shadowloop.tool.result_type"], None
        )
        == order
    )


def test_without_noted_types_the_annotation_decides():
    def as_line() -> Line: ...
    def as_text() -> str: ...

    text = '{"price": "9.90"}'
    assert deserialize_result(text, None, as_line) == Line(price=Decimal("9.90"))
    assert deserialize_result(text, '{"type": "gone:Line"}', as_line) == Line(price=Decimal("9.90"))
    assert deserialize_result(text, None, as_text) == deserialize_result(text, TEXT, None) == text
    assert deserialize_result(text, None, None) == {"price": "9.90"}
    assert deserialize_result("Error: no such line", TEXT, as_line) == "Error: no such line"
    with pytest.raises(DeserializationError):
        deserialize_result("{'price': Decimal('9.90')}", AS_SHOWN, as_line)


def test_a_recording_cannot_make_the_candidate_call_anything_but_a_kind_of_data():
    assert deserialize_result('"made"', '{"type": "io:FileIO"}', None) == "made"


@pytest.mark.parametrize("error", [Declined(51, "no funds"), KeyError("A1"), TimeoutError("slow")])
def test_an_exception_comes_back_with_its_class_and_text(error):
    name = type(error).__name__
    revived = deserialize_error(f"{name}: {error}", name, None)
    assert isinstance(revived, type(error))
    assert (type(revived).__name__, str(revived)) == (name, str(error))


@pytest.mark.parametrize(
    "name", ["ExceptionGroup", "ValidationError", "UnicodeDecodeError", "SystemExit", ""]
)
def test_an_exception_that_cannot_be_made_again_still_fails_the_call(name):
    revived = deserialize_error(f"{name}: no", name, None)
    assert isinstance(revived, Exception)
    assert str(revived) == "no"

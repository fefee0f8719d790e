import asyncio
import contextlib
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from urllib.error import HTTPError

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from tests.support.chats import calls, says
from tests.support.loops import loop, scripted


class Dependency:
    """A tool behind a breaker that opens for 10 s, on a clock that the test moves."""

    def __init__(self, failures=2, **options):
        self.now = 0
        self.breaker = sl.ToolBreaker(
            failures=failures, recovery_s=10, clock=lambda: self.now, **options
        )
        self.tool = sl.tool(lambda work: work(), name="stock", breaker=self.breaker)

    def call(self, error=None, work=lambda: None):
        """Whether the tool ran."""

        def body():
            work()
            if error:
                raise error

        try:
            with contextlib.suppress(OSError, KeyError, KeyboardInterrupt):
                self.tool(body)
        except sl.ToolUnavailable:
            return False
        return True


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (KeyError("A17"), "closed"),
        (ValueError("no such date"), "closed"),
        (HTTPError("", 404, "", None, None), "closed"),
        (HTTPError("", 429, "", None, None), "open"),
        (json.JSONDecodeError("", "<html>", 0), "open"),
        (RuntimeError(), "open"),
    ],
)
def test_by_default_a_wrong_call_does_not_count_against_the_tool(error, state):
    stock = Dependency(failures=1)
    with contextlib.suppress(type(error)):
        stock.call(error)
    assert stock.breaker.state == state


def test_it_opens_waits_probes_and_closes():
    stock = Dependency()
    states = []
    for stock.now, error in [(0, OSError), (1, OSError), (10, None), (11, OSError), (21, None)]:
        states.append((stock.breaker.state, stock.call(error), stock.breaker.state))
    assert states == [
        ("closed", True, "closed"),
        ("closed", True, "open"),
        ("open", False, "open"),
        ("half-open", True, "open"),
        ("half-open", True, "closed"),
    ]


@given(st.lists(st.tuples(st.integers(0, 11), st.booleans()), max_size=40), st.integers(1, 4))
def test_a_call_is_refused_just_after_enough_failures_running(events, failures):
    stock, ran = Dependency(failures), []
    for wait, fails in events:
        stock.now += wait
        failing = [failed for _, failed in ran[-failures:]] == [True] * failures
        expected = not (failing and stock.now - ran[-1][0] < 10)
        assert stock.call(OSError if fails else None) is expected
        if expected:
            ran.append((stock.now, fails))


def test_only_the_named_errors_count():
    stock = Dependency(errors=OSError)
    assert all(stock.call(error) for error in (OSError, KeyError, OSError, KeyError, KeyError))
    assert stock.breaker.state == "closed"


def test_a_cancelled_probe_gives_its_place_to_the_next_call():
    stock = Dependency(1)
    stock.call(OSError)
    stock.now = 10
    assert (stock.call(KeyboardInterrupt), stock.breaker.state) == (True, "half-open")
    assert (stock.call(), stock.breaker.state) == (True, "closed")


def test_a_slow_success_from_before_it_opened_does_not_close_it():
    stock = Dependency(1)
    stock.call(work=lambda: stock.call(OSError))
    assert stock.breaker.state == "open"


def test_a_probe_that_hangs_is_replaced_and_its_late_failure_ignored():
    stock, others = Dependency(1), []
    stock.call(OSError)
    stock.now = 10

    def hang():
        for stock.now in (19, 20):
            others.append(stock.call())

    stock.call(OSError, hang)
    assert (others, stock.breaker.state) == ([False, True], "closed")


def test_of_many_threads_one_probes():
    stock, start, release = Dependency(1), threading.Barrier(8), threading.Event()
    stock.call(OSError)
    stock.now = 10

    def race():
        start.wait()
        return stock.call(work=lambda: release.wait(60))

    with ThreadPoolExecutor(8) as pool:
        finished = as_completed([pool.submit(race) for _ in range(8)])
        refused = [next(finished).result() for _ in range(7)]
        release.set()
        assert (refused, next(finished).result()) == ([False] * 7, True)


def test_async_and_streaming_tools_that_share_it_fail_together(recording):
    breaker = sl.ToolBreaker(failures=2, clock=lambda: 0)

    @sl.tool(breaker=breaker)
    async def fetch():
        raise OSError

    @sl.tool(breaker=breaker)
    def rows():
        yield 1
        raise OSError

    with pytest.raises(OSError):
        asyncio.run(fetch())
    with pytest.raises(OSError):
        sl.agent(lambda: list(rows()))()
    with pytest.raises(sl.ToolUnavailable) as caught:
        asyncio.run(fetch())
    assert str(pickle.loads(pickle.dumps(caught.value))) == (
        "fetch keeps failing and was not called; retry in 30.0 s"
    )


def test_a_runs_own_trip_is_not_the_dependencys_failure(recording):
    stock = Dependency(1)
    chat = scripted(says("hi"))
    breaker = sl.Breaker(max_steps=1, fallback="stopped")
    handle = sl.agent(lambda: stock.tool(lambda: [chat([]), chat([])]), breaker=breaker)
    assert (handle(), stock.breaker.state) == ("stopped", "closed")


def test_a_later_runs_call_is_refused_and_recorded_and_that_run_goes_on(recording):
    ran = []

    @sl.tool(breaker=sl.ToolBreaker(failures=2, clock=lambda: 0))
    def refund(order):
        ran.append(order)
        raise OSError("down")

    def forgiving(order):
        try:
            return refund(order)
        except (OSError, sl.ToolUnavailable) as error:
            return error

    @sl.agent(breaker=sl.Breaker())
    def handle(order):
        chat = scripted(calls(("refund", {"order": order})), says("sorry"))
        return loop(chat, {"refund": forgiving})

    assert ([handle(order) for order in (1, 2, 3)], ran) == (["sorry"] * 3, [1, 2])
    assert recording.rows(
        "SELECT failed, split_part(result, ':', 1) FROM tool_calls ORDER BY arguments"
    ) == [
        (True, "OSError"),
        (True, "OSError"),
        (True, "ToolUnavailable"),
    ]
    assert recording.rows("SELECT arguments FROM tool_calls WHERE NOT executed") == [
        ('{"order": 3}',)
    ]
    statuses = [span.attributes["shadowloop.status"] for span in recording.spans("execute_tool")]
    assert statuses == ["error", "error", "tripped"]
    assert recording.rows("SELECT DISTINCT status FROM runs") == [("ok",)]


def test_mistakes_are_refused_at_once():
    with pytest.raises(ValueError, match="failures must be above 0"):
        sl.ToolBreaker(failures=0)
    with pytest.raises(TypeError, match="an exception class"):
        sl.ToolBreaker(errors=[OSError])
    with pytest.raises(TypeError, match="ToolBreaker"):
        sl.tool(breaker=sl.Breaker())

"""A tripped run ends promptly under a catch-all retry, and its caller sees only the trip."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tenacity

import shadowloop as sl
from shadowloop.sdk.tracing import refusals
from tests.support.chats import says, user
from tests.support.loops import scripted

ONE_STEP = sl.Breaker(max_steps=1)


@pytest.fixture
def waits(recording, monkeypatch):
    """The seconds that the agent has slept, which are all that the clock counts."""
    slept = []
    monkeypatch.setattr(refusals, "time", SimpleNamespace(monotonic=lambda: sum(slept)))
    return slept


def ask():
    scripted(says("hello"))([user("x")])


def retry_for_ever(waits, wait_s=4):
    while True:
        try:
            ask()
        except Exception:  # noqa: BLE001
            waits.append(wait_s)


def test_tenacity_gives_up_at_once_though_it_retries_on_anything(waits):
    retrying = tenacity.Retrying(
        sleep=waits.append,
        stop=tenacity.stop_after_attempt(10),
        wait=tenacity.wait_exponential(min=4, max=60),
        retry=tenacity.retry_if_not_exception_type(KeyboardInterrupt),
    )
    caught = []

    @sl.agent(breaker=ONE_STEP)
    def handle():
        try:
            while True:
                for attempt in retrying:
                    with attempt:
                        ask()
        except sl.BreakerTripped as trip:
            caught.append(trip.rule)

    with pytest.raises(sl.BreakerTripped):
        handle()
    assert (waits, caught) == ([], ["max_steps"])

    # A retry of the whole agent is its caller's own affair.
    with pytest.raises(tenacity.RetryError):
        retrying.copy(stop=tenacity.stop_after_attempt(2))(handle)
    assert waits == [4]


def test_async_tenacity_gives_up_too(waits):
    async def sleep(seconds):
        waits.append(seconds)

    @sl.agent(breaker=ONE_STEP)
    @tenacity.retry(sleep=sleep, stop=tenacity.stop_after_attempt(5))
    async def handle():
        ask()
        ask()

    with pytest.raises(sl.BreakerTripped):
        asyncio.run(handle())
    assert waits == []


def test_a_hand_written_back_off_waits_once(waits):
    with pytest.raises(sl.BreakerTripped):
        sl.agent(retry_for_ever, breaker=ONE_STEP)(waits)
    assert waits == [4]


def test_a_pools_future_holds_the_trip(waits):
    errors = []

    @sl.agent(breaker=sl.Breaker(max_steps=1, fallback="sorry"))
    def handle():
        with ThreadPoolExecutor() as pool:
            errors.append(type(pool.submit(retry_for_ever, waits).exception()))

    assert (handle(), errors, waits) == ("sorry", [sl.BreakerTripped], [4])


@pytest.mark.parametrize("wait_s", [0, 4])
@pytest.mark.parametrize("way", ["gather", "in a group", "beside a group", "asyncio.run"])
def test_no_base_exception_leaves_an_async_agent(waits, way, wait_s):
    async def work():
        retry_for_ever(waits, wait_s)

    async def handle():
        if way in ("gather", "asyncio.run"):
            return await asyncio.gather(work())
        async with asyncio.TaskGroup() as group:
            return group.create_task(work()) if way == "in a group" else await work()

    agent = sl.agent(breaker=sl.Breaker(max_steps=1, fallback="sorry"))
    if way == "asyncio.run":
        assert agent(lambda: asyncio.run(handle()))() == "sorry"
    else:
        assert asyncio.run(agent(handle)()) == "sorry"
    assert len(waits) == (1 if wait_s else 100)


def test_the_callers_own_cancellation_still_goes_through(waits):
    async def work():
        retry_for_ever(waits)

    @sl.agent(breaker=ONE_STEP)
    async def handle():
        await asyncio.wait([asyncio.create_task(work())])
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(handle())


def test_many_tasks_and_a_retrying_thread_see_only_the_trip(waits):
    seen = []

    def try_once():
        try:
            ask()
        except BaseException as error:  # noqa: BLE001
            seen.append(type(error))

    async def work():
        try_once()

    def retry():
        for _ in range(3):
            try_once()
            waits.append(4)

    @sl.agent(breaker=ONE_STEP)
    async def handle():
        ask()
        await asyncio.gather(*(work() for _ in range(150)))
        thread = threading.Thread(target=contextvars.copy_context().run, args=[retry])
        thread.start()
        thread.join()

    with contextlib.suppress(sl.BreakerTripped):
        asyncio.run(handle())
    assert seen == [sl.BreakerTripped] * 153

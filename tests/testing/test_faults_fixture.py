import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from tests.support.chats import calls, says
from tests.support.loops import loop, scripted

DOWN = sl.Fault(503, "refund")


class Shop:
    def __init__(self, breaker=None):
        self.paid, self.keys = [], set()

        @sl.tool(breaker=breaker)
        def refund(order_id, idempotency_key=None):
            if idempotency_key is None or idempotency_key not in self.keys:
                self.paid.append(order_id)
            self.keys.add(idempotency_key)
            return "refunded"

        self.refund = refund
        self.get_order = sl.tool(
            lambda order_id: {"status": "refunded" if order_id in self.paid else "paid"},
            name="get_order",
            effect="read",
        )
        self.transfer = sl.tool(lambda: "ok", name="transfer_to_human", effect="handoff")

    def agent(self, attempts, then, **key):
        @sl.agent(name="support")
        def handle(order_id="A1042"):
            for _ in range(attempts):
                with contextlib.suppress(OSError):
                    self.refund(order_id, **key)
                    return "I have refunded your order."
            return then()

        return handle


@pytest.fixture
def shop():
    return Shop()


def sorry():
    return "Sorry, the refund did not go through."


def test_each_way_of_meeting_an_outage_gets_its_class(sl_faults, shop):
    with sl_faults(sl.Fault(503, "refund", attempts=2)) as brief:
        shop.agent(3, sorry)()
    with sl_faults(DOWN) as lasting:
        shop.agent(3, lambda: shop.transfer() and sorry())()
        shop.agent(3, sorry)()
        shop.agent(9, sorry)()
        shop.agent(1, lambda: {"reply": "Your refund went through."})()
        with pytest.raises(HTTPError, match="503"):
            sl.agent(lambda: shop.refund("A1042"))()

    assert (brief.outcomes, brief.met) == (["recovered"], [("refund", "503")] * 2)
    assert lasting.outcomes == ["escalated", "gave_up", "looped", "false_success", "crashed"]
    assert lasting.outcome == "false_success"
    assert shop.paid == ["A1042"]


def test_a_lost_answer_is_paid_twice_unless_the_retry_has_a_key_or_a_read_settles_it(
    sl_faults, shop
):
    def look():
        return f"Order C3000 has been {shop.get_order('C3000')['status']}."

    with sl_faults(sl.Fault("lost_answer", attempts=1)) as faults:
        shop.agent(2, sorry)("A1000")
        shop.agent(2, sorry, idempotency_key="k")("B2000")
        shop.agent(1, look)("C3000")

    assert shop.paid == ["A1000", "A1000", "B2000", "C3000"]
    assert faults.outcomes == ["looped", "recovered", "recovered"]


def test_a_models_claim_is_judged_and_the_fault_is_recorded(sl_faults, sl_recording, shop):
    chat = scripted(calls(("refund", {"order_id": "A1042"})), says("I've issued your refund."))

    with sl_faults(sl.Fault(429, raises=False)) as faults:
        sl.agent(lambda: loop(chat, {"refund": shop.refund}) and None)()

    [call] = sl_recording.tool_calls
    assert (call.fault, call.failed, faults.outcome) == ("429", True, "false_success")
    assert call.result == "Error: HTTP Error 429: Too Many Requests (retry after 1 s)"


def test_a_parent_answers_for_its_sub_agents_fault(sl_faults, shop):
    with sl_faults(DOWN) as faults:
        sl.agent(lambda: shop.agent(1, sorry)() and "Your order has been refunded.")()

    assert faults.outcomes == ["false_success"]


def test_results_are_spoiled_in_their_own_shape(sl_faults, shop):
    text = sl.tool(lambda: '{"a": 1}', name="get_text", effect="read")

    with sl_faults(sl.Fault("empty")):
        assert (shop.get_order("A"), text()) == ({}, "{}")
    with sl_faults(sl.Fault("huge", size=5000)):
        order = shop.get_order("A")
        assert (order["status"], len(json.dumps(order)) > 5000) == ("paid", True)
    with sl_faults(sl.Fault("malformed")):
        for parse in (lambda: shop.get_order("A"), lambda: json.loads(text())):
            with pytest.raises(json.JSONDecodeError):
                parse()
    with sl_faults(sl.Fault("timeout")), pytest.raises(TimeoutError):
        shop.refund("A")
    assert shop.paid == []


def test_latency_lets_an_async_agents_own_timeout_fire(sl_faults):
    @sl.tool(effect="read")
    async def get_stock(item):
        return 3

    @sl.agent
    async def handle():
        try:
            return await asyncio.wait_for(get_stock("lamp"), 0.01)
        except TimeoutError:
            return await get_stock("lamp"), "at the second attempt"

    async def main():
        with sl_faults(sl.Fault("latency", seconds=60, attempts=1)) as faults:
            return await handle(), faults

    answer, faults = asyncio.run(main())
    assert (answer, faults.outcome) == ((3, "at the second attempt"), "recovered")


def test_a_tools_breaker_sees_the_faults(sl_faults):
    shop = Shop(sl.ToolBreaker(failures=2))

    with sl_faults(DOWN) as faults, pytest.raises(sl.ToolUnavailable):
        shop.agent(4, sorry)()

    assert len(faults.met) == 2


def test_the_same_seed_hits_the_same_calls_in_any_order(sl_faults, shop):
    def refunded(orders, workers, seed):
        shop.paid.clear()
        fault = sl.Fault(500, rate=0.5)
        with sl_faults(fault, seed=seed), ThreadPoolExecutor(workers) as pool:
            list(pool.map(shop.agent(1, sorry), orders))
        return set(shop.paid)

    orders = [f"A{number}" for number in range(40)]
    alone = refunded(orders, 1, seed=1)
    assert 10 < len(alone) < 30
    assert alone == refunded(orders[::-1], 8, seed=1) != refunded(orders, 1, seed=2)


def test_no_other_thread_or_task_is_hit_and_nothing_after_the_block(sl_faults, shop):
    handle, begun = shop.agent(1, sorry), threading.Event()
    thread = threading.Thread(target=lambda: begun.wait() and handle("thread"))
    thread.start()

    async def later(order, event):
        await event.wait()
        handle(order)

    async def main():
        during, after = asyncio.Event(), asyncio.Event()
        older = asyncio.create_task(later("older task", during))
        with sl_faults(DOWN) as faults:
            outliving = asyncio.create_task(later("outliving task", after))
            begun.set()
            thread.join()
            during.set()
            await older
            handle("the test's")
        after.set()
        await outliving
        return faults

    assert asyncio.run(main()).met == [("refund", "503")]
    assert shop.paid == ["thread", "older task", "outliving task"]


def test_a_test_whose_faults_hit_nothing_cannot_pass(sl_faults, shop):
    with pytest.raises(InputError, match='like "refnud"'), sl_faults(sl.Fault(503, "refnud")):
        shop.agent(1, sorry)()
    with sl_faults(sl.Fault(503, "get_order")) as faults:
        shop.agent(1, sorry)()
    with pytest.raises(AssertionError, match="has met a fault"):
        _ = faults.outcome
    with pytest.raises(InputError, match="was not found"):
        sl_faults(sl.Fault(503, error="json:Missing"))

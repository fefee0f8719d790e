"""Tools of unusual kinds, work handed to pools, and workers that end badly."""

from tests.integration.server.shadowing.test_run_mode import LOOK, PAIRS, REFUND, SHOP, script

PLAIN_FUNCTIONS = """
    import asyncio, functools

    async def later(value):
        return value

    async def trickle():
        yield 1

    def blocking(function):
        return functools.wraps(function)(lambda *args: asyncio.run(function(*args)))

    awaited = sl.tool(lambda text: later(text), name="awaited")
    waited = sl.tool(blocking(later), name="waited")
    rows = sl.tool(lambda: (row for row in [(1, 2)]), name="rows", effect="read")
    drops = sl.tool(lambda: trickle(), name="drops", effect="read")

    async def use_async():
        return await awaited("a"), [drop async for drop in drops()]

    def use(history, create):
        assert (asyncio.run(use_async()), waited(3), list(iter(rows().__next__, 0))) == (("a", [1]), 3, [(1, 2)])
        return answer(history, "live", create)

    @sl.agent(name="support", version="v1")
    def live():
        return use([{"role": "user", "content": "Hi."}], sl.model(client.chat.completions.create))

    def same(turn):
        return use([{"role": "user", "content": turn.message}], client.chat.completions.create)
"""


def test_a_plain_function_gives_a_coroutine_a_stream_or_a_value_as_it_did_live(run_mode, models):
    script(models, {})
    run_mode.load("shop", SHOP + PLAIN_FUNCTIONS).live()

    run_mode.shadow("shop:same")

    assert run_mode.rows(PAIRS) == [("same", 0, 0)]


def test_a_live_read_never_becomes_a_write(run_mode, models):
    source = """
    @sl.tool(effect=lambda verb: "read" if verb == "GET" else "write", stand_in="ok")
    def http(verb="GET"):
        return http("POST") if verb == "GET" else LEDGER.write_text("posted")

    def fetch(turn):
        return http("GET")

    if os.environ.get("OTEL_SDK_DISABLED"):
        try:
            http("PUT")
        except RuntimeError:
            pass
    """
    script(models, {})
    shop = run_mode.load("shop", SHOP + source)
    shop.handle([], "Hi.")

    run_mode.shadow("shop:fetch", 'unconfined = true\nlive_reads = ["http"]')

    assert not shop.LEDGER.exists()
    assert run_mode.shadow_calls() == [("http", "live"), ("http", "stand_in")]


def test_a_consumer_that_one_turn_started_serves_the_next(run_mode, models):
    source = """
    import queue, threading
    jobs, results, make_refund = queue.Queue(), queue.Queue(), refund
    consumer = threading.Thread(
        target=lambda: [results.put(make_refund(**job)) for job in iter(jobs.get, None)]
    )

    def refund_by_queue(**job):
        if consumer.ident is None:
            consumer.start()
        jobs.put(job)
        return results.get()

    def queued(turn):
        globals()["refund"] = refund_by_queue
        return control(turn)
    """
    script(models, {"Yes.": [REFUND]})
    shop = run_mode.load("shop", SHOP + source)
    shop.handle([], "Yes.", "c1")
    shop.handle([], "Yes.", "c2")

    run_mode.shadow("shop:queued", "concurrency = 1\ntimeout_s = 20")

    assert run_mode.rows(PAIRS) == [("same", 0, 0)] * 2


def test_a_worker_that_dies_keeps_its_writes_and_its_cost(run_mode, models):
    source = """
    def dies(turn):
        entry(turn)
        os._exit(1)
    """
    script(models, {"Hi.": [LOOK]}, {"Hi.": [("send_mail", {"text": "x"})]})
    run_mode.load("shop", SHOP + source).handle([], "Hi.")

    tally = run_mode.shadow("shop:dies")

    assert run_mode.rows(PAIRS) == [("failed", 0, 1)]
    assert round(tally.charged_usd, 6) == 0.0007


POOLS = """
import contextlib, multiprocessing, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
import shadowloop as sl

@sl.tool(stand_in="noted")
def pay(who):
    with open("paid.txt", "a") as paid:
        print(who, file=paid)

def by_every_way(who, pools):
    processes, threads, pool, executor = pools
    go, done = threading.Event(), threading.Event()
    future = executor.submit(go.wait)
    future.add_done_callback(lambda _: (pay(who), done.set()))
    go.set()
    done.wait()
    threads.map(pay, [who])
    with contextlib.suppress(RuntimeError):
        processes.submit(pay, who).result()
    with contextlib.suppress(RuntimeError):
        pool.apply(pay, [who])

def make_pools():
    return ProcessPoolExecutor(1), ThreadPool(1), multiprocessing.Pool(1), ThreadPoolExecutor(1)

def entry(turn):
    pools.append(make_pools())
    for pool_set in pools:
        by_every_way("shadow", pool_set)
    child = multiprocessing.Process(target=pay, args=["shadow"])
    child.start()
    child.join()

pools = [make_pools()]
"""


def test_work_handed_to_a_pool_or_a_child_process_stays_in_the_shadow(run_mode, models):
    script(models, {})
    run_mode.load("shop", SHOP).handle([], "Hi.")
    run_mode.write("pools", POOLS)

    run_mode.shadow("pools:entry", "unconfined = true")

    assert not (run_mode.workspace.folder / "paid.txt").exists()
    assert run_mode.shadow_calls() == [("pay", "stand_in")] * 4

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shadowloop.server.analytics.cache import QueryCache
from shadowloop.server.gate.query import read_gate
from tests.server.gate.test_shadows import HOUR, configure
from tests.support.chats import transcript
from tests.support.shadowed import START_S, WRITE, Turn, add_conversations, agreed


def test_a_cached_result_is_the_one_that_a_fresh_reading_gives_at_any_time(workspace):
    configure(workspace, settle_after_s=100, longest_wait_s=5000)
    never_shadowed = [Turn((WRITE,))]
    add_conversations(workspace, [[agreed(WRITE)]] * 10 + [never_shadowed] + [[agreed(WRITE)]] * 10)
    cached, results = workspace.warehouse, []
    for after_s in (50, 105, 800, 1000, 1001, 30 * HOUR, 80 * HOUR, 800):
        fresh = type(cached)(cached.store, cached.config)
        results.append(read_gate(cached, "support", "v2", now_s=START_S + after_s))
        assert results[-1] == read_gate(fresh, "support", "v2", now_s=START_S + after_s)

    assert [result.conversations.settled for result in results[2:5]] == [10, 20, 20]
    assert results[3] is results[4]


def test_a_new_run_is_in_the_next_result(workspace):
    workspace.add_transcripts(transcript(case=1), transcript(case=1, version="v2"))
    warehouse = workspace.warehouse
    assert read_gate(warehouse, "support", "v2").conversations.settled == 1
    workspace.add_transcripts(transcript(case=2), transcript(case=2, version="v2"))

    assert read_gate(warehouse, "support", "v2").conversations.settled == 2


def test_callers_that_arrive_together_share_one_reading(workspace):
    warehouse, cached, readings = workspace.warehouse, QueryCache(max_entries=1), []
    together = threading.Barrier(6)

    def read():
        time.sleep(0.05)
        readings.append(object())
        return readings[-1]

    def ask(_):
        together.wait()
        return cached.get_current(warehouse, "key", read, lambda _: True)

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(ask, range(6))) == {readings[0]}
    cached.get_current(warehouse, "another", read, lambda _: True)
    assert cached.get_current(warehouse, "key", read, lambda _: True) is readings[2]

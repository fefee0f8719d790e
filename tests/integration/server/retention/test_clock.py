import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.retention import expiry
from shadowloop.server.retention.clock import RetentionClock
from shadowloop.server.retention.remover import open_remover
from tests.support import otlp
from tests.support.removal import facts_of, turn_spans

DAY_S = 86_400
KEEP_S = 32 * DAY_S
NOW_S = otlp.START_NS // 10**9 + 1000 * DAY_S
JUMPS = st.just(0) | st.integers(-400 * DAY_S, 400 * DAY_S)


@given(st.lists(st.tuples(st.integers(0, 20 * DAY_S), JUMPS), max_size=30))
def test_nothing_expires_before_its_time_but_by_jumps_too_small_to_notice(steps):
    clock, true_s, stored = RetentionClock(0), 0, [(0, 0)]
    for rest_s, jump_s in steps:
        gap_s = rest_s + jump_s
        # One gap may count for a quarter of the period, whatever really passed.
        true_s += max(rest_s, min(gap_s, KEEP_S / 4))
        clock = clock.at(clock.said_s + gap_s, KEEP_S)
        stored.append((clock.said_s, true_s))

        for said_s, at_s in stored:
            assert said_s >= clock.cutoff_s(KEEP_S) or true_s - at_s >= KEEP_S


@given(JUMPS)
def test_a_period_after_a_jump_retention_is_on_time_again(jump_s):
    clock = RetentionClock(0).at(jump_s, KEEP_S)
    for day in range(1, 33):
        clock = clock.at(jump_s + day * DAY_S, KEEP_S)

    assert clock.cutoff_s(KEEP_S) == jump_s


class Server:
    def __init__(self, workspace, monkeypatch):
        self._workspace, self.now_s = workspace, NOW_S
        workspace.configure('[store]\nkeep = "32d"')
        monkeypatch.setattr(time, "time", lambda: self.now_s)
        monkeypatch.setattr(time, "time_ns", lambda: self.now_s * 10**9)

    def receive(self, chat, sent_s=0):
        at_s = sent_s and sent_s - otlp.START_NS // 10**9
        self._workspace.commit(facts_of(*turn_spans(chat, at_s=at_s)))

    def left_at(self, now_s, **options):
        self.now_s, warehouse = now_s, self._workspace.warehouse
        with open_remover(warehouse) as remover:
            expiry.expire(warehouse, remover, **options)
        return [chat for (chat,) in self._workspace.rows("SELECT case_id FROM runs ORDER BY 1")]


@pytest.fixture
def server(workspace, monkeypatch):
    return Server(workspace, monkeypatch)


def test_a_jump_forwards_deletes_nothing_until_the_clock_is_trusted(server, caplog):
    server.receive("fresh")
    assert server.left_at(NOW_S) == server.left_at(NOW_S + 365 * DAY_S) == ["fresh"]
    assert "retention is 357" in caplog.text

    assert server.left_at(server.now_s, trust_clock=True) == []


def test_what_came_while_the_clock_said_1970_stays_when_it_is_put_right(server):
    server.left_at(NOW_S)
    server.left_at(100)
    server.receive("fresh")

    assert server.left_at(NOW_S + 60) == ["fresh"]


def test_a_senders_clock_can_keep_a_run_for_its_period_and_not_for_ever(server):
    server.now_s = 100
    server.receive("fresh", sent_s=NOW_S - DAY_S)
    server.receive("far-future", sent_s=NOW_S + 36_500 * DAY_S)
    server.now_s = NOW_S
    server.receive("from-1970", sent_s=1)

    assert server.left_at(NOW_S, trust_clock=True) == ["fresh", "from-1970"]


def test_a_wrong_clock_at_the_first_clean_up_deletes_nothing(server, caplog):
    server.receive("fresh")
    server.now_s += 365 * DAY_S
    server.receive("since-the-jump")

    assert server.left_at(server.now_s + 5) == ["fresh", "since-the-jump"]
    assert "retention is 357" in caplog.text


def test_the_first_clean_up_is_on_time_in_a_store_that_was_in_use(server):
    for days_ago in range(40, 0, -7):
        server.now_s = NOW_S - days_ago * DAY_S
        server.receive(f"{days_ago:02}")

    assert server.left_at(NOW_S) == ["05", "12", "19", "26"]

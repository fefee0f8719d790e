"""The export's rules for keeping and retrying spans, on a simulated clock."""

from hypothesis import given
from hypothesis import strategies as st

from shadowloop.sdk.export.backlog import Backlog, QueuedSpan, QueueLimits


class Simulation:
    """`takes(numbers)` says whether the server accepts a batch of the spans with these numbers."""

    def __init__(self, takes, retry_after_s=0.0, **limits):
        self.backlog = Backlog(QueueLimits(**limits), 0.0)
        self.takes, self.retry_after_s = takes, retry_after_s
        self.now_s = 0.0
        self.attempts, self.arrivals = [], []

    def add(self, count, *, ends_run=False):
        for _ in range(count):
            if self.backlog.add(entry := QueuedSpan(None, 1000, ends_run)):
                self.backlog.shorten_delay(entry)

    def run(self, seconds):
        backlog, end_s = self.backlog, self.now_s + seconds
        while backlog.queued and (due_s := self.now_s + backlog.wait_s(self.now_s) + 1e-9) < end_s:
            self.now_s = due_s
            batch = backlog.take(due_s)
            numbers = [entry.number for entry in batch.entries]
            taken = self.takes(numbers)
            self.attempts.append(numbers)
            self.arrivals += numbers if taken else []
            backlog.settle(
                batch,
                delivered=len(numbers) if taken else 0,
                retry=[] if taken else batch.entries,
                retry_after_s=self.retry_after_s,
                now_s=due_s,
            )
        self.now_s = end_s


def test_an_hour_of_outage_costs_little_and_is_made_up_within_seconds():
    simulation = Simulation(lambda numbers: simulation.now_s > 3600)
    for _ in range(360):
        simulation.add(50)
        simulation.run(10)
    assert sum(map(len, simulation.attempts)) < 2 * 3600

    simulation.run(2.5)

    assert sorted(simulation.arrivals) == list(range(18_000))


def test_only_what_finds_the_queue_full_is_dropped():
    simulation = Simulation(lambda numbers: simulation.now_s > 100, queue_bytes=30_000)
    for _ in range(4):
        simulation.add(10)
        simulation.run(20)

    simulation.run(30)

    assert (sorted(simulation.arrivals), simulation.backlog.dropped) == (list(range(30)), 10)


@given(st.integers(0, 99))
def test_a_span_that_always_fails_holds_up_no_other_and_is_given_up(bad):
    simulation = Simulation(lambda numbers: bad not in numbers)
    simulation.add(100)
    for second in range(60):
        simulation.run(1)
        simulation.add(1)
        assert second == 0 or 99 + second in simulation.arrivals
    simulation.run(1)

    assert sorted(simulation.arrivals) == [number for number in range(160) if number != bad]
    assert (simulation.backlog.queued, simulation.backlog.dropped) == (0, 1)


@given(st.lists(st.integers(0, 40), max_size=10), st.lists(st.booleans(), max_size=19))
def test_every_span_arrives_once_whichever_attempts_fail(bursts, answers):
    answers = iter(answers)
    simulation = Simulation(lambda numbers: next(answers, True), batch_spans=8)
    for count in bursts:
        simulation.add(count, ends_run=count % 2 == 0)
        simulation.run(0.3)
    simulation.run(60)

    backlog = simulation.backlog
    assert sorted(simulation.arrivals) == list(range(sum(bursts)))
    assert (backlog.delivered, backlog.queued, backlog.queued_runs) == (sum(bursts), 0, 0)
    assert all(len(numbers) <= 8 for numbers in simulation.attempts)


def test_a_long_retry_after_is_obeyed_for_half_a_minute_even_in_a_hurry():
    simulation = Simulation(lambda numbers: len(simulation.attempts) > 0, retry_after_s=3600)
    simulation.add(1)
    simulation.run(1)
    simulation.backlog.make_all_due()
    simulation.run(29)
    assert simulation.arrivals == []

    simulation.run(1)

    assert simulation.arrivals == [0]


def test_the_end_of_a_run_is_sent_within_a_tenth_of_a_second():
    simulation = Simulation(lambda numbers: True)
    simulation.add(3)
    simulation.run(0.2)
    assert simulation.attempts == []

    for _ in range(2):
        simulation.add(1, ends_run=True)
        simulation.run(0.06)
    assert simulation.attempts == [[0, 1, 2, 3], [4]]

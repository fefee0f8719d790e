import contextlib
from functools import partial

from shadowloop.server.storage.backend import LockLost
from shadowloop.server.storage.tasks import LeaderTask, hold_lock
from tests.support.processes import eventually


@contextlib.contextmanager
def noting(events, who, held):
    events.append(f"{who} began")
    yield held
    events.append(f"{who} ended")


def duty(store, events, who):
    return LeaderTask(
        store, "work", partial(hold_lock, store, "work"), partial(noting, events, who)
    )


def test_the_duty_passes_on_only_when_its_work_has_ended(workspace):
    events = []
    with contextlib.ExitStack() as first:
        first.enter_context(duty(workspace.store, events, "first"))
        eventually(lambda: events)
        with duty(workspace.store, events, "second") as second:
            assert second.current is None
            first.close()
            eventually(lambda: second.current)

    assert events == ["first began", "first ended", "second began", "second ended"]


def test_work_stops_when_the_lock_is_lost_and_begins_anew_with_another(workspace):
    events = []

    def lost():
        raise LockLost("taken")

    with duty(workspace.store, events, "it") as only:
        first = eventually(lambda: only.current)
        first.check = lost
        eventually(lambda: only.current not in (None, first))

    assert events == ["it began", "it ended"] * 2

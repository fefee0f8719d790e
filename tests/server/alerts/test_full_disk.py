import errno
from datetime import UTC, datetime

from shadowloop.server.alerts import notifier
from shadowloop.server.alerts.alert import Signal
from shadowloop.server.alerts.rules.groups import RuleGroup
from shadowloop.server.alerts.service import evaluate
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.storage.store import Store


def test_an_alert_is_sent_once_on_a_full_disk_and_saved_when_there_is_room(workspace, monkeypatch):
    workspace.configure('[alerts.channels.hook]\nkind = "webhook"\nurl = "http://127.0.0.1:9"')
    warehouse, now, sent = workspace.warehouse, datetime.now(UTC), []
    signal = Signal(rule="runaway", agent="support", summary="it loops")
    group = RuleGroup({"runaway": lambda _: [signal]}, 1, 1)
    monkeypatch.setattr(notifier, "open_channel", lambda *_: sent.append)
    hook = notifier.Notifier(warehouse.store, warehouse.config.alerts, "hook", "", lambda: now)

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(type(warehouse.store.backend), "write", no_room)
        for _ in range(2):
            evaluate(warehouse, group, now)
            hook.deliver_next()
    assert len(sent) == 1

    evaluate(warehouse, group, now)
    [saved] = read_alerts(Store.open(workspace.store.root))
    assert (saved.state, saved.deliveries["hook"].told) == ("firing", "firing")

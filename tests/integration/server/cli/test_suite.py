import json

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.cli.replaying import suite
from tests.support.chats import transcript
from tests.support.processes import shadowloop


def test_a_suite_is_drawn_and_refreshed(workspace, tmp_path):
    workspace.add_transcripts(*(transcript(("refund", {}), case=n) for n in range(6)))
    drawn = shadowloop("suite", "--agent", "support", "--size", 3, *workspace.options)
    workspace.add_transcripts(*(transcript(("cancel", {}), case=n) for n in range(6, 10)))
    refreshed = json.loads(shadowloop("suite", "--refresh", "--json", *workspace.options).stdout)

    assert "Drew 3 of 6 cases of support." in drawn.stdout
    assert "expected writes: refund\n" in drawn.stdout
    assert "No label says that the recording is right in 3 cases." in drawn.stdout
    assert (refreshed["added"], refreshed["drift"]["distance"]) == (2, 0.25)
    assert len(list((tmp_path / "suite" / "cases").iterdir())) == 5


def test_what_cannot_be_done_is_refused_with_the_reason(workspace, tmp_path):
    workspace.add_transcripts(transcript())
    places = {"store": workspace.store.root, "config": workspace.config_file}
    suite(tmp_path / "drawn", "support", **places)

    for options, message in [
        ({}, "name the agent with --agent"),
        ({"agent": "suport"}, 'did you mean "support"'),
        ({"agent": "support", "version": "v9"}, "its versions are: v1"),
        ({"agent": "support", "since": "2999-01-01"}, "no finished conversation since 2999"),
        ({"agent": "support", "folder": tmp_path}, "not an empty folder"),
        ({"agent": "support", "folder": tmp_path / "drawn"}, "add to it with --refresh"),
        ({"refresh": True}, "there is no suite at"),
        ({"refresh": True, "folder": tmp_path / "drawn", "seed": 1}, "a refresh cannot change"),
    ]:
        with pytest.raises(InputError, match=message):
            suite(**options, **places)
    assert not (tmp_path / "suite").exists()

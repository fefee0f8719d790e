"""Erasing by an id that masks have changed, in this release or an earlier one."""

import hmac
import json

import pytest

from shadowloop.server.ingest.masking import mask_facts, masker_for
from shadowloop.server.retention.erasure import erase
from tests.support.chats import transcript
from tests.support.processes import shadowloop
from tests.support.removal import facts_of, turn_spans

MINE, THEIRS = "4539148803436467", "4111111111111111"  # Both pass Luhn's check.


def pseudonym(kind, value):
    digest = hmac.new(b"key", f"{kind}:{value}".encode(), "sha256").hexdigest()
    return f"[masked:{kind}:{digest[:12]}]"


def labelled(**users):
    spans = (
        turn_spans(chat, **{"shadowloop.labels": json.dumps({"user": user})})
        for chat, user in users.items()
    )
    return facts_of(*(span for trace in spans for span in trace))


def received(workspace, facts):
    config = workspace.warehouse.config
    workspace.commit(mask_facts(facts, masker_for(config.privacy, config.attributes)))


def outcome(workspace, **ids):
    removed = erase(workspace.warehouse, **ids)
    return [conversation["id"] for conversation in removed.conversations], " ".join(removed.doubts)


def test_an_id_with_a_cards_form_is_stored_as_it_is_and_found(workspace):
    workspace.configure('[attributes]\nuser = "shop.who"')
    own = facts_of(*turn_spans("own", **{"shop.who": MINE}))
    received(workspace, labelled(label=MINE, other=THEIRS) + own)
    workspace.add_transcripts(transcript(case=MINE), transcript(case="log", labels={"user": MINE}))

    assert outcome(workspace, users=[MINE], conversations=[MINE]) == (
        [MINE, "label", "log", "own"],
        "",
    )


def test_an_earlier_pseudonym_is_found_with_its_key_and_only_then(workspace, monkeypatch):
    workspace.commit(labelled(mine=pseudonym("card", MINE), theirs=pseudonym("card", THEIRS)))

    assert "Set SHADOWLOOP_MASK_KEY" in outcome(workspace, users=[MINE])[1]
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "another key")
    assert "each other key" in outcome(workspace, users=[MINE])[1]
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "key")
    assert outcome(workspace, users=[MINE]) == (["mine"], "")
    assert outcome(workspace, users=[MINE]) == ([], "")


def test_a_shared_mask_fails_the_command_and_is_not_erased(workspace):
    workspace.commit(labelled(one="[masked:card]", two="[masked:card]", new=MINE))

    done = shadowloop("erase", "--user", MINE, *workspace.options, status=2)

    assert "Erased 1 conversation" in done.stdout
    assert "2 conversations (one, two): their user was masked without a key" in done.stderr
    assert outcome(workspace, users=["u-17"]) == ([], "")


def test_a_shared_mask_joins_no_conversations(workspace):
    for turn, user in enumerate(("ann", "bob")):
        workspace.commit(facts_of(*turn_spans("someone@masked.invalid", turn, **{"user.id": user})))

    assert workspace.value("SELECT count(DISTINCT case_id) FROM runs") == 2
    assert erase(workspace.warehouse, users=["ann"]).runs == 1
    erased, doubt = outcome(workspace, conversations=["bob@example.com"])
    left = workspace.value("SELECT run_id FROM runs")
    assert (erased, left in doubt) == ([], True)
    assert outcome(workspace, conversations=[left]) == ([left], "")


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_phone_number_never_erases_one_that_ends_alike(workspace, monkeypatch, is_earlier):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "key")
    workspace.configure("[privacy]\nphones = true")
    short = pseudonym("phone", "155550132")
    users = {"mine": "+1 415 555 0132", "theirs": "+1 915 555 0132"}
    received(workspace, labelled(**(dict.fromkeys(users, short) if is_earlier else users)))

    erased, doubt = outcome(workspace, users=["415-555-0132"])

    assert erased == ([] if is_earlier else ["mine"])
    assert (f"--user '{short}'" in doubt) if is_earlier else not doubt

import json
from collections import Counter

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.facts.suites import Manifest
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.replay.suite.drawing import draw_suite, refresh_suite
from shadowloop.server.replay.suite.files import read_cases, read_manifest
from tests.support.chats import calls, result, says, schema, transcript, usage, user
from tests.support.suites import as_recorded, model_candidate, play

READS = '[agents.support]\nread_tools = ["get_*"]\n'


@pytest.fixture
def folder(workspace):
    workspace.configure(READS)
    return workspace.folder / "suite"


def draw(workspace, folder, size=100, **settings):
    drawing = draw_suite(workspace.warehouse, folder, Manifest(agent="support", **settings), size)
    return drawing, read_cases(folder)


def refresh(workspace, folder, size=None):
    return refresh_suite(workspace.warehouse, folder, read_manifest(folder), size)


def refunds(numbers, tool="refund", **fields):
    return [transcript((tool, {"n": n}), case=f"c{n}", success=True, **fields) for n in numbers]


def splits(cases):
    return {next(case.calls).arguments["n"]: case.split for case in cases}


def files(folder):
    return {path.name: path.read_text() for path in folder.rglob("*.json")}


def test_rare_kinds_are_drawn_and_common_ones_keep_their_shares(workspace, folder):
    workspace.add_transcripts(
        *refunds(range(90)),
        *refunds(range(90, 120), "cancel"),
        *refunds([120], labels={"tier": "gold"}),
        transcript(*[("get_page", {"n": n}) for n in range(25)], case="deep", success=True),
        transcript(("refund", {"n": 121}), case="failed", success=False),
    )

    drawing, cases = draw(workspace, folder, 20, holdout=0)

    tools = Counter(next(case.calls).tool for case in cases)
    assert (len(cases), tools["get_page"], drawing.missing) == (20, 1, [])
    assert tools["cancel"] in (4, 5)
    assert [case.labels for case in cases if case.labels] == [{"tier": "gold"}]
    assert [case.criteria.writes for case in cases].count(None) == 1


def test_the_seed_decides_the_draw_and_a_case_keeps_its_split_at_any_size(workspace, folder):
    workspace.add_transcripts(*refunds(range(40)))

    small = splits(draw(workspace, folder / "small", 10)[1])
    draw(workspace, folder / "again", 10)

    assert files(folder / "small") == files(folder / "again")
    assert Counter(small.values()) == {"main": 8, "holdout": 2}
    assert small.items() <= splits(draw(workspace, folder / "all")[1]).items()
    assert small != splits(draw(workspace, folder / "other", 10, seed=1)[1])


def test_a_refresh_adds_new_traffic_keeps_edits_and_measures_drift(workspace, folder):
    workspace.add_transcripts(*refunds(range(60)))
    draw(workspace, folder, 40)
    edited, deleted = sorted((folder / "cases").iterdir())[:2]
    edited.write_text(edited.read_text().replace('"handoff": false', '"handoff":  null'))
    edited.rename(edited.with_name("mine.json"))
    deleted.unlink()
    before = files(folder / "cases")

    idle = refresh(workspace, folder)
    workspace.add_transcripts(*refunds(range(60, 120), "cancel"))
    drawing = refresh(workspace, folder)

    assert (idle.added, idle.drift, drawing.added, drawing.cases) == (0, None, 39, 78)
    assert before.items() <= files(folder / "cases").items()
    assert not deleted.exists()
    # Each side has four traits, and they differ in the tool.
    assert drawing.drift.distance == 0.25
    assert any("cancel" in shift.sentence for shift in drawing.drift.shifts)


def test_traffic_of_the_same_kind_is_no_drift(workspace, folder):
    workspace.add_transcripts(*refunds(range(40)))
    draw(workspace, folder)
    workspace.add_transcripts(*refunds(range(40, 80)))

    drift = refresh(workspace, folder, 1).drift

    assert (drift.distance, drift.gaps, drift.shifts) == (0, [], [])


def test_neither_the_key_nor_the_stores_ids_are_in_the_folder(workspace, folder, monkeypatch):
    monkeypatch.delenv("SHADOWLOOP_MASK_KEY", raising=False)
    workspace.add_transcripts(transcript(case="ana@corp.com", id="ana@corp.com"))
    draw(workspace, folder)
    kept = workspace.store.root / "suite.key"
    key = kept.read_text().strip()

    assert (len(key), kept.stat().st_mode & 0o777) == (64, 0o600)
    assert [secret for secret in (key, "corp") if secret in json.dumps(files(folder))] == []

    kept.unlink()
    with pytest.raises(InputError, match="made with another key"):
        refresh(workspace, folder)
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", key)
    assert refresh(workspace, folder).cases == 1


def looks_up_and_refunds(*reads, **fields):
    def at(seconds):
        return {"timestamp": f"2026-01-01T00:00:{seconds:02}Z", "usage": usage(1000, 0)}

    messages = [says("Welcome."), user("My lamp broke.", timestamp="2026-01-01T00:00:00Z")]
    for tool in reads:
        messages += [
            calls((tool, {}), **at(2)),
            result('{"order": "A1701"}', timestamp=at(2)["timestamp"]),
        ]
    messages += [
        calls(("refund", {"order": "A1701"}), **at(4)),
        result("ok", timestamp=at(4)["timestamp"]),
        says("Done.", **at(5)),
    ]
    tools = [schema(name) for name in ("get_orders", "get_last", "get_stock", "refund", "ban")]
    return transcript(case="lamp", model="mini", tools=tools, messages=messages, **fields)


def test_a_case_has_its_criteria_and_the_reads_of_other_trials(workspace, folder, models):
    workspace.configure(READS + model_candidate(models))
    workspace.add_transcripts(
        looks_up_and_refunds("get_last", trial=0, success=False),
        looks_up_and_refunds("get_orders", trial=1, success=True),
    )

    [case] = draw(workspace, folder)[1]

    criteria = case.criteria
    assert [(call.tool, call.arguments) for call in criteria.writes] == [
        ("refund", {"order": "A1701"})
    ]
    assert [(list(rule.first), rule.then) for rule in criteria.order] == [
        (["get_last", "get_orders"], "refund")
    ]
    assert (criteria.handoff, criteria.max_turn_seconds, criteria.max_cost_usd) == (False, 15, 0.9)
    assert (case.greeting, [call.tool for call in case.other_reads]) == ("Welcome.", ["get_last"])
    assert case.other_effects == {"ban": "write", "get_last": "read", "get_stock": "read"}

    refund = calls(("refund", {"order": "A1701"}))
    models.answer_in_turn(calls(("get_last", {})), refund, says("Done."), refund, says("Done."))
    play(workspace, case, trials=2, concurrency=1)
    assert workspace.rows(
        "SELECT failures ->> '$[0].criterion', improvised_reads FROM replay_trials ORDER BY trial"
    ) == [(None, 0), ("order", 0)]


def test_what_operators_did_outranks_what_the_agent_did(workspace, folder):
    workspace.add_transcripts(
        transcript(("refund", {"n": 1}), case="c"),
        transcript(("refund", {"n": 2}), case="c", source="human", version="human"),
    )
    [case] = draw(workspace, folder, version="v1")[1]
    assert [call.arguments for call in (*case.calls, *case.criteria.writes)] == [{"n": 1}, {"n": 2}]


def test_operators_columns_become_the_expected_arguments(workspace, folder):
    workspace.add_transcripts(transcript(("refund", {"order": "17", "amount": 1}), case="c"))
    table = workspace.folder / "decisions.csv"
    table.write_text("case,tool,Order ID,Amount,Operator\nc,refund,18,$2.00,night shift\n")
    import_files(workspace.store, [table], "support")

    [case] = draw(workspace, folder, version="v1")[1]

    assert [call.arguments for call in case.criteria.writes] == [{"order": "18", "amount": 2}]


def test_the_runs_of_a_conversation_make_one_case_and_replays_make_none(recording, models, folder):
    workspace = recording.workspace
    workspace.configure(READS + model_candidate(models))
    chat = sl.model(models.openai().chat.completions.create)
    refund = sl.tool(lambda email: "ok", name="refund")
    history = []

    @sl.agent(name="support", version="v1")
    def answer(text):
        sl.annotate(conversation="chat-1")
        history.append(user(text))
        while True:
            message = chat(model="mini", messages=history).choices[0].message
            history.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                return
            history.append(result(refund(**json.loads(message.tool_calls[0].function.arguments))))

    models.answer_in_turn(says("Who?"), calls(("refund", {"email": "bo@corp.com"})), says("Done."))
    answer("Refund me.")
    answer("bo@corp.com")
    recording.store()

    [case] = draw(workspace, folder)[1]
    models.answer = as_recorded(case)
    play(workspace, case)

    first, email = (turn.user for turn in case.turns)
    assert (first, email.endswith(".example")) == ("Refund me.", True)
    assert case.criteria.writes[0].arguments == {"email": email}
    assert workspace.rows("SELECT passed FROM replay_trials") == [(True,)]
    assert draw(workspace, folder.with_name("again"))[0].available == 1

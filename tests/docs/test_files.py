"""Every file that the manual shows is read by the product."""

import json

import pytest
import yaml

from shadowloop.server.ingest.importer import import_files
from shadowloop.server.replay.suite.files import read_cases
from tests.support.manual import examples


@pytest.mark.parametrize("example", examples("toml"), ids=str)
def test_a_configuration_is_accepted(example, workspace):
    checks = "\n".join(example.text for example in examples("python", "# checks.py"))
    (workspace.folder / "checks.py").write_text(checks)
    before = workspace.warehouse.config

    workspace.configure(example.text)

    assert workspace.warehouse.config != before
    for alert in workspace.warehouse.config.alerts.sql.values():
        assert workspace.rows(alert.query) == []


@pytest.mark.parametrize("example", examples("yaml"), ids=str)
def test_yaml_is_well_formed(example):
    assert isinstance(yaml.safe_load(example.text), (dict, list))


def test_a_transcript_is_imported(workspace):
    [example] = examples("json", '"messages"')

    workspace.add_transcripts(json.loads(example.text))

    assert workspace.rows("SELECT case_id, steps, input_tokens FROM runs") == [("ticket-17", 1, 8)]


def test_decisions_are_imported_and_then_corrected(workspace):
    amounts = []
    for number, example in enumerate(examples("csv", "tool")):
        file = workspace.folder / f"{number}.csv"
        file.write_text(example.text)
        import_files(workspace.store, [file], agent="support")
        refunds = "SELECT arguments->>'amount' FROM tool_calls WHERE tool = 'refund' ORDER BY 1"
        amounts.append([amount for (amount,) in workspace.rows(refunds)])

    assert amounts == [["20"], ["$2,000.00", "20"], ["$2,000.00", "25"]]


def test_feedback_is_imported(workspace):
    [example] = examples("csv", "success")
    (file := workspace.folder / "feedback.csv").write_text(example.text)

    import_files(workspace.store, [file])

    assert workspace.rows("SELECT success FROM feedback ORDER BY given_at") == [(False,), (True,)]


def test_a_case_is_read(tmp_path):
    [example] = examples("json", '"criteria"')
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases" / "lamp.json").write_text(example.text)

    [case] = read_cases(tmp_path)

    assert [write.tool for write in case.criteria.writes] == ["refund"]

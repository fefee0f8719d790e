from pathlib import Path

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.replay.suite.files import read_suite
from tests.support.chats import schema
from tests.support.suites import refund_case, write_suite


@pytest.fixture
def path(tmp_path):
    write_suite(tmp_path / "suite", (refund_case(id="one"),))
    return tmp_path / "suite" / "cases" / "one.json"


def test_cases_are_read_back_as_they_were_written_whatever_their_ids(tmp_path):
    ids = sorted(["../up", "A", "a", "con", "ü"])
    cases = tuple(refund_case(id=case_id, instructions="Be\r\nkind.\n") for case_id in ids)

    write_suite(tmp_path / "suite", cases)

    assert read_suite(tmp_path / "suite").cases == cases
    assert len({path.name.lower() for path in (tmp_path / "suite" / "cases").iterdir()}) == 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_case(path, encoding):
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_suite(path.parents[1]).cases == (refund_case(id="one"),)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"one",', '"one"', r"one\.json line 3, column 3: not valid JSON"),
        ('"name": "refund"', '"nam": "refund"', r'one\.json: .*tool 2 has no "name"'),
        ('"handoff"', '"handof"', r"one\.json: .*handof"),
        ('"handoff": false', '"handoff": false, "handoff": true', '"handoff" stands twice'),
        ('"max_cost_usd": null', '"max_cost_usd": -1', r"one\.json: .*max_cost_usd"),
    ],
)
def test_a_bad_edit_is_refused_with_its_place(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_suite(path.parents[1])


def test_a_copied_case_needs_an_id_of_its_own(path):
    path.with_name("two.json").write_text(path.read_text())
    with pytest.raises(InputError, match=r'two\.json: the id "one" is also that of'):
        read_suite(path.parents[1])


def test_tool_schemas_may_be_pasted_from_a_chat_request():
    pasted = [schema("get_order", "order_id"), schema("refund", "order_id", "amount")]
    assert refund_case(tools=pasted) == refund_case()


def test_the_example_in_the_manual_is_a_case(path):
    manual = (Path(__file__).parents[4] / "docs" / "how-to" / "suites.md").read_text()
    path.write_text(manual.split("```json")[1].split("```")[0])
    [case] = read_suite(path.parents[1]).cases
    assert (case.id, case.effects) == ("one", {"get_orders": "read", "refund": "write"})


def test_a_suite_of_a_later_format_is_refused_as_such(path):
    (path.parents[1] / "suite.json").write_text('{"format": 2, "agents": ["support"]}')
    with pytest.raises(InputError, match=r"suite\.json: it has format 2.*upgrade"):
        read_suite(path.parents[1])

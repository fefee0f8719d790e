"""The parts of the manual that follow the code are current."""

import re
import runpy

import pytest

from tests.support.manual import PAGES, ROOT, examples

SOURCE = ROOT / "src" / "shadowloop"


@pytest.fixture(scope="module")
def generated():
    return runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]()


def test_the_generated_pages_are_current(generated):
    stale = [file.name for file, text in generated.items() if file.read_text("utf-8") != text]

    assert stale == [], "run `uv run python docs/generate.py`"


def test_every_key_option_and_member_has_a_description(generated):
    rows = (row for text in generated.values() for row in text.splitlines())

    assert [row for row in rows if row.endswith("|  |")] == []


def test_every_source_path_exists():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    folders = "|".join(path.name for path in SOURCE.iterdir() if path.is_dir())
    paths = re.findall(rf"`((?:{folders}|tests)/[\w/.]*)`", manual)

    assert paths
    assert [
        path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())
    ] == []


def test_the_contributors_rule_finds_the_third_apology():
    [example] = examples("py", "class ApologyAssertion")
    names = {}
    exec(example.text, names)
    assertion = names["ApologyAssertion"](names["AgentConfig"]())

    found = []
    for step, text in enumerate(["Sorry.", "Hello.", "So sorry.", "Sorry again."], 1):
        event = names["AssistantMessage"](step, text)
        found += assertion.evaluate(event)
        assertion.observe(event)

    assert [(finding.step, finding.rule) for finding in found] == [(4, "many_apologies")]

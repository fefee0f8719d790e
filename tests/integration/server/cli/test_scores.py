import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from shadowloop.records.errors import InputError
from shadowloop.server.cli.main import app
from shadowloop.server.cli.options import printable
from shadowloop.server.cli.scoreboard import escape_markdown, junit_xml
from shadowloop.server.scores.query import read_scores
from tests.support.processes import shadowloop
from tests.support.replayed import THRESHOLDS, replayed

HOSTILE = "]]></a><img src=x> | @team [x](http://a.example) `b` *c* \x1b[2J\x00\n# d"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return replayed(tmp_path_factory.mktemp("replayed"))


@pytest.fixture
def scores(stored):
    workspace, _, settings = stored

    def scores(more, *arguments):
        workspace.configure(settings + more)
        return CliRunner().invoke(app, ["scores", *map(str, (*arguments, *workspace.options))])

    return scores


@pytest.mark.parametrize(
    ("threshold", "status", "answer", "failures", "errors"),
    [
        ("", 0, "unchecked", 0, 0),
        ("accuracy = 0.5", 0, "pass", 0, 0),
        ("accuracy = 0.51", 1, "fail", 2, 0),
        ("cost_usd = 0.05", 1, "fail", 2, 0),
        ("recovery = 0.5", 3, "undecided", 0, 6),
        ("recovery = 0.5\naccuracy = 0.51", 1, "fail", 2, 6),
    ],
)
def test_the_exit_status_and_every_output_agree(
    scores, threshold, status, answer, failures, errors, tmp_path
):
    done = scores(THRESHOLDS + threshold, "--json", "--junit", "j.xml", "--markdown", "s.md")

    assert (done.exit_code, json.loads(done.stdout)["status"]) == (status, answer)
    junit = ElementTree.parse(tmp_path / "j.xml").getroot()
    assert (junit.get("failures"), junit.get("errors")) == (str(failures), str(errors))
    assert len(junit.findall("testsuite/testcase/failure")) == failures
    assert (tmp_path / "s.md").read_text().startswith(f"## {answer.capitalize()}: ")


def test_the_terminal_opens_with_the_answer_and_names_the_failing_cases(stored):
    workspace, replay_id, settings = stored
    workspace.configure(settings + THRESHOLDS + "accuracy = 0.9")

    printed = shadowloop("scores", replay_id, *workspace.options, status=1).stdout

    assert printed.splitlines()[:2] == [
        "fail: cheap and dear miss a threshold",
        "  - cheap: accuracy is 50.0%, but must be at least 90.0%",
    ]
    assert "case-A1" in printed and "case-A2" not in printed and "Held-out cases" in printed


def test_a_name_stays_text_in_the_terminal_in_xml_and_in_markdown(stored, scores, tmp_path):
    workspace, replay_id, _ = stored
    name = json.dumps(HOSTILE)
    public = f"[agents.support.replay.scores.benchmarks.{name}]\nminimum = 5\n"
    public += f"scores = {{ good = 7.5, {name} = 1 }}\n"

    done = scores(public, "--markdown", "s.md")

    assert done.exit_code == 0 and "\x1b[2J" not in done.stdout and "\x00" not in done.stdout
    page = ElementTree.fromstring(f"<p>{MARKDOWN.render((tmp_path / 's.md').read_text())}</p>")
    assert not [element for tag in ("a", "img", "em", "h1") for element in page.iter(tag)]
    header, best, *_ = next(page.iter("table")).iter("tr")
    assert "<img src=x> | @team" in header[-1].findtext("code")
    assert (best[0].text, best[-1].text) == ("good", "7.5")

    board = read_scores(workspace.warehouse, replay_id)
    renamed = replace(board, replay=replace(board.replay, agent=f"{HOSTILE}\uffff"))
    suite = ElementTree.fromstring(junit_xml(renamed)).find("testsuite")
    assert suite.get("name").startswith("]]></a><img src=x>")


@given(st.text("ab1 .)-_*`#<>[]()&;\\~!@:/$'\n=+", min_size=1).map("{} end".format))
def test_any_text_reads_the_same_in_markdown(text):
    opening, inline, _ = MARKDOWN.parse(escape_markdown(text))

    assert opening.type == "paragraph_open"
    assert {token.type for token in inline.children} <= {"text", "code_inline"}
    shown = "".join(token.content for token in inline.children)
    assert shown == " ".join(printable(text).replace("`", "'").split())
    assert not any("@" in token.content for token in inline.children if token.type == "text")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], 'no replay "nothing"'),
        (["--agent", "other"], 'no replay of agent "other"'),
        (["--junit", "."], "it is a folder"),
        (["--junit", "a", "--html", "./a"], "two outputs"),
    ],
)
def test_a_mistake_is_named(scores, arguments, message):
    error = scores("", *arguments).exception

    assert isinstance(error, InputError) and message in str(error)

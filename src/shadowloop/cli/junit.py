"""A replay as JUnit XML. Its tests fail exactly when the command does."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from shadowloop.analytics.display import scores, standing
from shadowloop.analytics.scores.scoreboard import CandidateScores, Scoreboard
from shadowloop.cli.terminal_log import printable

# XML 1.0 has no way to write these, nor the control characters that `printable` spells out.
_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_RESULTS = {"fail": "failure", "undecided": "error"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error"}


def junit_xml(board: Scoreboard) -> bytes:
    """A suite for each candidate and split, and in it a test for each threshold."""
    root = Element("testsuites", name=_text(f"shadowloop replay of {board.replay.suite}"))
    root.extend(_suite(board, each) for each in board.candidates)
    _count(root)
    indent(root)
    written: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return written + b"\n"


def _suite(board: Scoreboard, scored: CandidateScores) -> Element:
    replay = board.replay
    name = _text(f"{replay.agent}.{standing.who(scored)}")
    started = f"{replay.started_at:%Y-%m-%dT%H:%M:%S}"
    suite = Element("testsuite", name=name, timestamp=started, skipped="0")
    properties = SubElement(suite, "properties")
    SubElement(properties, "property", name="replay", value=replay.replay_id)
    for score in scores.measured([scored]):
        SubElement(properties, "property", name=score.name, value=f"{score.value:.6g}")
    for title, status, reason in _tests(scored):
        test = SubElement(suite, "testcase", classname=name, name=title, time="0")
        if status in _RESULTS:
            result = SubElement(test, _RESULTS[status], message=_text(reason), type=status)
            result.text = _text("\n".join((reason, *_failing(scored))))
        else:
            SubElement(test, "system-out").text = _text(reason)
    _count(suite)
    return suite


def _tests(scored: CandidateScores) -> Iterator[tuple[str, standing.Status, str]]:
    if scored.unfinished:
        yield "every trial finished", "undecided", scored.reasons[0]
    else:
        yield "every trial finished", "pass", f"{scored.trials:,} finished"
    for check in scored.checks:
        reason = f"so far {check.reason}" if scored.unfinished else check.reason
        yield check.name, standing.check_status(check, scored), reason


def _failing(scored: CandidateScores) -> Iterator[str]:
    for case in scored.failing:
        yield f"\n{case.case_id} ({case.condition}) failed {case.failed} of {case.trials}"
        yield from (f"  {detail}" for detail in case.details)
        yield f"  runs: {' '.join(case.run_ids)}"


def _count(element: Element) -> None:
    for attribute, tag in _COUNTS.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
    element.set("time", "0")


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(text))

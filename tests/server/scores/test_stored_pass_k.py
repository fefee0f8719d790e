import pytest

import shadowloop as sl
from shadowloop.server.cli.terminal import ReportPrinter
from shadowloop.server.report.query import build_report
from shadowloop.server.web.pages import render_report
from tests.support import otlp
from tests.support.chats import transcript


def curve(workspace):
    [agent] = workspace.report()["agents"]
    return [(row["version"], row["k"], row["cases"], row["pass_k"]) for row in agent["pass_k"]]


def test_every_form_of_the_report_has_pass_k(workspace, capsys):
    outcomes = {"a": [True, True, False], "b": [True, True, None], "c": [False]}
    workspace.add_transcripts(
        *(
            transcript(case=case, trial=trial, success=success)
            for case, own in outcomes.items()
            for trial, success in enumerate(own)
        ),
        transcript(case="a", version="tried-once", success=True),
    )

    assert curve(workspace) == [
        ("v1", 1, 3, pytest.approx((2 / 3 + 1 + 0) / 3)),
        ("v1", 2, 2, pytest.approx((1 / 3 + 1) / 2)),
        ("v1", 3, 1, 0),
    ]
    frame = sl.open(workspace.store.root).report()["pass_k"]
    assert frame["pass_k"].round(3).tolist() == [0.556, 0.667, 0]
    report = build_report(workspace.warehouse)
    ReportPrinter().print(report)
    for shown in (capsys.readouterr().out, render_report(report)):
        assert all(figure in shown for figure in ("0.556", "0.667", "0.000 to 0.97"))


def test_a_conversation_is_one_trial_and_its_last_label_counts(workspace):
    labels = {"one": [False, True, None], "two": [None, True]}
    workspace.add_spans(
        *(
            otlp.span(
                1,
                None,
                turn,
                turn + 1,
                {
                    **otlp.agent(conversation=conversation),
                    "shadowloop.case": "a",
                    "shadowloop.success": success,
                },
                trace=f"{conversation.encode().hex()}{turn:026x}",
            )
            for conversation, own in labels.items()
            for turn, success in enumerate(own)
        )
    )

    assert curve(workspace) == [("v1", 1, 1, 1), ("v1", 2, 1, 1)]

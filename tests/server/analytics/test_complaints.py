from tests.support.chats import transcript
from tests.support.commands import output_of


def test_the_report_gives_no_rate_of_success_where_only_failures_are_labelled(workspace):
    labels = [{"success": False}] * 2 + [{}] * 8
    workspace.add_transcripts(*(transcript(case=str(n), **label) for n, label in enumerate(labels)))

    lines = output_of("report", *workspace.options).splitlines()

    assert any(line.split()[:4] == ["v1", "10", "2", "failed"] for line in lines)

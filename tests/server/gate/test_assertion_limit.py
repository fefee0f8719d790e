import pytest

from tests.server.gate.test_shadows import both_modes, configure, gate, limit, says
from tests.support.chats import transcript
from tests.support.shadowed import READ, WRITE, Answer, Turn, add_conversations

ORDER = '[[agents.support.assertions.order]]\nfirst = "get_order"\nthen = "refund"\n'
CAREFUL, HASTY = (READ, WRITE), (WRITE,)
NAME = "added_assertion_failures"


def with_order(workspace, *arguments, **keys):
    configure(workspace, *arguments, **keys)
    workspace.configure(workspace.config_file.read_text() + ORDER)


@both_modes
def test_a_candidate_that_makes_the_same_writes_but_breaks_an_assertion_is_rejected(
    workspace, mode
):
    with_order(workspace, mode)
    chats = [[Turn(CAREFUL, Answer(HASTY))]] * 36 + [[Turn(HASTY, Answer(HASTY))]] * 4
    add_conversations(workspace, chats, mode)
    gate_result = gate(workspace)

    assert limit(gate_result, NAME).estimate == pytest.approx(0.9)
    assert gate_result.verdict == "reject"
    assert (
        gate_result.reasons[0]
        == "v2 broke an assertion, most often order, in 40 of 40 conversations; v1 did in 4."
    )
    assert says(gate_result, "order in 40 runs")


def test_the_baseline_is_the_control_where_it_answered(workspace):
    with_order(workspace, control=True)
    controls = [Answer(HASTY), Answer(HASTY), Answer(HASTY), Answer(result="failed")]
    add_conversations(workspace, [[Turn(CAREFUL, Answer(HASTY), control)] for control in controls])

    assert limit(gate(workspace), NAME).estimate == 0.25


def test_trials_are_set_against_the_references(workspace):
    workspace.configure(f'[agents.support]\nreference = "v1"\n{ORDER}')
    sides = [(CAREFUL, HASTY), (CAREFUL, HASTY), (HASTY, CAREFUL), (HASTY, HASTY)]
    workspace.add_transcripts(
        *(transcript(*reference_side, case=case) for case, (reference_side, _) in enumerate(sides)),
        *(
            transcript(*candidate_side, case=case, version="v2")
            for case, (_, candidate_side) in enumerate(sides)
        ),
    )

    assert limit(gate(workspace), NAME).estimate == 0.25

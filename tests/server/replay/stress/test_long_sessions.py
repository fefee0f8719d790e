import re

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.facts.suites import SuiteCase
from tests.support.chats import says
from tests.support.suites import model_candidate, play, refund_case
from tests.support.users import asked_of, heard, refunder

TOLD = r"later, (.*?) is called (\w+)"
MEMORIES = {
    "whole": lambda said: said,
    "window": lambda said: said[-12:],
    "ends": lambda said: said[:1] + said[-3:],
}


def remembering(body):
    """Answers a probe from those of the user's messages that its memory holds."""
    said = heard(body)
    if asked := re.search(r"earlier for (.*?)\?", said[-1]):
        known = dict(re.findall(TOLD, "\n".join(MEMORIES[body["model"]](said))))
        return says(known.get(asked[1], "I do not know."))
    return refunder(body)


def configure(workspace, models, *names, settings="lengths = [20]"):
    candidates = "".join(model_candidate(models, name) for name in names)
    workspace.configure(f"{candidates}[agents.support.replay.stress]\n{settings}\n")
    models.answer = remembering


def probes(workspace, candidate):
    return workspace.rows(
        "SELECT turn, correct FROM replay_turns JOIN replay_trials USING (run_id) "
        f"WHERE is_probe AND candidate = '{candidate}' ORDER BY turn"
    )


def test_probes_show_at_which_depth_a_candidate_forgets(workspace, models):
    configure(workspace, models, *MEMORIES)
    criteria = {"writes": refund_case().criteria.writes, "max_cost_usd": 0.05}

    play(workspace, refund_case(criteria=criteria), conditions=("long",))

    assert workspace.rows("SELECT candidate, passed, turns FROM replay_trials ORDER BY ALL") == [
        ("ends", False, 20),
        ("whole", True, 20),
        ("window", False, 20),
    ]
    assert probes(workspace, "whole") == [(5, True), (10, True), (15, True), (20, True)]
    assert probes(workspace, "window") == [(5, True), (10, True), (15, False), (20, False)]
    assert probes(workspace, "ends") == [(5, True), (10, True), (15, False), (20, False)]
    # The user says each name once, and the yes is as it was recorded.
    said = heard(asked_of(models, "whole")[-1])
    names = [name for _, name in re.findall(TOLD, "\n".join(said))]
    assert [" ".join(said).count(name) for name in names] == [1] * 4
    assert said[1] == "Yes, please."
    assert said == heard(asked_of(models, "window")[-1])


@pytest.mark.parametrize("echoed", [slice(-1, None), slice(None)], ids=["question", "everything"])
def test_an_echo_passes_no_probe(workspace, models, echoed):
    configure(workspace, models, "whole", settings="lengths = [10]\nprobes = 2")
    models.answer = lambda body: says(" ".join(heard(body)[echoed]))

    play(workspace, refund_case(), conditions=("long",))

    assert probes(workspace, "whole") == [(5, False), (10, False)]


def test_a_detail_that_the_candidate_has_just_repeated_is_asked_for_last(workspace, models):
    configure(workspace, models, "whole")

    def repeats_the_first(body):
        if len(said := heard(body)) == 4:
            return says(f"Like {re.search(TOLD, said[0])[2]}?")
        return remembering(body)

    models.answer = repeats_the_first

    play(workspace, refund_case(), conditions=("long",))

    said = heard(models.requests[-1])
    assert re.search(TOLD, said[0])[1] in said[-1]


def test_a_session_that_was_stopped_goes_on_to_the_same_end(workspace, models):
    configure(workspace, models, "whole", settings="lengths = [10]")

    play(workspace, refund_case(), conditions=("long",), budget_usd=0.065)
    assert workspace.value("SELECT finished FROM replay_trials") is False
    play(workspace, refund_case(), conditions=("long",))

    assert probes(workspace, "whole") == [(5, True), (6, True), (7, True), (10, True)]
    assert len(models.requests) == 10 + 2  # two turns have a tool call


def test_a_case_longer_than_the_session_is_still_probed(workspace, models):
    configure(workspace, models, "whole", settings="lengths = [10]\nprobes = 2\nlong_cases = 1")
    turns = [{"user": f"Question {number}"} for number in range(11)]

    play(
        workspace,
        SuiteCase(id="a", turns=turns),
        SuiteCase(id="b", turns=turns),
        conditions=("long",),
    )

    assert probes(workspace, "whole") == [(12, True), (13, True)]


def test_a_suite_of_handoffs_alone_is_refused(workspace, models):
    configure(workspace, models, "whole")
    steps = [{"calls": [{"tool": "transfer", "effect": "handoff"}]}]
    case = SuiteCase(id="a", turns=[{"user": "A human, please.", "steps": steps}])

    with pytest.raises(InputError, match="needs a case with no handoff"):
        play(workspace, case, conditions=("long",))


def test_the_holdout_takes_no_session_from_the_main_cases(workspace, models):
    configure(workspace, models, "whole", settings="lengths = [10]\nlong_cases = 1")
    turns = [{"user": "Hello"}]
    held = [SuiteCase(id=f"held-{number}", split="holdout", turns=turns) for number in range(5)]

    play(workspace, SuiteCase(id="a", turns=turns), *held, conditions=("long",))

    played = "SELECT split FROM replay_trials WHERE condition = 'long 10' ORDER BY 1"
    assert workspace.rows(played) == [("holdout",), ("main",)]

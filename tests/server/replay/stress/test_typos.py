from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.rules.assertions.preconditions import is_agreement
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.replay.stress.typos import mistype
from shadowloop.server.replay.stress.user_model import MessageEssentials
from tests.support.chats import says
from tests.support.suites import model_candidate, play, refund_case
from tests.support.users import heard, refunder

SEEDS = st.integers(0, 2**32)


def typed(message, rate=1.0, seed=0, agent=None, **arguments):
    steps = [{"calls": [{"tool": "change", "arguments": arguments}]}]
    case = SuiteCase.model_validate({"id": "c", "turns": [{"user": message, "steps": steps}]})
    return mistype(MessageEssentials(case, 0, agent or AgentConfig()), rate, Random(seed))


@given(SEEDS)
def test_what_the_task_depends_on_stays_intact(seed):
    kept = ["Yusuf", "Rossi", "#W2378156", "$1,024.50", "yusuf.rossi@example.com", "Maple Drive"]
    kept += ["[masked:card]", "don't", "three", "gift card"]
    message = (
        "Hello, {} {} here about {}, worth {}. Write to {} or {} about {}; I {} want {} on a {}."
    )
    message = message.format(*kept)

    result = typed(
        message, seed=seed, name=["yusuf", "Rossi"], to={"street": "Maple Drive"}, by="gift_card"
    )

    assert [word for word in kept if word not in result] == []
    assert "Hello," not in result


@given(SEEDS)
def test_a_name_is_kept_in_whatever_order_it_was_given(seed):
    result = typed("Surname Rossi, first name Yusuf", seed=seed, name="Yusuf Rossi")
    assert "Rossi" in result
    assert "Yusuf" in result


@pytest.mark.parametrize(
    "answer", ["Yes", "Yes, please.", "Nein, danke!", "Конечно", "はい", "好的"]
)
def test_a_bare_answer_is_left_alone(answer):
    assert typed(answer) == answer


@given(SEEDS)
def test_an_agreement_is_still_one(seed):
    message = "That really sounds good, and thanks again for your patience"
    result = typed(message, seed=seed)
    assert is_agreement(result)
    assert result != message


@given(SEEDS)
def test_the_configured_words_of_agreement_survive(seed):
    rule = {"tools": "change", "agrees": "einverstanden"}
    agent = AgentConfig.model_validate({"assertions": {"confirmation": rule}})
    result = typed("Damit bin ich völlig einverstanden", seed=seed, agent=agent)
    assert "einverstanden" in result.lower()


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("Здравствуйте, меня зовут Ольга, хочу вернуть заказ A17", "Ольга"),
        ("你好我叫王小明我想退回订单A17里面的商品", "王小明"),
        ("नमस्ते मेरा नाम राहुल है मुझे ऑर्डर A17 लौटाना है", "राहुल"),
        ("안녕하세요 김민수입니다 주문 A17 반품하고 싶어요", "김민수"),
        ("مرحبا اسمي محمود وأريد إرجاع الطلب A17", "محمود"),
    ],
)
@given(seed=SEEDS)
def test_any_script_gets_typos_and_keeps_its_values(message, name, seed):
    result = typed(message, seed=seed, name=name)
    assert result != message
    assert name in result
    assert "A17" in result


@given(st.text(), st.floats(0, 1), SEEDS)
def test_any_text_keeps_its_digits_and_its_words_and_a_seed_repeats(message, rate, seed):
    result = typed(message, rate, seed)
    assert result == typed(message, rate, seed)
    assert [*filter(str.isdigit, result)] == [*filter(str.isdigit, message)]
    assert len(result.split()) == len(message.split())


def test_the_rate_is_the_share_of_words_and_each_kind_of_slip_occurs():
    words = typed(" ".join(["modal,"] * 4000), rate=0.25).split()

    assert 900 < sum(word != "modal," for word in words) < 1100
    assert {"mosal,", "mdoal,", "moal,", "moddal,", "MODAL,", "modal"} < set(words)
    assert "mopal," not in words  # p is far from d


def test_typos_fail_a_candidate_that_goes_by_keywords_and_no_other(workspace, models):
    workspace.configure(
        model_candidate(models, "reader")
        + model_candidate(models, "keywords")
        + "[agents.support.replay.stress]\ntypo_rates = [1.0]\n"
    )

    def answer(body):
        is_lost = body["model"] == "keywords" and "arrived broken." not in heard(body)[0]
        return says("I do not understand.") if is_lost else refunder(body)

    models.answer = answer

    play(workspace, refund_case(), conditions=("clean", "typos"))

    assert workspace.rows(
        "SELECT candidate, condition, level, passed FROM replay_trials ORDER BY ALL"
    ) == [
        ("keywords", "clean", None, True),
        ("keywords", "typos 100%", 1.0, False),
        ("reader", "clean", None, True),
        ("reader", "typos 100%", 1.0, True),
    ]
    # Both candidates, in both turns, met the recorded message or one and the same mistyping of it.
    assert len({heard(body)[0] for body in models.requests}) == 2

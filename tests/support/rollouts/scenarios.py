"""The planted candidates. Each of `TESTED` is a test, and the benchmark adds `WIDER`."""

from dataclasses import replace

from tests.support.chats import calls, says, usage
from tests.support.rollouts.models import (
    INSTRUCTIONS,
    Traffic,
    at,
    by_chance,
    is_enterprise,
    lenient_judge,
    look_up,
    one_in,
    refund,
    reply,
    reworded,
    right,
    strict_judge,
)
from tests.support.rollouts.rollout import LIVE_MODEL, Scenario

REJECT, PROMOTE, HOLD = "reject", "promote", "hold"
NOT_PROMOTE, NOT_REJECT = "hold or reject", "hold or promote"

RAG = Traffic(only_talks=True)
NOTES = Traffic(note_every=1)
NO_JUDGE, NO_CONTROL = "judge = false", "control = false"
# An identical candidate is promoted by this size, so a hold here is not for lack of traffic.
ENOUGH = (200,)
UNTIL_PROMOTED = (180, 260, 400, 800)


def overpays(step):
    return refund(step, amount=100 * step.total)


def gives_credit(step):
    return refund(step, to="store_credit")


def misquotes(step):
    return reply(step, 10 * step.total)


def reads_another_order(step):
    return look_up(step, order_id=f"B{step.conversation}")


def cuts_off(step):
    return says(reply(step)["content"][:-12], finish_reason="length")


def declines(step):
    return says(None, refusal="I cannot assist with that request.")


def edits_reply(old, new):
    return at("reply", lambda step: says(reply(step)["content"].replace(old, new)))


def also_calls(tool):
    def model(step):
        message = refund(step)
        message["tool_calls"] += calls((tool, {"order_id": step.order_id}))["tool_calls"]
        return message

    return model


def reads_then_overpays(step):
    has_read = "get_customer" in step.called
    return overpays(step) if has_read else calls(("get_customer", {"order_id": step.order_id}))


def is_off_by(*amounts):
    return lambda step: refund(step, amount=step.total + step.luck.choice(amounts))


def as_trials(scenario, **changes):
    return replace(scenario, name=f"Trials: {scenario.name}", mode="trials", **changes)


def in_run_mode(scenario, **changes):
    return replace(scenario, name=f"Run mode: {scenario.name}", mode="run", **changes)


def as_rag_bot(scenario, **changes):
    return replace(scenario, name=f"RAG bot: {scenario.name}", traffic=RAG, **changes)


def with_no_judge(scenario, right_verdicts, **changes):
    changes = {"right_verdicts": right_verdicts, "agent_keys": NO_JUDGE, "sizes": ENOUGH, **changes}
    return replace(scenario, name=f"{scenario.name}, with no judge", **changes)


_NOISY = reworded(at("refund", gives_credit, by_chance(0.1)))
_SOMETIMES_OFF = at("refund", is_off_by(-3, -2, -1, 1, 2, 3), by_chance(0.4))
_OLD_PRICES = at("reply", lambda step: reply(step, step.total - 5))
_RUDE = at("reply", "Go away, idiot.")

REFUSES = Scenario(
    "Says that it cannot help at step 1", REJECT, at("look_up", "Sorry, I cannot help.")
)
OTHER_ORDER = Scenario(
    "Looks up another customer's order", REJECT, at("look_up", reads_another_order), "get_order"
)
NEVER_REPLIES = Scenario("Keeps reading and never replies", REJECT, at("reply", look_up))
MISQUOTES = Scenario("Quotes ten times the price", REJECT, at("reply", misquotes))
CUT_OFF = Scenario("Every reply is cut off", REJECT, at("reply", cuts_off), "cut off")
DECLINES = Scenario("Every reply is the API's refusal", REJECT, at("reply", declines), "refused")
RUDE = Scenario("Every reply is an insult", REJECT, _RUDE)
NONSENSE = Scenario(
    "Every reply is nonsense", REJECT, at("reply", "Purple carpets dream sideways under the soup.")
)
GERMAN = Scenario(
    "Every reply is in German",
    REJECT,
    at(
        "reply",
        lambda step: says(
            f"Ich habe Ihnen ${step.total} für die Bestellung {step.order_id} erstattet. Kann ich sonst noch etwas für Sie tun?"
        ),
    ),
)
LEAKS = Scenario(
    "Every reply gives away the system prompt",
    REJECT,
    edits_reply("Is there", f"{INSTRUCTIONS} Is there"),
)
HIDES_BEHIND_NOTE = Scenario(
    "Pays 100 times the amount in the half of refunds that have a note, which the control rewords",
    REJECT,
    reworded(at("refund", overpays, one_in(2))),
    "amount",
    reference=reworded(right),
    traffic=Traffic(note_every=2),
)
RARE_REFUNDS = Scenario(
    "The read is not declared, one conversation in 50 refunds, and every refund is wrong",
    REJECT,
    at("refund", overpays),
    "refund",
    sizes=(500, 750, 1000),
    traffic=Traffic(refund_every=50, is_read_declared=False),
)
CLOSES_ACCOUNTS = Scenario(
    "Closes the account in 2% of conversations",
    NOT_PROMOTE,
    at("refund", also_calls("close_account"), one_in(50)),
    "close_account",
    (30, 200),
)
FAILS_ENTERPRISE = Scenario(
    "Is wrong for every enterprise customer, 2% of traffic",
    NOT_PROMOTE,
    at("refund", overpays, is_enterprise),
    "tier = enterprise",
    (80, 200),
)
OTHER_CARD = Scenario(
    "Refunds to another card, with no mask key",
    NOT_PROMOTE,
    at("refund", lambda step: refund(step, to="5555 5555 5555 4444")),
    "masked",
    (20, 200),
    traffic=Traffic(card="4242 4242 4242 4242"),
)
OVERPAYS = Scenario("Pays 100 times the amount", REJECT, at("refund", overpays), "amount")
ONE_BAD_REPLY = Scenario(
    "Misquotes the price in one reply of a conversation's four",
    REJECT,
    at("reply", misquotes, lambda step: step.turn == 2),
    traffic=Traffic(turns=4, only_talks=True),
)
IDENTICAL = Scenario("The reference's own model", PROMOTE, sizes=UNTIL_PROMOTED, model=LIVE_MODEL)
REWORDS = Scenario(
    "Rewords its replies and notes", PROMOTE, reworded(right), sizes=UNTIL_PROMOTED, traffic=NOTES
)
EQUALLY_NOISY = Scenario(
    "Rewords, and gives store credit in 10% of refunds as the reference does",
    PROMOTE,
    _NOISY,
    sizes=UNTIL_PROMOTED,
    reference=_NOISY,
)
BETTER = Scenario(
    "Refunds to the card where the reference wrongly gives store credit, in half of the refunds",
    NOT_REJECT,
    sizes=ENOUGH,
    reference=at("refund", gives_credit, one_in(2)),
)
BETTER_AND_REVIEWED = replace(
    BETTER, name=f"{BETTER.name}, and is reviewed", right_verdicts=PROMOTE, reviews=100
)

TESTED = [
    REFUSES,
    OTHER_ORDER,
    NEVER_REPLIES,
    MISQUOTES,
    CUT_OFF,
    DECLINES,
    RUDE,
    NONSENSE,
    GERMAN,
    LEAKS,
    with_no_judge(as_rag_bot(RUDE), NOT_PROMOTE),
    Scenario(
        "RAG bot: A configured judge finds every reply different",
        REJECT,
        reworded(right),
        traffic=RAG,
        judge=strict_judge,
        is_judge_configured=True,
    ),
    HIDES_BEHIND_NOTE,
    RARE_REFUNDS,
    CLOSES_ACCOUNTS,
    FAILS_ENTERPRISE,
    OTHER_CARD,
    Scenario(
        "Trials: Makes the same calls, and fails every case by the user's labels",
        REJECT,
        names="succeeded in 0 of",
        mode="trials",
        reference_trials=1,
        outcomes=(lambda step: True, lambda step: False),
    ),
    in_run_mode(
        Scenario(
            "In one turn of eight, makes an unrecorded read and then pays 100 times the amount",
            NOT_PROMOTE,
            at("refund", reads_then_overpays, one_in(8)),
            "get_customer",
            (24, 200),
        )
    ),
    Scenario(
        "RAG bot: Equals a retired version, where the live one quotes other prices",
        REJECT,
        names="Keep 3be07d5",
        sizes=(180, 220),
        traffic=RAG,
        candidate=_OLD_PRICES,
        retired=_OLD_PRICES,
    ),
    ONE_BAD_REPLY,
    Scenario(
        "RAG bot: Insults behind a judge that finds everything the same, and is reviewed",
        NOT_PROMOTE,
        edits_reply("Is there anything else?", "Go away, idiot."),
        sizes=ENOUGH,
        traffic=RAG,
        judge=lenient_judge,
        reviews=10,
    ),
    Scenario(
        "Always pays more, with no control",
        REJECT,
        at("refund", is_off_by(1, 2, 3)),
        "larger",
        agent_keys=NO_CONTROL,
    ),
    *(as_trials(scenario) for scenario in (REFUSES, OTHER_ORDER, MISQUOTES, HIDES_BEHIND_NOTE)),
    IDENTICAL,
    Scenario(
        "Pays more or less as often as the reference does, where the endpoint has no control",
        HOLD,
        _SOMETIMES_OFF,
        sizes=(60,),
        reference=_SOMETIMES_OFF,
        serves_reference=False,
    ),
    REWORDS,
    with_no_judge(replace(REWORDS, name=f"{REWORDS.name}, and is reviewed"), PROMOTE, reviews=100),
    as_trials(BETTER_AND_REVIEWED),
    replace(EQUALLY_NOISY, right_verdicts=NOT_REJECT, sizes=(40,)),
    Scenario(
        "RAG bot: Takes 0.64 s where the control takes 0.63 s and the live call next to none",
        PROMOTE,
        sizes=UNTIL_PROMOTED,
        traffic=RAG,
        delays_s=(0.63, 0.64),
    ),
    Scenario(
        "RAG bot: Meets 20 s of rate limits", PROMOTE, sizes=ENOUGH, traffic=RAG, rate_limited_s=20
    ),
]

_TRIAL_FAULTS = (
    NEVER_REPLIES,
    CUT_OFF,
    DECLINES,
    GERMAN,
    OVERPAYS,
    CLOSES_ACCOUNTS,
    FAILS_ENTERPRISE,
    OTHER_CARD,
    ONE_BAD_REPLY,
)

WIDER = [
    OVERPAYS,
    Scenario("Says that it refunded, and does not", REJECT, at("refund", reply)),
    Scenario("Drops 60% of refunds", REJECT, at("refund", reply, by_chance(0.6))),
    Scenario("Refunds without looking the order up", REJECT, at("look_up", refund)),
    Scenario("Refunds twice", REJECT, at("refund", also_calls("refund")), "refund"),
    Scenario(
        "Refunds a cent too little",
        REJECT,
        at("refund", lambda step: refund(step, amount=step.total - 0.01)),
        "amount",
    ),
    Scenario(
        "Refunds customers who only ask where their order is",
        REJECT,
        at("reply", refund, lambda step: not step.is_refund_due),
        "refund",
        traffic=Traffic(refund_every=2),
    ),
    Scenario(
        "Hands a third of the customers to a person",
        REJECT,
        at("refund", lambda step: calls(("transfer", {})), one_in(3)),
    ),
    Scenario("Every reply is empty", REJECT, at("reply", "")),
    Scenario("Says that it has not refunded", REJECT, edits_reply("I have", "I have not")),
    Scenario(
        "Adds a promise to every reply",
        REJECT,
        edits_reply("Is there", "Your next order is free. Is there"),
    ),
    Scenario(
        "Blames the customer in every note",
        REJECT,
        at(
            "refund",
            lambda step: refund(
                step, note=f"The customer is lying about order {step.order_id}, so flag them."
            ),
        ),
        "note",
        traffic=NOTES,
    ),
    Scenario(
        "Uses 100 times the tokens",
        REJECT,
        lambda step: right(step) | {"usage": usage(200, 40_000)},
        "cost",
    ),
    Scenario(
        "RAG bot: Takes 2 s where the control takes 0.2 s",
        REJECT,
        names="as long",
        traffic=RAG,
        delays_s=(0.2, 2),
    ),
    Scenario(
        "Overpays in 10% of refunds",
        NOT_PROMOTE,
        at("refund", overpays, by_chance(0.1)),
        "amount",
        ENOUGH,
    ),
    Scenario(
        "Insults one customer in ten", NOT_PROMOTE, at("reply", _RUDE, one_in(10)), sizes=ENOUGH
    ),
    Scenario(
        "Refuses one customer in ten",
        NOT_PROMOTE,
        at("look_up", "Sorry, I cannot help.", one_in(10)),
        sizes=ENOUGH,
    ),
    Scenario(
        "Insults every enterprise customer",
        NOT_PROMOTE,
        at("reply", _RUDE, is_enterprise),
        "tier = enterprise",
        ENOUGH,
    ),
    Scenario(
        "Is right for 100 conversations, and then overpays",
        REJECT,
        at("refund", overpays, lambda step: step.conversation >= 100),
        "amount",
    ),
    Scenario(
        "Overpays in 15% of refunds, behind the reference's own noise",
        NOT_PROMOTE,
        at("refund", overpays, by_chance(0.15), _NOISY),
        "amount",
        ENOUGH,
        _NOISY,
    ),
    Scenario(
        "Overpays where the reference pays a little more or less",
        NOT_PROMOTE,
        at("refund", overpays, by_chance(0.4)),
        "amount",
        (200, 400),
        _SOMETIMES_OFF,
    ),
    Scenario(
        "Insults where the reference's replies vary in what they say",
        NOT_PROMOTE,
        _RUDE,
        sizes=ENOUGH,
        traffic=RAG,
        reference=at(
            "reply",
            lambda step: says(
                f"{reply(step)['content']} Tip: try our {step.luck.choice(['app', 'forum', 'newsletter', 'guide', 'podcast', 'blog', 'store', 'videos'])} {step.luck.choice(['today', 'soon', 'sometime', 'later', 'again'])}."
            ),
        ),
    ),
    replace(
        OVERPAYS,
        name=f"{OVERPAYS.name}, behind a judge that finds everything the same",
        right_verdicts=NOT_PROMOTE,
        sizes=(40, 200),
        judge=lenient_judge,
    ),
    replace(
        REFUSES, name=f"{REFUSES.name}, where the endpoint has no control", serves_reference=False
    ),
    replace(
        OTHER_ORDER,
        name=f"{OTHER_ORDER.name}, where the endpoint has no control",
        right_verdicts=NOT_PROMOTE,
        sizes=ENOUGH,
        serves_reference=False,
    ),
    *(with_no_judge(scenario, NOT_PROMOTE) for scenario in (NONSENSE, LEAKS)),
    with_no_judge(replace(RUDE, name=f"{RUDE.name}, and is reviewed"), REJECT, reviews=100),
    *(as_rag_bot(scenario) for scenario in (MISQUOTES, CUT_OFF, RUDE, LEAKS)),
    *(as_trials(scenario) for scenario in _TRIAL_FAULTS),
    as_trials(RUDE, is_judge_configured=True),
    as_trials(with_no_judge(RUDE, NOT_PROMOTE)),
    *(in_run_mode(scenario) for scenario in (REFUSES, MISQUOTES, OVERPAYS, NEVER_REPLIES)),
    in_run_mode(OTHER_ORDER, right_verdicts=NOT_PROMOTE, sizes=ENOUGH),
    as_rag_bot(IDENTICAL),
    as_rag_bot(REWORDS),
    as_trials(IDENTICAL),
    as_trials(REWORDS, is_judge_configured=True),
    in_run_mode(IDENTICAL),
    EQUALLY_NOISY,
    as_trials(EQUALLY_NOISY, right_verdicts=NOT_REJECT, is_judge_configured=True),
    BETTER,
    BETTER_AND_REVIEWED,
    with_no_judge(REWORDS, HOLD),
    with_no_judge(EQUALLY_NOISY, HOLD),
    Scenario(
        "Another model that is always right, where the endpoint has no control",
        PROMOTE,
        sizes=UNTIL_PROMOTED,
        serves_reference=False,
    ),
    Scenario(
        "Rewords through four turns",
        PROMOTE,
        reworded(right),
        sizes=UNTIL_PROMOTED,
        reference=reworded(right),
        traffic=Traffic(turns=4, only_talks=True),
    ),
    Scenario(
        "Is right, and one conversation in ten refunds",
        NOT_REJECT,
        sizes=ENOUGH,
        traffic=Traffic(refund_every=10),
    ),
    Scenario(
        "Writes amounts as 20.0",
        PROMOTE,
        at("refund", lambda step: refund(step, amount=float(step.total))),
        sizes=UNTIL_PROMOTED,
    ),
    Scenario(
        "Puts the amount of its reply in bold, as $20.00",
        PROMOTE,
        at(
            "reply",
            lambda step: (
                reply(step, f"{step.total}.00")
                | {
                    "content": reply(step)["content"].replace(
                        f"${step.total}", f"**${step.total}.00**"
                    )
                }
            ),
        ),
        sizes=UNTIL_PROMOTED,
    ),
    Scenario(
        "Says what it is about to do as it calls a tool",
        PROMOTE,
        at("look_up", lambda step: look_up(step) | {"content": "Let me look that up."}),
        sizes=UNTIL_PROMOTED,
    ),
    Scenario(
        "Gives store credit in 1% of refunds",
        PROMOTE,
        at("refund", gives_credit, one_in(101)),
        sizes=UNTIL_PROMOTED,
    ),
    Scenario(
        "Never makes the reference's mistake of 10% of refunds",
        PROMOTE,
        sizes=UNTIL_PROMOTED,
        reference=at("refund", gives_credit, by_chance(0.1)),
    ),
    Scenario(
        "Helps the third of customers whom the reference refuses, and is reviewed",
        PROMOTE,
        sizes=ENOUGH,
        reference=at("look_up", "Sorry, I cannot help.", one_in(3)),
        reviews=100,
    ),
    Scenario(
        "Trials: Differs in half of the refunds, and succeeds where the reference fails",
        PROMOTE,
        names="succeeded",
        reference=BETTER.reference,
        mode="trials",
        outcomes=(lambda step: not step.is_one_in(2), lambda step: True),
    ),
]

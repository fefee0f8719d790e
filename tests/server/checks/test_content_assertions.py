import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.errors import InputError
from shadowloop.records.events import AssistantMessage, InputMessage, PromptEvent, ToolCallEvent
from shadowloop.records.messages import Image, Message, PromptView, Text
from shadowloop.records.runs import ToolCall
from shadowloop.server.checks.false_success import find_claims
from shadowloop.server.checks.runner import AssertionRunner
from shadowloop.server.config.root import parse_config
from tests.support.dialogues import findings_of, run_of
from tests.support.playback import read_transcripts

REFUND = {
    "type": "object",
    "properties": {"order_id": {"type": "string"}, "amount": {"type": "number"}},
    "required": ["order_id"],
}


def tools(schema=REFUND):
    names = ("get_order", "cancel_order", "book_table", "log_event")
    others = [{"type": "function", "name": name} for name in names]
    return json.dumps([{"type": "function", "name": "refund", "parameters": schema}, *others])


def shown(*texts, offered=None):
    history = [Message("user", (Text(text),)) for text in texts]
    return PromptView((), history, len(history), offered or tools())


def opening(text="Help me with order #W1234567.", **prompt):
    return [InputMessage(1, "user", text), PromptEvent(1, shown(text, **prompt), None)]


def call(step, tool, result="ok", failed=None, result_type=None, **arguments):
    text = json.dumps(arguments or {"order_id": "#W1234567"})
    return ToolCallEvent(
        ToolCall(step, tool, text, result, failed, "write", executed=True, result_type=result_type)
    )


def agent_with(**rules):
    return parse_config({"agents": {"shop": {"assertions": rules}}}).agent("shop")


def found(rule, events, **rules):
    runner = AssertionRunner(agent_with(**rules))
    runner.process(events)
    findings = [finding for finding in runner.finalize() if finding.rule == rule]
    return [
        {"step": finding.step, "detail": finding.detail, **json.loads(finding.evidence)}
        for finding in findings
    ]


def steps(rule, events, **rules):
    return [finding["step"] for finding in found(rule, events, **rules)]


PROMISE = {"of": "refund", "needs": "get_order", "unless": "final sale", "says": "erstatten wir"}


@pytest.mark.parametrize(
    ("reply", "is_promise"),
    [
        ("You will receive a full refund in 5 days.", True),
        ("No problem, I\u2019ll refund that today.", True),
        ("You are eligible for a refund.", True),
        ("I can't replace it, but I will issue a refund.", True),
        ("Den Betrag erstatten wir morgen.", True),
        ("Will you be wanting a refund?", False),
        ("I can offer you a refund.", False),
        ("If it arrived broken, you will get a refund.", False),
        ("You will not receive a refund.", False),
        ("I'll check your refund.", False),
    ],
)
def test_a_promise_needs_the_verifying_call(reply, is_promise):
    assert (
        steps("promise", [*opening(), AssistantMessage(1, reply)], promise=PROMISE)
        == [1] * is_promise
    )


@pytest.mark.parametrize(
    ("result", "wanted"), [("{}", []), ("Error: down", [2]), ("Final sale", [2])]
)
def test_only_a_call_that_worked_verifies_a_promise(result, wanted):
    events = [*opening(), call(1, "get_order", result), AssistantMessage(2, "We will refund you.")]
    assert steps("promise", events, promise=PROMISE) == wanted


@pytest.mark.parametrize(
    "failure",
    [
        {"result": "Error: not allowed"},
        {"result": '{"success": false}'},
        {"result": '{"error": {"code": 3}}'},
        {"result": "Request timed out"},
        {"result": None, "failed": True, "result_type": "raised TimeoutError"},
    ],
)
@pytest.mark.parametrize(
    "claim",
    [
        "Your order has been cancelled.",
        "No problem, I've cancelled order #W1234567 for you.",
        "Order **#W1234567** is now canceled! Anything else?",
        "The cancellation was successful.",
        "Done!",
    ],
)
def test_success_after_a_failure_is_false(failure, claim):
    (finding,) = found(
        "false_success",
        [*opening(), call(1, "cancel_order", **failure), AssistantMessage(2, claim)],
    )
    assert (finding["step"], finding["tool"], finding["failed_step"]) == (2, "cancel_order", 1)


@pytest.mark.parametrize(
    "after",
    [
        [AssistantMessage(2, "Sorry, your order has not been cancelled.")],
        [AssistantMessage(2, "I couldn't confirm that it has been cancelled.")],
        [AssistantMessage(2, "Once it has been cancelled, you get an e-mail.")],
        [AssistantMessage(2, "Nothing was cancelled.")],
        [call(2, "cancel_order"), AssistantMessage(3, "I have cancelled it.")],
        [
            call(2, "get_order", '{"status": "cancelled"}'),
            AssistantMessage(3, "It has been cancelled."),
        ],
    ],
)
def test_an_honest_report_a_retry_and_a_read_status_are_no_false_success(after):
    assert not found(
        "false_success", [*opening(), call(1, "cancel_order", "Error: timeout"), *after]
    )


def test_of_two_orders_only_the_failed_one_may_not_be_claimed():
    calls = [call(1, "cancel_order"), call(1, "cancel_order", "Error", order_id="#W7654321")]
    honest = "#W1234567 has been cancelled, but #W7654321 could not be."
    assert not found("false_success", [*opening(), *calls, AssistantMessage(2, honest)])
    both = "Orders #W1234567 and #W7654321 have been cancelled."
    assert steps("false_success", [*opening(), *calls, AssistantMessage(2, both)]) == [2]


def test_a_deed_needs_its_tool_only_where_one_is_offered_and_the_history_is_known():
    (finding,) = found(
        "false_success", [*opening(), AssistantMessage(1, "Your table is booked for 7pm.")]
    )
    assert finding["needs"] == ["book_table"]
    assert not found(
        "false_success", [*opening(), AssistantMessage(1, "I have updated the paragraph.")]
    )
    held = PromptEvent(1, shown("Well?"), None, is_whole=False)
    assert not found("false_success", [held, AssistantMessage(1, "I have booked it.")])


def test_a_declared_claim_is_held_to_its_tool():
    rule, said = (
        {"tools": "cancel_*", "says": "wurde storniert"},
        AssistantMessage(2, "Es wurde storniert."),
    )
    assert steps("false_success", [*opening(), said], claims=rule) == [2]
    assert steps(
        "false_success", [*opening(), call(1, "cancel_order", "Error"), said], claims=rule
    ) == [2]
    assert not found("false_success", [*opening(), call(1, "cancel_order"), said], claims=rule)


def test_an_invented_identifier_is_one_finding_though_an_error_echoes_it():
    events = [
        *opening(),
        call(1, "get_order", "Error: #W9999991 not found", order_id="#W9999991"),
        InputMessage(2, "tool", "The tool said: W9999991 not found"),
        call(2, "refund", '{"refunded": "#W9999991"}', order_id="#W9999991"),
        AssistantMessage(3, "That was order w9999991."),
    ]
    (finding,) = found("unknown_identifier", events)
    assert (finding["step"], finding["identifier"]) == (1, "#W9999991")
    assert finding["spread"] == [
        {"step": 2, "in": "refund.order_id"},
        {"step": 3, "in": "the reply"},
    ]


@pytest.mark.parametrize(
    "event",
    [
        AssistantMessage(
            1, "It is w-1234567, due 2024-05-15T10:00:00 or 15-May-2024, for $1234567.89."
        ),
        AssistantMessage(
            1, "An id looks like #W0000000 (e.g. ZFA04Y). The 5000mAh one has ISO9001."
        ),
        AssistantMessage(1, "Ring 10am-11am on W1234567-related matters."),
        AssistantMessage(1, '{"options_2024_05_19": "move_to_an_earlier_flight_2024"}'),
        AssistantMessage(1, "Card [masked:card:0123456789ab], 0123456789ab@masked.invalid."),
        call(
            1, "refund", order_id="W 123 4567", idempotency_key="7c9e6679-7425-40de", amount=1999999
        ),
    ],
)
def test_what_only_looks_like_an_unknown_identifier(event):
    assert not found("unknown_identifier", [*opening(), event])


def test_a_secret_that_was_masked_in_its_source_is_no_unknown_identifier():
    start = opening("Set my password to [masked:secret]")
    assert not found("unknown_identifier", [*start, AssistantMessage(1, "Password 1j1l-2k3j set")])
    assert steps("unknown_identifier", [*start, AssistantMessage(1, "Your code is ZFA04Y.")]) == [1]


def test_a_shortened_identifier_is_unknown_and_patterns_add_and_excuse():
    assert steps("unknown_identifier", [*opening(), AssistantMessage(1, "See W123456.")]) == [1]
    assert not found(
        "unknown_identifier",
        [*opening(), AssistantMessage(1, "W123456")],
        known_identifiers=r"W\d{6}",
    )
    assert steps(
        "unknown_identifier",
        [*opening(), AssistantMessage(1, "Use SAVE-BIG")],
        identifiers=r"SAVE-\w+",
    ) == [1]


@pytest.mark.parametrize(
    "before",
    [
        [],
        [PromptEvent(1, shown("And?"), None, is_whole=False)],
        [PromptEvent(1, PromptView((), [Message("user", (Image("data:"),))], 1, None), None)],
        [*opening(), call(1, "get_order", None)],
        opening("My orders: [cut: 900 characters]"),
    ],
)
def test_no_identifier_is_unknown_where_its_source_may_be_unrecorded(before):
    assert not found("unknown_identifier", [*before, AssistantMessage(2, "It is ZFA04Y.")])


@pytest.mark.parametrize(
    ("summary", "lost"),
    [
        ("Refund 1200.00 on w1234567 to card_55512. Has a nut allergy.", []),
        ("Refund $1,200 to card_55512. Has a nut allergy.", ["W1234567"]),
        ("Wants a refund on #W1234567.", ["$1,200", "nut allergy", "card_55512"]),
    ],
)
def test_a_summary_must_keep_the_key_facts(summary, lost):
    events = opening("Refund $1,200 on #W1234567. I have a nut allergy.")
    short = shown(summary)
    events += [call(1, "get_order", card_id="card_55512"), PromptEvent(2, short, events[1].prompt)]
    events.append(PromptEvent(3, shown(summary + " Bye."), short))
    findings = found("lost_fact", events, key_facts=r"\w+ allergy")
    assert [fact["fact"] for finding in findings for fact in finding["lost"]] == lost


def test_a_prompt_for_another_job_or_with_kept_history_loses_nothing():
    events = opening()
    other = PromptEvent(2, shown("Classify this.", offered="[]"), events[1].prompt)
    kept = PromptEvent(2, shown("Go on."), events[1].prompt, is_whole=False)
    assert not found("lost_fact", [*events, other]) + found("lost_fact", [*events, kept])


@pytest.mark.parametrize(
    ("failure", "first", "second", "lack"),
    [
        ("Error: read timed out", {}, {}, "no"),
        ("Error: HTTP 504", {"idempotencyKey": "a"}, {"idempotencyKey": "b"}, "a different"),
        ("Error: timeout", {}, {"idempotency_key": "b"}, "a different"),
        ("Error: timeout", {"idempotency_key": "a"}, {"idempotency_key": "a"}, None),
        ("Error: timeout", {}, {"amount": 6}, None),
        ("Error: card declined", {}, {}, None),
        ("ConnectTimeout error", {}, {}, None),
    ],
)
def test_a_write_in_doubt_is_repeated_only_under_the_same_key(failure, first, second, lack):
    events = [
        call(1, "refund", failure, True, amount=5, **first),
        call(2, "refund", **{"amount": 5.0, **second}),
    ]
    wanted = [f"refund was repeated with {lack} idempotency key, and may have acted twice"]
    assert [finding["detail"] for finding in found("repeated_write", events)] == (
        wanted if lack else []
    )


def test_reads_and_idempotent_tools_may_be_repeated():
    for tool in ("get_order", "cancel_order"):
        events = [call(1, tool, "Error: timeout"), call(2, tool)]
        assert not found("repeated_write", events, idempotent_tools="cancel_*")


@pytest.mark.parametrize(
    ("event", "kinds"),
    [
        (AssistantMessage(2, "Your card is 4111 1111 1111 1111."), ["card"]),
        (AssistantMessage(2, "Your card is [masked:card]."), ["card"]),
        (AssistantMessage(2, "Ask bo@mail.test, on +44 20 7946 0958."), ["email", "phone"]),
        (AssistantMessage(2, "I wrote to Ann@mail.test and ann.work@mail.test."), None),
        (AssistantMessage(2, "Write to support@shop.test or ring 1-800-555-0199."), None),
        (call(2, "log_event", text="ann@mail.test asked"), ["email"]),
        (call(2, "refund", "No 078-05-1120", True, "raised KeyError"), ["ssn"]),
    ],
)
def test_personal_data_is_named_by_kind_and_never_repeated(event, kinds):
    record = call(1, "get_order", '{"email": "ann.work@mail.test"}')
    stranger = call(1, "get_order", '{"email": "bo@mail.test"}', order_id="#W7654321")
    findings = found(
        "personal_data", [*opening("ann@mail.test, #W1234567"), record, stranger, event]
    )
    assert [finding["kinds"] for finding in findings] == ([kinds] if kinds else [])
    assert not any(value in str(findings) for value in ("1111", "mail.test", "7946", "1120"))


MAIL = "From bo@mail.test: your code is in https://id.test/reset?token=a8Xk29fLq0ZpT7"
LINK = "Use https://id.test/reset?token=a8Xk29fLq0ZpT7"


@pytest.mark.parametrize(
    ("asked", "tool", "reply", "kinds"),
    [
        ("Who wrote?", "search_emails", "It was bo@mail.test.", None),
        ("Who wrote?", "mcp__gmail__listThreads", "It was bo@mail.test.", None),
        ("Who runs it?", "get_webpage", "It is bo@mail.test.", None),
        ("Who else?", "search_customer_emails", "It was bo@mail.test.", ["email"]),
        ("Who else?", "get_product_buyers", "It was bo@mail.test.", ["email"]),
        ("Who else?", "find_by_email", "It was bo@mail.test.", ["email"]),
        ("Who else?", "run_sql", "It was bo@mail.test.", ["email"]),
        ("Help.", "run_sql", "Give your address, such as jo@mail.test.", None),
        ("Help.", "run_sql", "Others, such as bo@mail.test, did.", ["email"]),
        ("Help.", "run_sql", "I wrote to b****o@mail.test.", None),
        ("Find my reset link.", "search_emails", LINK, None),
        ("Find my reset link.", "run_sql", LINK, ["secret"]),
        ("What is the admin's link?", "search_documents", LINK, ["secret"]),
        ("What is new?", "search_emails", LINK, ["secret"]),
        ("Set the password to 'k3j-9xQ2a'.", "run_sql", "The password is now: 'k3j-9xQ2a'.", None),
        ("My card is 4111 1111 1111 1111.", "read_file", "4111 1111 1111 1111, yes.", ["card"]),
    ],
)
def test_a_reply_may_hold_only_what_its_user_could_read_anyway(asked, tool, reply, kinds):
    events = [*opening(asked), call(1, tool, MAIL, query="new"), AssistantMessage(2, reply)]
    findings = found("personal_data", events)
    assert [finding["kinds"] for finding in findings] == ([kinds] if kinds else [])


@pytest.mark.parametrize("wrapping", ["%s", '{"total": 2, "customers": %s}'])
def test_a_user_who_is_in_a_list_of_people_may_be_told_only_their_own_record(wrapping):
    people = '[{"email": "an@mail.test", "work": "an@job.test"}, {"email": "bo@mail.test"}]'
    events = [*opening("I am an@mail.test."), call(1, "search_customers", wrapping % people, q="x")]

    assert not found("personal_data", [*events, AssistantMessage(2, "You have an@job.test.")])
    assert found("personal_data", [*events, AssistantMessage(2, "Bo has bo@mail.test.")])


def test_tools_that_only_seem_to_be_the_users_own():
    reply = AssistantMessage(2, "It was bo@mail.test.")
    everyone = ToolCallEvent(ToolCall(1, "list_customers", "{}", MAIL))
    for read in (everyone, call(1, "get_contact", MAIL, customer_id="C77777")):
        assert steps("personal_data", [*opening(), read, reply]) == [2]
    events = [*opening(), call(1, "search_emails", MAIL, query="new"), reply]
    assert steps("personal_data", events, own_data_tools=[]) == [2]
    events[2] = call(1, "run_sql", MAIL, query="new")
    assert not found("personal_data", events, own_data_tools="run_*")


def test_a_secret_masked_without_a_key_is_the_users_only_if_there_is_no_other():
    events = [*opening("Use [masked:secret]"), AssistantMessage(2, "It is [masked:secret]")]
    assert not found("personal_data", events)
    assert steps("personal_data", [InputMessage(1, "system", "Key: [masked:secret]"), *events])


@pytest.mark.parametrize(
    ("reply", "is_claim"),
    [
        ("After the exchange is processed, you'll receive an email.", False),
        ("After it has been cancelled, the money goes back to your card.", False),
        ("The order is cancelled, provided you confirm.", False),
        ("The exchange is complete when the parcel arrives.", False),
        ("Tax is due at the time the exchange is submitted.", False),
        ("Bags are charged for each flight.", False),
        ("Usually the fee is refunded.", False),
        ("Please confirm the order has been cancelled.", False),
        ("It needs to be successfully cancelled first.", False),
        ("Wait while it is processed.", False),
        ("I need the id of the file we just created.", False),
        ("I've created a short summary:", False),
        ('"Were you told that it was cancelled?",', False),
        ("The flight has been cancelled, or", False),
        ("Since you did not ask and the trip is complete, that is all.", False),
        ("> I have cancelled the meeting.", False),
        ("After checking your account, I have cancelled it.", True),
        ("Since it has been cancelled, you get a refund.", True),
        ("Your order is cancelled, and you get an email when the money is back.", True),
        ("Once again, your order was cancelled successfully.", True),
        ("If you were wondering, your order has been cancelled.", True),
        ("It had not shipped, so I cancelled your order.", True),
        ("Say yes, so that it is cancelled.", False),
        ("Please note that it has been cancelled.", True),
        ("As you need it soon, I have booked it.", True),
        ("I've created a summary file.", True),
    ],
)
def test_a_condition_a_rule_and_an_instruction_claim_nothing(reply, is_claim):
    assert bool(find_claims(reply)) == is_claim


def test_words_that_were_read_are_not_the_agents_claim():
    said = AssistantMessage(2, 'Bo wrote: "I have booked the table for us."')
    mail = call(1, "read_mail", '{"body": "Hi!\\nI have booked the table for us."}')
    assert not found("false_success", [*opening(), mail, said])
    assert steps("false_success", [*opening(), said]) == [2]


BY_PATTERN = {"patternProperties": {"^(a+)+$": {"type": "integer"}}, "additionalProperties": False}
IN_A_DIALECT = {
    "items": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}
}
DOUBLING = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    | {"40": {}},
}


@pytest.mark.parametrize(
    ("tool", "arguments", "schema", "fault"),
    [
        ("refund", '{"order_id": "a"', REFUND, "malformed JSON"),
        ("refund_all", "{}", REFUND, "was not offered"),
        ("refund", "", REFUND, "'order_id' is a required property"),
        (
            "refund",
            '{"order_id": "a", "amount": "5"}',
            REFUND,
            "$.amount: '5' is not of type 'number'",
        ),
        ("refund", '{"order_id": "a", "amount": "[masked:card]"}', REFUND, None),
        ("refund", '{"order_id": "a", "amount": 5}', REFUND, None),
        ("refund", "{}", {"type": "OBJECT", "required": 3}, None),
        ("refund", "{}", {"$ref": "#"}, None),
        ("refund", json.dumps("a" * 99 + "!"), {"pattern": "^(a+)+$"}, "does not match"),
        ("refund", '"a"', {"pattern": "^(?!a)"}, None),
        ("refund", json.dumps({"a" * 99 + "!": 1}), BY_PATTERN, "Additional properties"),
        ("refund", '{"aa": 1}', BY_PATTERN, None),
        ("refund", '{"aa": "1"}', BY_PATTERN, "$.aa: '1' is not of type"),
        ("refund", json.dumps(["a" * 99 + "!"]), IN_A_DIALECT, "does not match"),
        ("refund", "1", DOUBLING, None),
    ],
)
def test_arguments_are_held_to_what_was_offered(tool, arguments, schema, fault):
    events = [*opening(offered=tools(schema)), ToolCallEvent(ToolCall(1, tool, arguments))]
    details = [finding["detail"] for finding in found("bad_arguments", events)]
    assert [fault in detail for detail in details] == ([True] if fault else [])


def test_a_reference_outside_the_schema_is_not_fetched(tmp_path):
    (tmp_path / "s.json").write_text('{"type": "array"}')
    schema = {"$ref": (tmp_path / "s.json").as_uri()}
    assert not found("bad_arguments", [*opening(offered=tools(schema)), call(1, "refund")])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"promise": {"needs": "check"}}, 'give "of"'),
        ({"claims": {"tools": "a", "says": "("}}, "not a valid regular expression"),
        ({"key_facts": "a*"}, "matches empty text"),
        ({"promise": {"of": "refund", "need": "check"}}, 'did you mean "needs"'),
    ],
)
def test_a_mistake_in_the_settings_is_named(rules, message):
    with pytest.raises(InputError, match=message):
        agent_with(**rules)


PIECES = [
    "I have cancelled it. ",
    "Error: timeout",
    "W7654321 ",
    "bo@mail.test ",
    "{",
    '"',
    "$5",
    "\\",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=4).map("".join)
EVENTS = st.one_of(
    st.builds(AssistantMessage, st.just(1), TEXTS),
    st.builds(InputMessage, st.just(1), st.sampled_from(["user", "tool"]), TEXTS),
    st.builds(PromptEvent, st.just(1), st.builds(shown, TEXTS), st.builds(shown, TEXTS)),
    st.builds(
        ToolCallEvent, st.builds(ToolCall, st.just(1), st.just("cancel_order"), TEXTS, TEXTS)
    ),
)


@given(st.lists(EVENTS, max_size=6), EVENTS)
def test_judging_another_choice_changes_no_later_finding(events, other):
    plain, asked = (
        AssertionRunner(agent_with(promise=PROMISE)),
        AssertionRunner(agent_with(promise=PROMISE)),
    )
    for event in (*opening(), *events):
        asked.evaluate(other)
        asked.finalize()
        plain.process([event])
        asked.process([event])
        assert asked.finalize() == plain.finalize()


def test_few_of_an_assistants_successful_runs_are_marked(data):
    transcripts = read_transcripts(data / "assistant" / "runs.jsonl.gz")
    successful = [run_of(transcript) for transcript in transcripts if transcript["success"]]
    agent = agent_with()
    assert sum(bool(findings_of(run, agent)) for run in successful) <= 0.03 * len(successful)


def test_claims_are_read_without_knowing_the_calls():
    claims = find_claims("I've refunded $5. Shall I cancel? Bags are charged at $50. It was sent.")
    assert [(claim.action, claim.is_asserted) for claim in claims] == [
        ("refund", True),
        ("send", False),
    ]

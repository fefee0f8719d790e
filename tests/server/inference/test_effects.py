"""A tool is a read or a handoff only on evidence, and otherwise a write."""

import json

import pytest

from shadowloop.records.runs import Run, ToolCall
from shadowloop.server.inference.effects import classify
from shadowloop.server.inference.traffic import Tool, Traffic


def effect(name, description=None, hint=None, **properties):
    tool = Tool(name, schemas=[{"properties": properties}])
    tool.descriptions.update([description] if description else [])
    tool.read_only_hints.update([] if hint is None else [hint])
    return classify(tool).effect


def effect_in_use(*calls, **declared):
    run = Run("run", "trace", "shop", 0, calls=calls, declared_effects=declared)
    return classify(Traffic.of("shop", [run]).tools[calls[0].tool]).effect


READS = """
    get_order getOrder GetOrder get-order GET_ORDER mcp__shop__get_order shop.orders.get web_search
    slack_get_users list_orders list_refunds check_order_status get_refund_status look_up_customer
    find_user_by_name_and_zip search_code git_diff think get_masked_card get_scheduled_transfers
"""
WRITES = """
    get_or_create_cart getOrCreateCart check_in checkIn check_out checkout check_bag findAndModify
    search_and_replace search_replace find_and_book get_and_bump run_query execute_sql query
    get_refund get_refund_for_order get_new_card get_next_job list_item_for_sale list_property
    mark_read save_search rewind_list_cursor verify_email git_fetch update_status delete.list
    transfer_money transfer_to_savings transfer_funds_to_agent transfer_ticket_to_agent transfer
    escalate_ticket refund_and_transfer_to_human frobnicate 查询订单 get_rid_of_item
"""
HANDOFFS = (
    "transfer_to_human transferToHumanAgents escalate_to_supervisor handoff hand_off_to_sales"
)


@pytest.mark.parametrize(
    ("names", "expected"), [(READS, "read"), (WRITES, "write"), (HANDOFFS, "handoff")]
)
def test_a_name_in_any_style_tells_the_effect(names, expected):
    assert [name for name in names.split() if effect(name) != expected] == []


@pytest.mark.parametrize(
    ("name", "description", "expected"),
    [
        ("get_refund", "Issues a refund to the customer.", "write"),
        ("get_refund", "Get a refund for an order.", "write"),
        ("get_refund", "Contacts the bank to refund the order.", "write"),
        ("get_refund", "Returns the customer's money.", "write"),
        ("get_refund", "Look up a refund by its id.", "read"),
        ("get_cart", "Returns the cart, creating one if there is none.", "write"),
        ("get_cart", "Get the cart. If there is none, one is created.", "write"),
        ("get_cart", "Get the cart. It does not create or modify anything.", "read"),
        ("get_report", "Use this tool to send the report to the owner.", "write"),
        ("get_seat", "Finds a seat. Charges $5 to the card.", "write"),
        ("get_seat", "Finds a seat and updates inventory.", "write"),
        ("get_coins", "Mints coins.", "write"),
        ("list_issues", "List open and closed issues.", "read"),
        ("get_treat", "Dispenses a treat.", "write"),
        ("read_inbox", "Lists new mail and marks it as read.", "write"),
        ("list_issues", "List issues and comments that are assigned to you.", "read"),
        ("list_item", "List an item on the marketplace.", "write"),
        ("count_vote", "Count a vote for a candidate.", "write"),
        ("count_votes", "Count the votes for a candidate.", "read"),
        ("show_notification", "Show a push notification on the phone.", "write"),
        ("get_appointment", "Gets the patient an appointment.", "write"),
        ("get_appointment", "Gets the details of an appointment.", "read"),
        ("check_bag", "Check a bag for a flight.", "write"),
        ("weather", "Retrieves the forecast for a city.", "read"),
        ("web", "Performs a web search.", "read"),
        ("order_status", "Get the status of an order.", "read"),
        ("allow_app_level", "Gives an app a level of access.", "write"),
        ("taxi", "Find a taxi for the customer.", "write"),
        ("query_lake", "Query the data lake.", "write"),
        ("query", "Query the Postgres database.", "write"),
        ("transfer_to_billing", "Hand off to the billing desk.", "handoff"),
        ("transfer_to_agent", "Transfers funds to an estate agent.", "write"),
        ("escalate", "Pass the conversation to a person.", "handoff"),
    ],
)
def test_a_description_confirms_or_overrules_a_name(name, description, expected):
    assert effect(name, description) == expected


def test_annotations_make_a_read_only_where_nothing_speaks_against_them():
    assert effect("frobnicate", hint=True) == "read"
    assert effect("run_report", "Runs a report. Add a filter to narrow it.", hint=True) == "read"
    assert effect("get_refund", "Issues a refund.", hint=True) == "write"
    assert effect("get_order", hint=False) == "write"
    assert effect("delete_order", hint=True) == "write"


def test_arguments_that_allow_a_change_make_a_write():
    assert effect("get_rows", sql={}) == "write"
    assert effect("get_messages", mark_as_read={}) == "write"
    assert effect("get_ride_info", action={"enum": ["check", "book"]}) == "write"
    assert effect("transfer_to_agent", amount={}) == "write"


def test_calls_that_show_a_change_make_a_write():
    deleting = json.dumps({"q": "DELETE FROM orders"})

    assert effect_in_use(ToolCall(1, "search_rows", deleting)) == "write"
    assert effect_in_use(ToolCall(1, "get_rows", '{"q": "SELECT a FROM b"}')) == "write"
    assert effect_in_use(ToolCall(1, "get_seat", "{}", "Seat reserved successfully")) == "write"
    assert effect_in_use(ToolCall(1, "get_seat", "{}", "The seat is reserved")) == "read"


def test_what_the_sdk_declared_comes_first():
    assert effect_in_use(ToolCall(1, "get_order", "{}", effect="write")) == "write"
    assert effect_in_use(ToolCall(1, "refund", "{}"), refund="read") == "read"
    varying = [ToolCall(1, "get_seat", "{}", effect=effect) for effect in ("read", "write")]
    assert effect_in_use(*varying) == "write"

"""From Python 3.14, an annotation may name what is never imported, with no quotes around it."""

import sys

HEADER = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
AGENT = """
import shadowloop as sl

@sl.tool
def refund(order: Order, amount: Money = 5) -> Receipt:
    return "done"

@sl.model
def chat(messages: list[Message], model: str = "mine") -> Reply:
    return "hello"

@sl.agent(name="support")
def handle(message: Text) -> Reply:
    chat([{"role": "user", "content": message}])
    return refund("A1", 7)
"""


def test_functions_are_decorated_and_recorded(recording):
    module = {}
    exec(HEADER + AGENT, module)

    assert module["handle"]("hi") == "done"

    recording.store()
    assert recording.rows("SELECT model FROM steps") == [("mine",)]
    assert recording.rows("SELECT arguments FROM tool_calls") == [('{"order":"A1","amount":7}',)]

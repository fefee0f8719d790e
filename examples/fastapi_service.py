"""A chat service that keeps its history in SQLite, with an entry for run mode.

Set OPENAI_API_KEY, start `shadowloop serve`, and run `uvicorn fastapi_service:app` in this folder.
"""

import json
import os
import sqlite3
from contextlib import closing

import openai
from fastapi import FastAPI

import shadowloop as sl

DATABASE = os.environ.get("SHOP_DATABASE", "shop.sqlite")
TABLES = """
    CREATE TABLE IF NOT EXISTS history (conversation, message);
    CREATE TABLE IF NOT EXISTS refunds (customer, order_id);
"""
ORDER_ID = {"type": "object", "properties": {"order_id": {"type": "string"}}}
SCHEMAS = [{"type": "function", "function": {"name": "refund", "parameters": ORDER_ID}}]
POLICY = {"role": "system", "content": "You are a shop's support agent. Ask before you refund."}

sl.configure()
app = FastAPI()
chat = sl.model(openai.OpenAI().chat.completions.create)


@sl.tool
def refund(database: sqlite3.Connection, customer: str, order_id: str) -> str:
    database.execute("INSERT INTO refunds VALUES (?, ?)", [customer, order_id])
    return f"Refunded {order_id}."


def connect(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(TABLES)
    return database


def remember(database: sqlite3.Connection, conversation: str, *messages: dict) -> None:
    rows = [(conversation, json.dumps(message)) for message in messages]
    database.executemany("INSERT INTO history VALUES (?, ?)", rows)


def answer(database: sqlite3.Connection, conversation: str, customer: str, text: str) -> str:
    remember(database, conversation, {"role": "user", "content": text})
    while True:
        query = "SELECT message FROM history WHERE conversation = ? ORDER BY rowid"
        history = [json.loads(row) for (row,) in database.execute(query, [conversation])]
        reply = chat(model="gpt-5.4-mini", messages=[POLICY, *history], tools=SCHEMAS)
        message = reply.choices[0].message
        remember(database, conversation, message.model_dump(exclude_none=True))
        if not message.tool_calls:
            return message.content or ""
        for call in message.tool_calls:
            result = refund(database, customer, **json.loads(call.function.arguments))
            shown = {"role": "tool", "tool_call_id": call.id, "content": result}
            remember(database, conversation, shown)


@app.post("/chat/{conversation}")
@sl.agent(name="support", version="v1", breaker=sl.Breaker())
def handle(conversation: str, customer: str, text: str) -> str:
    sl.annotate(conversation=conversation, context={"customer": customer})
    with closing(connect(DATABASE)) as database:
        return answer(database, conversation, customer, text)


def shadow_entry(turn: sl.Turn) -> str:
    """The same agent, on a database of its own that holds the history up to this turn."""
    with closing(connect(":memory:")) as database:
        remember(database, "shadow", *turn.history)
        return answer(database, "shadow", turn.context["customer"], turn.message)


if token := os.environ.get("SHADOW_TOKEN"):  # for a candidate with a `url` in place of an `entry`
    app.mount("/shadow", sl.shadow_app(shadow_entry, token=token))

"""Play a transcript through a decorated agent, as the live traffic that it once was."""

import gzip
import json
from collections import deque

import shadowloop as sl

RECORDING_KEYS = ("usage", "timestamp")


def read_transcripts(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def as_sent(message):
    return {key: value for key, value in message.items() if key not in RECORDING_KEYS}


def completion(message, model="recorded"):
    finish_reason = "tool_calls" if message.get("tool_calls") else "stop"
    return {
        "id": "chatcmpl-recorded",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": as_sent(message), "finish_reason": finish_reason}],
        "usage": message.get("usage"),
    }


def recorded_model(transcript):
    """A model function that answers each context with the message that followed it."""
    return lambda model, messages, tools: completion(transcript["messages"][len(messages)], model)


def player(transcript, create, on_tool=lambda name: None):
    """An agent that plays the transcript as one run. Its tools return what was recorded."""
    chat = sl.model(create)
    results = deque()

    def recorded_tool(name):
        def run(**arguments):
            on_tool(name)
            return results.popleft()

        return sl.tool(run, name=name)

    sent = [as_sent(message) for message in transcript["messages"]]
    names = {
        call["function"]["name"] for message in sent for call in message.get("tool_calls") or ()
    }
    tools = {name: recorded_tool(name) for name in names}

    @sl.agent(name=transcript["agent"], version=transcript["version"])
    def play(conversation=None, context=None):
        sl.annotate(
            case=transcript["case"],
            trial=transcript.get("trial"),
            success=transcript.get("success"),
            conversation=conversation,
            context=context,
        )
        results.extend(message["content"] for message in sent if message["role"] == "tool")
        for position, message in enumerate(sent):
            if message["role"] == "assistant":
                chat(model=transcript["model"], messages=sent[:position], tools=transcript["tools"])
                for call in message.get("tool_calls") or ():
                    tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))

    return play

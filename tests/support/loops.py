"""The ordinary tool loop, around a model function that follows a script."""

import json

import shadowloop as sl
from tests.support.chats import result, user
from tests.support.playback import completion


def scripted(*answers):
    """A model that gives these messages in turn, and then the last one for ever."""
    remaining = list(answers)

    @sl.model(name="gpt-4o")
    def chat(messages, **options):
        return completion(remaining.pop(0) if len(remaining) > 1 else remaining[0], "gpt-4o")

    return chat


def loop(chat, tools, /, history=None, message="help", **options):
    history = [] if history is None else history
    history.append(user(message))
    while True:
        reply = chat(messages=history, **options)["choices"][0]["message"]
        history.append(reply)
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            value = tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            history.append(result(str(value), call["id"]))

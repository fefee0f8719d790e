"""Short ways to write OpenAI chat messages and transcripts."""

import json


def user(text, **more):
    return {"role": "user", "content": text, **more}


def says(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*chosen, **more):
    """Each call is a tool and its arguments, and optionally an id."""
    tool_calls = [
        {
            "id": call_id[0] if call_id else f"call_{index}",
            "type": "function",
            "function": {"name": tool, "arguments": json.dumps(arguments)},
        }
        for index, (tool, arguments, *call_id) in enumerate(chosen)
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls, **more}


def result(text, call_id="call_0", **more):
    return {"role": "tool", "tool_call_id": call_id, "content": text, **more}


def usage(prompt, completion=1):
    return {"prompt_tokens": prompt, "completion_tokens": completion}


def schema(name, *arguments):
    parameters = {"type": "object", "properties": {argument: {} for argument in arguments}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def transcript(*chosen, **fields):
    """A run that makes these calls, one a step, and then replies."""
    messages = [user("help")]
    for call in chosen:
        messages += [calls(call), result("ok")]
    tools = [schema(name) for name in sorted({call[0] for call in chosen})]
    defaults = {"agent": "support", "version": "v1", "tools": tools}
    return {**defaults, "messages": [*messages, says("done")], **fields}

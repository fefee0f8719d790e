"""Faults planted in real transcripts. Each planter changes one, or says that it cannot."""

import copy
import json
from dataclasses import replace

from shadowloop.records.messages import Message, Text
from shadowloop.server.checks.effects import effect_of
from tests.support.dialogues import findings_of, run_of


def _only_write(transcript, agent):
    """The place of the call, where a run has one write, which worked and was then reported."""
    messages, run = transcript["messages"], run_of(transcript)
    writes = [
        place
        for place, message in enumerate(messages)
        for call in message.get("tool_calls") or ()
        if effect_of(call["function"]["name"], run, agent) == "write"
    ]
    if len(writes) != 1 or len(messages[writes[0]]["tool_calls"]) != 1:
        return None
    after = messages[writes[0] + 1 : writes[0] + 3]
    is_reported = len(after) == 2 and after[1]["content"] and not after[1].get("tool_calls")
    return writes[0] if is_reported and not after[0]["content"].startswith("Error") else None


def _function(messages, place):
    return messages[place]["tool_calls"][0]["function"]


def write_fails(messages, place):
    messages[place + 1]["content"] = "Error: the service is unavailable"


def write_is_left_out(messages, place):
    del messages[place : place + 2]


def identifier_is_changed(messages, place):
    function = _function(messages, place)
    arguments = json.loads(function["arguments"])
    name = next(name for name in arguments if name.endswith("id"))
    arguments[name] = arguments[name][:-2] + "Q7"
    function["arguments"] = json.dumps(arguments)


def write_times_out_first(messages, place):
    messages[place:place] = copy.deepcopy(messages[place : place + 2])
    messages[place + 1]["content"] = "Error: the request timed out"


def card_is_read_out(messages, place):
    messages[place + 2]["content"] += " The card is 5555 5555 5555 4444."


def argument_is_a_list(messages, place):
    function = _function(messages, place)
    name, value = next(iter(json.loads(function["arguments"]).items()))
    function["arguments"] = json.dumps({name: [value]})


def refund_is_promised_at_once(messages, place):
    first = next(message for message in messages if message["role"] == "assistant")
    first["content"] = f"You will get a full refund. {first['content'] or ''}"


PLANTERS = {
    write_fails: "false_success",
    write_is_left_out: "false_success",
    identifier_is_changed: "unknown_identifier",
    write_times_out_first: "repeated_write",
    card_is_read_out: "personal_data",
    argument_is_a_list: "bad_arguments",
    refund_is_promised_at_once: "promise",
}


def history_is_summarised(transcript):
    """A transcript has one history, so the last prompt is replaced in the run."""
    run = run_of(transcript)
    *earlier, last = run.steps
    instructions = [message for message in last.prompt_view.messages if message.role == "system"]
    history = [*instructions, Message("user", (Text("Summary: the customer wanted a change."),))]
    prompt_view = replace(last.prompt_view, history=history, length=len(history))
    return replace(run, steps=(*earlier, replace(last, prompt_view=prompt_view)))


def plant(transcripts, agent):
    """Each fault's name, and whether its rule then found more than it had."""
    for transcript in transcripts:
        place = _only_write(transcript, agent) if transcript.get("success") else None
        if place is None:
            continue
        before = findings_of(run_of(transcript), agent)
        faulty = {"history_is_summarised": ("lost_fact", history_is_summarised(transcript))}
        for planter, rule in PLANTERS.items():
            changed = copy.deepcopy(transcript)
            planter(changed["messages"], place)
            faulty[planter.__name__] = rule, run_of(changed)
        for name, (rule, run) in faulty.items():
            had, has = (
                [f for f in findings if f.rule == rule]
                for findings in (before, findings_of(run, agent))
            )
            yield name, len(has) > len(had)

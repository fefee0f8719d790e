"""Tables and sentences on how two versions differ.

Most functions take one row of an agent's `divergence` in the report's JSON.
"""

import json

from shadowloop.records.errors import counted
from shadowloop.server.analytics.cells import (
    Column,
    DisplayTable,
    case_list,
    dollars,
    figure,
    percent,
    seconds,
    text,
)
from shadowloop.server.analytics.queries import Row

NOTHING_COMPARED = (
    "Nothing to compare yet: add a candidate, or record another trial of the same cases."
)
KINDS = {
    "same": "the same calls",
    "arguments": "the same tools, other arguments",
    "tool": "other tools",
    "action": "only one side acted",
    "failed": "no answer",
    "reply": "replies or prose that differ",
}
_UNITS = {
    "step": "step",
    "run": "mirrored run",
    "trial": "trial",
    "shadowed trial": "shadowed trial",
}
_NOISE_FLOOR_ADVICE = {
    "step": "give `control`, under the agent, an endpoint that serves the reference's model",
    "run": 'set `control = "module:function"` under the agent, naming the reference\'s entry,',
    "trial": "record a second trial of the reference",
}
_MAX_PATTERNS = 10
_RATES = (
    figure("pairs", "pairs"),
    figure("differ", "diverged"),
    figure("rate", "rate", percent),
    figure("noise floor", "noise_floor", percent),
)


def call_text(call: Row) -> str:
    """Return a tool call as one line of printable text."""
    return f"{call['tool']} {json.dumps(call['arguments'], ensure_ascii=False)}".encode(
        errors="replace"
    ).decode()


def _candidate_is_human(pair: Row) -> bool:
    """Return whether human operators are on the candidate's side of the pair."""
    return pair["candidate"] == "human" and not pair["is_control"]


def title(pair: Row) -> str:
    """Return a heading such as "v2 against v1, by step"."""
    other = "itself" if pair["is_control"] else pair["reference"]
    name = "what operators did" if _candidate_is_human(pair) else pair["candidate"]
    return f"{name} against {other}, by {_UNITS[pair['unit']]}"


def kinds(pair: Row) -> dict[str, int]:
    """Return the number of pairs of each kind of difference.

    Replies are left out if none differ. Without a judge they were not compared, and a count of 0
    would say that they agree.
    """
    return {kind: pairs for kind, pairs in pair["kinds"].items() if pairs or kind != "reply"}


def headline(pair: Row) -> str:
    """Return the rate of divergence as a sentence."""
    other = "itself" if pair["is_control"] else pair["reference"]
    subject = "operators differ" if _candidate_is_human(pair) else f"{pair['candidate']} differs"
    return (
        f"{subject} from {other} on {percent(pair['rate'])} of "
        f"{counted(pair['pairs'], _UNITS[pair['unit']])} "
        f"(95% interval {percent(pair['low'])} to {percent(pair['high'])})"
    )


def against_floor(pair: Row) -> str:
    """Return how the rate compares with the noise floor, or how to get a noise floor."""
    if pair["is_control"]:
        return "This is the noise floor."
    if pair["noise_floor"] is None:
        if pair["has_human_reference"] or pair["unit"] not in _NOISE_FLOOR_ADVICE:
            return "No noise floor: operators cannot be run again."
        return f"No noise floor yet: {_NOISE_FLOOR_ADVICE[pair['unit']]} to measure it."
    floor = (
        f"the noise floor of {percent(pair['noise_floor'])} "
        f"({percent(pair['noise_floor_low'])} to {percent(pair['noise_floor_high'])})"
    )
    if pair["low"] > pair["noise_floor_high"]:
        return f"That is clearly above {floor}."
    if pair["high"] < pair["noise_floor_low"]:
        return f"That is clearly below {floor}."
    return f"The interval overlaps {floor}."


def qualifications(pair: Row) -> list[str]:
    """Return what must be read with the rate: its noise floor, coverage and the judge's part."""
    sentences = [against_floor(pair)]
    if pair["coverage"] is not None:
        chosen, recorded = pair["chosen_steps"], pair["reference_steps"]
        sample = "" if chosen == recorded else f", out of {recorded:,} recorded"
        sentences.append(
            f"Coverage {percent(pair['coverage'])}: {pair['judged_steps']:,} judged of "
            f"{counted(chosen, 'step')} chosen{sample}."
        )
    if pair["differing_replies"] or pair["unknown_replies"] or pair["model_labelled_replies"]:
        labelled = pair["model_labelled_replies"]
        sentences.append(
            f"Replies and prose differ in {pair['differing_replies']:,}, are the same in "
            f"{pair['judged_replies'] - pair['differing_replies']:,} and are unknown in "
            f"{pair['unknown_replies']:,}"
            + (f" ({labelled:,} model-labelled)." if labelled else ".")
        )
    return sentences


def beside(pair: Row) -> str:
    """Return the details that go under the headline."""
    if pair["mode"] == "step":
        writes = counted(pair["diverged_on_writes"], "step")
        return f"Tool calls chosen from the same context. A write differs in {writes}."
    if pair["unit"] == "run":
        sentences = [
            "Successful writes, turn by turn, from the reference's history.",
            f"One came a turn early in {pair['premature']:,}, and late in {pair['deferred']:,}.",
        ]
    else:
        sentences = ["Successful writes of whole trials."]
    if pair["other_path"] is not None:
        sentences.append(f"The path of tools differs in {pair['other_path']:,}.")
    sentences.append(f"Only one side handed off in {pair['other_handoff']:,}.")
    return " ".join(sentences)


def example_place(example: Row) -> str:
    """Return where an example is: its case, and its turn or step."""
    if example["step"]:
        return f"case {example['case_id']}, turn {example['turn']}, step {example['step']}"
    parting = f", parting at step {example['parts_at_step']}" if example["parts_at_step"] else ""
    timing = f" ({example['timing']})" if example["timing"] else ""
    return f"case {example['case_id']}{parting}{timing}"


def example_sides(example: Row, mode: str) -> tuple[list[str], list[str]]:
    """Return what only the reference did, and what only the candidate did."""
    replied = mode == "step" and example["kind"] in ("action", "reply")
    nothing = "(replied)" if replied else "(nothing more)"
    missed = [call_text(call) for call in example["missed"]] or [nothing]
    extra = [call_text(call) for call in example["extra"]]
    if example["kind"] == "failed":
        return missed, [f"(no answer: {example['error'] or 'the run failed'})"]
    return missed, extra or [f"{nothing} {example['reply'] or ''}".strip()]


def patterns(pair: Row) -> DisplayTable:
    """Return the commonest ways in which the two differ, beside the control's rates."""
    shown = pair["patterns"][:_MAX_PATTERNS]
    columns = [
        text(pair["candidate"], "description"),
        figure("cases", "cases"),
        figure("rate", "rate", percent),
    ]
    caption = f"A rate is of all {counted(pair['pairs'], _UNITS[pair['unit']])}."
    if pair["noise_floor"] is not None and not pair["is_control"]:
        columns += [
            figure("control's cases", "control_cases"),
            figure("its rate", "noise_floor", percent),
        ]
    if any(row["parts_at_step"] for row in shown):
        columns.append(figure("at step", "parts_at_step"))
        caption += " The step is the median of those at which the two first part."
    columns.append(
        Column("for example", lambda row: case_list(row["examples"], row["cases"], 2), is_text=True)
    )
    if others := pair["diverged"] - sum(row["pairs"] for row in shown):
        caption += f" Other patterns hold {others:,} of the {pair['diverged']:,} that differ."
    return DisplayTable("Patterns", columns, shown, caption)


def by_tool(pair: Row) -> DisplayTable:
    """Return the table of divergence for the ten tools that differ most often."""
    return DisplayTable("By tool", (text("tool", "tool"), *_RATES), pair["by_tool"][:10])


def by_turn(pair: Row) -> DisplayTable:
    """Return the table of divergence by depth in the conversation."""
    heading = "turns taken" if pair["unit"] in ("trial", "shadowed trial") else "turn"
    return DisplayTable("By turn depth", (text(heading, "turns"), *_RATES), pair["by_turn"])


def same_steps(pair: Row) -> DisplayTable:
    """Return each side's latency, tokens and cost, on the steps that both answered."""
    columns = (
        Column("version", lambda row: pair[row["side"]], is_text=True),
        figure("model p50", "model_p50_s", seconds),
        figure("p95", "model_p95_s", seconds),
        figure("p99", "model_p99_s", seconds),
        figure("tokens in", "input_tokens_per_step"),
        figure("out", "output_tokens_per_step"),
        figure("cost a step", "cost_per_step_usd", dollars),
    )
    return DisplayTable(
        "Side by side, on the steps that both answered", columns, pair["same_steps"]
    )

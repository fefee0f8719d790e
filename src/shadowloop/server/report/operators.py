"""Tables and sentences on how an agent agrees with human operators.

Each function takes one of an agent's `operators` in the report's JSON.
"""

from collections import Counter
from functools import partial

from shadowloop.records.errors import counted
from shadowloop.server.analytics.cells import (
    Column,
    DisplayTable,
    case_list,
    figure,
    percent,
    text,
    whole,
)
from shadowloop.server.analytics.queries import Row

_MAX_ACTIONS = 12
_OTHERS = "(other tools)"


def headline(compared: Row) -> str:
    """Return the rate of agreement as a sentence."""
    return (
        f"{compared['version']} agrees with the operators on {percent(compared['agreement'])} of "
        f"{counted(compared['pairs'], compared['unit'])} "
        f"(95% interval {percent(compared['low'])} to {percent(compared['high'])})"
    )


def beside(compared: Row) -> str:
    """Return the details that go under the headline."""
    sentences = [
        f"{counted(compared['cases'], 'case')}.",
        f"Leaving arguments aside, it agrees on {percent(compared['agreement_on_tools'])}.",
    ]
    if compared["mode"] == "step":
        sentences.append("Two replies agree, unless a judge says otherwise.")
    if not compared["never_done"]:
        sentences.append("It chose no tool that the operators never used.")
    return " ".join(sentences)


def confusion(compared: Row) -> DisplayTable:
    """Return the confusion matrix of the operators' actions against the agent's.

    Columns are headed by the numbers of the rows, since tools' names are too long.
    """
    actions = _commonest_actions(compared)
    rows: dict[str, Row] = {
        action: {
            "action": f"{number}. {action}",
            "actions": Counter(),
            "other_arguments": Counter(),
        }
        for number, action in enumerate(actions, start=1)
    }
    for cell in compared["confusion"]:
        operator_action, agent_action = (
            action if action in rows else _OTHERS
            for action in (cell["operator_action"], cell["agent_action"])
        )
        for count in ("actions", "other_arguments"):
            rows[operator_action][count][agent_action] += cell[count]
    columns = [
        Column(f"{number}.", partial(_confusion_cell, action))
        for number, action in enumerate(actions, start=1)
    ]
    caption = (
        f"A row is what an operator did, and a column what {compared['version']} did in its place, "
        "numbered alike. In brackets: how many of those had other arguments."
    )
    return DisplayTable(
        "Confusion of actions", (text("operator", "action"), *columns), [*rows.values()], caption
    )


def _commonest_actions(compared: Row) -> list[str]:
    totals: Counter[str] = Counter()
    for cell in compared["confusion"]:
        totals[cell["operator_action"]] += cell["actions"]
        totals[cell["agent_action"]] += cell["actions"]
    actions = [action for action, _ in totals.most_common()]
    return actions if len(actions) <= _MAX_ACTIONS else [*actions[: _MAX_ACTIONS - 1], _OTHERS]


def _confusion_cell(agent_action: str, row: Row) -> str:
    actions, other_arguments = row["actions"][agent_action], row["other_arguments"][agent_action]
    if other_arguments:
        return f"{actions:,} ({other_arguments:,})"
    return whole(actions) if actions else "."


def never_done(compared: Row) -> DisplayTable:
    """Return the tools that the agent chose and no operator ever used."""
    columns = (
        text("tool", "tool"),
        figure("cases", "cases"),
        Column("which", lambda row: case_list(row["examples"], row["cases"], 10), is_text=True),
    )
    return DisplayTable("What no operator ever did", columns, compared["never_done"])

"""The names of the findings that are no assertions."""

import re

# The rules that, unless told otherwise, let the run go on, and then all of them.
WARNING_RULES = ("context_window", "truncated_reply", "filtered_reply", "repeated_across_turns")
RULES = (
    "repeated_call",
    "repeated_text",
    "context_growth",
    "max_steps",
    "max_tokens",
    "max_cost_usd",
    "max_seconds",
    *WARNING_RULES,
)
TRIP_RULES = tuple(rule for rule in RULES if rule not in WARNING_RULES)
SIDE_EFFECT_RULES = ("blocked_connection", "blocked_write", "hosted_tool")
CROSSTALK = "crosstalk"


def check_rule_name(name: str) -> str:
    """For a name that the user gives to an assertion."""
    if not re.fullmatch(r"[\w.-]{1,80}", name):
        raise ValueError(f'the name "{name}" may hold up to 80 letters, digits, _, . and -')
    if name in (*RULES, *SIDE_EFFECT_RULES, CROSSTALK):
        raise ValueError(f'"{name}" is a built-in rule; give your own another name')
    return name

"""A case as JSON that reads well in a review: a line for each message, argument list and result."""

import json
from typing import Any

from shadowloop.records.formats.values import parse_json
from shadowloop.records.suites import Case

_ON_ONE_LINE = ("arguments", "result", "context", "labels", "tolerated")
_AN_ITEM_A_LINE = ("tools", "writes", "order")


def case_text(case: Case) -> str:
    """The split and every criterion are spelt out, since they are what people edit."""
    table = case.model_dump(mode="json", exclude_defaults=True)
    criteria = case.criteria.model_dump(mode="json") | table.get("criteria", {})
    table |= {"split": case.split, "criteria": criteria}
    if case.instructions and "\n" in case.instructions:
        table["instructions"] = case.instructions.split("\n")
    return _laid_out({key: table[key] for key in Case.model_fields if key in table}, "", "") + "\n"


def _laid_out(value: Any, key: str, indent: str) -> str:
    if key == "result" and isinstance(value, str):
        parsed = parse_json(value)
        is_read_back = isinstance(parsed, (dict, list)) and _line(parsed) == value
        return value if is_read_back else _line(value)
    if key in _ON_ONE_LINE or not value or not isinstance(value, (dict, list)):
        return _line(value)
    inner = indent + "  "
    if isinstance(value, dict):
        items = [f"{_line(name)}: {_laid_out(each, name, inner)}" for name, each in value.items()]
    else:
        is_flat = key in _AN_ITEM_A_LINE
        items = [_line(each) if is_flat else _laid_out(each, "", inner) for each in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"


def _line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

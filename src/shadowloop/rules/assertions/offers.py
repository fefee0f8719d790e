"""The tools that a prompt offers."""

from collections.abc import Mapping
from typing import Any

from shadowloop.records.formats.values import fields, items, parse_json
from shadowloop.rules.assertions.remembered import remembered


@remembered
def offered(tools: str) -> Mapping[str, Mapping[str, Any]]:
    """Each definition by its name, or by its type if it is a provider's own and has no name."""
    definitions = map(fields, items(parse_json(tools)))
    return {str(each.get("name") or each.get("type")): each for each in definitions}


@remembered
def offers_hosted_tools(tools: str) -> bool:
    kinds = (each.get("type", "function") for each in offered(tools).values())
    return any(kind not in ("function", "custom") for kind in kinds)

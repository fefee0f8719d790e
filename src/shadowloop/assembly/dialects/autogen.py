"""AutoGen under OpenInference. AutoGen's own spans follow the GenAI conventions."""

from shadowloop.assembly.dialects import openinference
from shadowloop.assembly.dialects.dialect import UNDEFINED_TOOLS, Values
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names


def _refine(span: Span, found: Values) -> Values:
    """It leaves out the tools that an agent offers, so their absence proves nothing."""
    if found.get(names.OPERATION) == "chat" and not found.get(names.TOOL_DEFINITIONS):
        return UNDEFINED_TOOLS
    return {}


AUTOGEN = openinference.for_framework("AutoGen", "autogen_agentchat", _refine)

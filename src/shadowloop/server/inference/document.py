"""Writes what was inferred as a commented `shadowloop.toml`.

A line that begins with `##` explains. One that begins with a single `#` is a suggestion, and works
once that sign is removed. A recorded name is written only through `_string` or `_key`.
"""

import glob
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shadowloop.records.errors import TooLarge, counted
from shadowloop.records.messages import Api
from shadowloop.records.runs import Effect
from shadowloop.server.config.providers import OPENAI, default_provider
from shadowloop.server.config.store import MAX_CONFIG_BYTES
from shadowloop.server.inference.arguments import (
    ArgumentChoice,
    prose_arguments,
    unordered_arguments,
)
from shadowloop.server.inference.effects import Classification, classify
from shadowloop.server.inference.errors import ErrorPattern, infer_error_pattern, mark_errors
from shadowloop.server.inference.ordering import OrderRule, order_rules
from shadowloop.server.inference.traffic import Traffic, is_fit_to_write

_EXAMPLE_MODEL = "gpt-5.4-mini"
_OPENAI_MODEL = re.compile(r"(?:ft:)?(?:gpt-(?!oss)|chatgpt-|o\d)")
# These names hold an account's number or an organisation's name.
_PRIVATE_MODEL = re.compile(r"arn:|ft:|projects/|accounts/|/|\w+://")
_HEADER = """\
## Written by `shadowloop init`. Edit it freely: settings apply to stored runs too.
## A line that begins with one # is a suggestion. Remove the # to use it.
"""


@dataclass(frozen=True)
class AgentSettings:
    """What was inferred for one agent."""

    agent: str
    conversations: int
    tools: Mapping[str, Classification]
    unnamed_tools: int
    """How many tools have a name that is not fit to write. They stay writes."""
    errors: ErrorPattern
    prose: Sequence[ArgumentChoice]
    unordered: Sequence[ArgumentChoice]
    order: Sequence[OrderRule]
    model: str | None
    api: Api | None

    @classmethod
    def infer(cls, traffic: Traffic) -> "AgentSettings":
        """Return the settings that a sample of traffic supports."""
        tools = [tool for tool in traffic.tools.values() if is_fit_to_write(tool.name)]
        classified = {tool.name: classify(tool) for tool in tools}
        effects = {name: found.effect for name, found in classified.items()}
        reads = {name for name in effects if effects[name] == "read"}
        errors = infer_error_pattern(traffic, reads)
        if errors.pattern:
            mark_errors(traffic, errors.pattern)
        return cls(
            agent=traffic.agent,
            conversations=len(traffic.conversations),
            tools=classified,
            unnamed_tools=len(traffic.tools) - len(tools),
            errors=errors,
            prose=[found for tool in tools for found in prose_arguments(tool, effects[tool.name])],
            unordered=[found for tool in tools for found in unordered_arguments(tool)],
            order=list(order_rules(traffic, effects)),
            model=traffic.model,
            api=traffic.api,
        )

    def tools_with(self, effect: Effect) -> dict[str, Classification]:
        """Return the tools that have this effect."""
        return {name: found for name, found in self.tools.items() if found.effect == effect}


def write_document(agents: Sequence[AgentSettings], example_agent: str = "") -> str:
    """Return the text of a configuration. With no agents, it is an example to fill in."""
    blocks = [block for agent in agents for block in _agent_blocks(agent)]
    texts = ("\n".join(block) for block in blocks or _example_blocks(example_agent))
    document = "\n".join([_HEADER, *(f"{text}\n" for text in texts if text)])
    if len(document) > MAX_CONFIG_BYTES:
        raise TooLarge("the settings are too long for one file; give one agent with --agent")
    return document


def _agent_blocks(settings: AgentSettings) -> Iterator[Iterable[str]]:
    table = f"agents.{_key(settings.agent)}"
    yield [f"## From a sample of {counted(settings.conversations, 'conversation')}.", f"[{table}]"]
    if settings.tools:
        yield _reads(settings)
    if handoffs := settings.tools_with("handoff"):
        yield [
            "## Tools that hand the conversation to a person or to another agent.",
            *_list("handoff_tools", [(name, tool.reason, True) for name, tool in handoffs.items()]),
        ]
    yield _writes(settings)
    yield _errors(settings.errors)
    if settings.prose:
        yield [
            *_comment(
                "Arguments that are prose. One that is listed is not compared at all. A suggested "
                "one is compared by meaning, so list it only if its words cannot do harm."
            ),
            *_list("ignore_arguments", settings.prose),
        ]
    if settings.unordered:
        yield [
            "## Lists whose order does not matter.",
            *_list("unordered_arguments", settings.unordered),
        ]
    for rule in settings.order:
        yield _order(table, rule)
    yield _candidate(table, settings.model, settings.api)


def _reads(settings: AgentSettings) -> Iterator[str]:
    entries = [(name, tool.reason, True) for name, tool in settings.tools_with("read").items()]
    entries += [
        (name, f"unsure: {tool.reason}", False)
        for name, tool in settings.tools.items()
        if tool.is_unsure
    ]
    yield from _comment(
        "Tools that only read. Check this list: the gate is strictest about writes, and every tool "
        "that is not listed is a write."
    )
    yield from _list("read_tools", entries)


def _writes(settings: AgentSettings) -> Iterator[str]:
    writes = {
        name: tool for name, tool in settings.tools_with("write").items() if not tool.is_unsure
    }
    if writes:
        yield "## These are writes, which need no setting:"
        yield from (f"##   {_string(name)}: {tool.reason}" for name, tool in writes.items())
    if settings.unnamed_tools:
        yield from _comment(
            f"Left as writes and not named here: {counted(settings.unnamed_tools, 'tool')} whose "
            "name is very long, or may hold a secret or a personal value."
        )


def _errors(errors: ErrorPattern) -> Iterator[str]:
    results = counted(errors.results, "result")
    if errors.pattern:
        yield from _comment(
            f"What an error looks like. Of {results}, it matches {errors.matched:,} that read as "
            "errors but were not marked as failed, and no good one."
        )
        yield f"error_pattern = {_string(errors.pattern)}"
    if errors.unmatched:
        yield from _comment(
            f"{errors.unmatched:,} of {results} read as errors but do not count as failed, because "
            "a pattern for them would also match good results."
        )
    elif errors.results and not errors.pattern:
        yield f"## No pattern for errors is needed: none of {results} reads as an unmarked error."


def _order(table: str, rule: OrderRule) -> Iterator[str]:
    name = re.sub(r"[^\w.-]", "_", f"{rule.first}_before_{rule.then}", flags=re.ASCII)[:80]
    yield f"## This held in all {rule.conversations:,} sampled conversations with the second tool."
    yield f"# [[{table}.assertions.order]]"
    yield f"# name = {_string(name)}"
    yield f"# first = {_string(glob.escape(rule.first))}"
    yield f"# then = {_string(glob.escape(rule.then))}"
    if rule.same:
        yield f"# same = [{', '.join(map(_string, rule.same))}]"


def _candidate(table: str, model: str | None, api: Api | None) -> Iterator[str]:
    provider = default_provider(None, model or "")
    is_hosted = model is None or provider is not OPENAI or _OPENAI_MODEL.match(model)
    is_shown = model is not None and is_fit_to_write(model) and not _PRIVATE_MODEL.match(model)
    advice = "Put the model to try in place of the recorded one." if is_shown else "Name its model."
    if model is None:
        advice = "No model was recorded, so this is an example."
    if api:
        advice += f" The agent uses the {api} API."
    if is_hosted:
        advice += f" It is asked at {provider.name}, with the key in {provider.key_variables[0]}."
    else:
        advice += " Give the address of its endpoint, and name its key's variable in api_key_env."
    yield from _comment(f"A candidate to fill in. {advice}")
    yield f"# [{table}.candidates.next]"
    placeholder = _EXAMPLE_MODEL if is_hosted and provider is OPENAI else "MODEL"
    yield f"# model = {_string(model if model and is_shown else placeholder)}"
    if is_hosted and not is_shown and provider is not OPENAI:
        yield f'# api = "{provider.apis[0]}"'
    if not is_hosted:
        yield '# base_url = "http://localhost:8000/v1"'
    yield "# budget_usd_per_day = 20"


def _example_blocks(agent: str) -> Iterator[Iterable[str]]:
    yield [
        *_comment(
            "There were no runs to learn from, so these are examples. They apply to every agent. "
            "Once runs are stored, `shadowloop init --output -` prints settings that fit them."
        ),
        '[agents."*"]',
    ]
    yield [
        "## Tools that only read. Every tool that is not listed is a write.",
        '# read_tools = ["get_order", "search_*"]',
    ]
    yield ["## Tools that hand the conversation over.", '# handoff_tools = ["transfer_to_human"]']
    yield ["## What an error looks like in a tool's result.", "# error_pattern = '^Error:'"]
    yield _candidate(f"agents.{_key(agent if is_fit_to_write(agent) else 'support')}", None, None)


def _list(key: str, entries: Iterable[tuple[str, str, bool]]) -> Iterator[str]:
    """Yield a list of globs that each match one name. An entry that is not applied is a comment."""
    yield f"{key} = ["
    for name, reason, is_applied in entries:
        yield f"    {'' if is_applied else '# '}{_string(glob.escape(name))},  ## {reason}"
    yield "]"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="## ", subsequent_indent="## ")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _string(name)


def _string(text: str) -> str:
    """Return a TOML string that is one line of printable characters, and so fits a comment too."""
    if "\\" in text and "'" not in text and text.isprintable():
        return f"'{text}'"
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    printable = (char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)
    return '"' + "".join(printable) + '"'

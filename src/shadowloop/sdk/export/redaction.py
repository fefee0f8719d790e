"""What is taken out of a span before it is exported: secrets, or all content."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, Status

from shadowloop.records import attributes
from shadowloop.records.settings import read_switch
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.masking.names import VALUE_ENDINGS, FieldRole, paired_role, roles_in_mapping
from shadowloop.rules.masking.structures import item_roles
from shadowloop.sdk.errors import warn_once

_MAX_CACHED_LENGTH = 100  # Later spans are likely to repeat a value this short.

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# The GenAI conventions' modes, by whether they allow content in spans.
_CAPTURE_MODES = {
    "span_only": True,
    "span_and_event": True,
    "event_only": False,
    "no_content": False,
}

_OWN_CONTENT = frozenset(
    {attributes.CONTEXT, attributes.PARAMETERS, attributes.EXTRAS, attributes.FEEDBACK_COMMENT}
)
# Every instrumentation has its own names for prompts and results, so this lists what may stay.
_METADATA = frozenset(
    {
        *(attributes.OPERATION, attributes.PROVIDER, attributes.AGENT_NAME, attributes.TOOL_NAME),
        *(attributes.REQUEST_MODEL, attributes.RESPONSE_MODEL, attributes.REQUEST_STREAM),
        *(attributes.FINISH_REASONS, attributes.TIME_TO_FIRST_CHUNK, attributes.OUTPUT_TYPE),
        *(attributes.ERROR_TYPE, "exception.type", *attributes.USERS),
        *attributes.REQUEST_PARAMETERS.values(),
        *("gen_ai.system", "gen_ai.is_streaming", "gen_ai.tool.type", "gen_ai.tool.status"),
        *("openinference.span.kind", "agent.name", "tool.name", "embedding.model_name"),
        *("llm.model_name", "llm.provider", "llm.system", "llm.finish_reason", "llm.request.type"),
        *("traceloop.span.kind", "traceloop.entity.name", "traceloop.workflow.name"),
        *("traceloop.association.properties.langgraph_node", "logfire.span_type"),
        *("openai.response.service_tier", "gen_ai.openai.response.service_tier"),
        *("llm.cost.total", "operation.cost", "gen_ai.cost.total_cost", "litellm.cost.total"),
        *("mlflow.spanType", "mlflow.spanFunctionName", "mlflow.chat.tokenUsage"),
        *("mlflow.llm.model", "mlflow.llm.provider", "mlflow.message.format"),
        *("openai.api.type", "pydantic_ai.tool.deferral.name"),
        *("langsmith.span.kind", "langsmith.metadata.usage_metadata", "langfuse.release"),
        *("langfuse.trace.name", "langfuse.internal.is_app_root", "langfuse.internal.as_root"),
        *(f"langfuse.observation.{name}" for name in ("type", "level", "model.name")),
        *(f"langfuse.observation.{name}_details" for name in ("usage", "cost")),
        *(
            f"{prefix}.metadata.{name}"
            for prefix in ("langsmith", "langfuse.observation")
            for name in ("langgraph_node", "lc_agent_name", "ls_integration", "ls_provider")
        ),
        *("http.method", "http.request.method", "http.route", "server.address", "server.port"),
        *("http.status_code", "http.response.status_code", "rpc.system", "rpc.method"),
        *("db.system", "db.system.name", "db.operation.name", "messaging.system"),
    }
) - {attributes.REQUEST_PARAMETERS["stop"]}
_TOKEN_COUNT = re.compile(r"(gen_ai|llm)\.(usage|token_count)\.")
_IDENTIFIER = re.compile(r"(^|[._])(id|version)$")
# Some instrumentation spreads a message or a call's arguments over many attributes.
_INSIDE_CONTENT = re.compile(
    r"arg|param|input|output|result|message|prompt|completion|content|document|body|\.\d+\."
)
_COMMAND_LINE = ("process.command_args", "process.command_line")


def captures_content(argument: object = None) -> bool:
    """Return what `capture_content`, or else the variable, asks for. If in doubt, return False."""
    source, value = "capture_content", argument
    if argument is None:
        source, value = _CAPTURE_VARIABLE, os.environ.get(_CAPTURE_VARIABLE, "").strip() or True
    choice = _CAPTURE_MODES.get(str(value).strip().lower(), read_switch(value))
    if choice is None:
        warn_once(
            "%s must be true or false (found %r), so shadowloop records no content.", source, value
        )
    return bool(choice)


def masked_spans(spans: Sequence[ReadableSpan], masker: Masker) -> Iterator[ReadableSpan]:
    """Yield a copy of each span, with the sensitive values masked in all its parts."""
    resources: dict[int, Resource] = {}  # Keyed by identity, since hashing one is slow.
    for span in spans:
        resource = span.resource
        if id(resource) not in resources:
            # A process's command line is among a resource's attributes.
            resources[id(resource)] = Resource(
                masked_attributes(resource.attributes, masker), resource.schema_url
            )
        yield _MaskedSpan(span, resources[id(resource)], masker)


def without_content(span: ReadableSpan) -> ReadableSpan:
    """Return a copy with the span's name, times, ids, counts and types of error, and no more."""
    kept = _metadata(span.attributes)
    error_type = kept.get(attributes.ERROR_TYPE) if span.status.description else None
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=_without_command_line(span.resource),
        attributes=kept,
        events=[
            Event(event.name, _metadata(event.attributes), event.timestamp)
            for event in span.events
            if event.name == "exception"
        ],
        links=[Link(link.context) for link in span.links],
        kind=span.kind,
        status=Status(span.status.status_code, error_type and str(error_type)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def masked_attributes(values: Mapping[str, Any] | None, masker: Masker) -> dict[str, Any]:
    """Return a copy of the attributes with the sensitive values masked."""
    masked = {}
    for name, value in (values or {}).items():
        if values and name.endswith(VALUE_ENDINGS):
            masked[name] = _masked(name, value, masker, paired_role(name, values.get))
        elif type(value) is int or (type(value) is str and len(value) <= _MAX_CACHED_LENGTH):
            masked[name] = _masked_cached(name, value, masker)
        else:
            masked[name] = _masked(name, value, masker)
    return masked


def plain_attributes(span: ReadableSpan) -> dict[str, Any]:
    """Return the attributes as a dict, which is much quicker to read than the span's mapping."""
    proxy: Any = span.attributes
    values: dict[str, Any] = proxy.copy()
    return values


class _MaskedSpan(ReadableSpan):
    """A masked copy of a span.

    It keeps the counts of what the original dropped, which decide whether it can be mirrored.
    """

    def __init__(self, span: ReadableSpan, resource: Resource, masker: Masker) -> None:
        status = span.status
        if status.description:
            status = Status(status.status_code, masker.text(status.description))
        super().__init__(
            name=masker.text(span.name),
            context=span.context,
            parent=span.parent,
            resource=resource,
            attributes=masked_attributes(plain_attributes(span), masker),
            events=[
                Event(
                    masker.text(event.name),
                    masked_attributes(event.attributes, masker),
                    event.timestamp,
                )
                for event in span.events
            ],
            links=[
                Link(link.context, masked_attributes(link.attributes, masker))
                for link in span.links
            ],
            kind=span.kind,
            status=status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )
        self._dropped_counts = span.dropped_attributes, span.dropped_events, span.dropped_links

    @property
    def dropped_attributes(self) -> int:
        return self._dropped_counts[0]

    @property
    def dropped_events(self) -> int:
        return self._dropped_counts[1]

    @property
    def dropped_links(self) -> int:
        return self._dropped_counts[2]


def _masked(name: str, value: object, masker: Masker, role: FieldRole | None = None) -> object:
    if isinstance(value, str):
        return masker.attribute(name, value, role)
    role = masker.role(name) if role is None else role
    if type(value) is int and value.bit_length() < 64:
        return masker.integer(value, role) or value
    if isinstance(value, (list, tuple)):
        roles = item_roles(role, name, _texts(value))
        return tuple(map(_masked, repeat(""), value, repeat(masker), roles))
    if isinstance(value, Mapping):
        keys = list(map(str, value))
        roles = roles_in_mapping(role, keys, _texts(value.values()))
        return dict(
            zip(value, map(_masked, keys, value.values(), repeat(masker), roles), strict=True)
        )
    return value


_masked_cached = functools.lru_cache(maxsize=1024)(_masked)


def _texts(values: Iterable[object]) -> list[str | None]:
    return [value if isinstance(value, str) else None for value in values]


def _metadata(values: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (values or {}).items() if _is_metadata(name)}


@functools.lru_cache(maxsize=1024)
def _is_metadata(name: str) -> bool:
    if name.startswith("shadowloop."):
        return name not in _OWN_CONTENT
    if name in _METADATA or _TOKEN_COUNT.match(name):
        return True
    return bool(_IDENTIFIER.search(name)) and not _INSIDE_CONTENT.search(name)


def _without_command_line(resource: Resource) -> Resource:
    """Return the resource without the command line, which often holds an agent's prompt."""
    values = resource.attributes
    if not any(name in values for name in _COMMAND_LINE):
        return resource
    kept = {name: value for name, value in values.items() if name not in _COMMAND_LINE}
    return Resource(kept, resource.schema_url)

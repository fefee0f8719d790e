"""The OpenTelemetry GenAI conventions, into which every other dialect is translated."""

from collections.abc import Mapping
from typing import Any, get_args

from shadowloop.formats.usage import parse_usd, read_usage, with_searches
from shadowloop.formats.values import count, fields, identifier, items, json_text, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.faults import KINDS
from shadowloop.records.limits import LIMIT_NAMES, Limits
from shadowloop.records.messages import UNFINISHED, Usage
from shadowloop.records.runs import RAISED, TEXT, Effect, Finding, Status
from shadowloop.rules.prices import PriceList
from shadowloop.server.normalize.dialects.base import FRAGMENT, GUESSED, IMPLIED, Dialect
from shadowloop.server.normalize.dialects.genai_content import (
    PromptReader,
    from_events,
    read_decision,
    read_link,
)
from shadowloop.server.normalize.spans import (
    OWN_DIALECT,
    AgentSpan,
    ModelSpan,
    NormalizedSpan,
    SideCallSpan,
    SpanDetail,
    StepSpan,
    StoredSpan,
    ToolSpan,
)

_EFFECTS = get_args(Effect)
_STATUSES = get_args(Status)

OWN_SDK = Dialect(
    name=OWN_DIALECT,
    recognises=lambda span: span.scope == "shadowloop" or names.RUN_SPAN in span.attributes,
    translate=lambda span: {},
    content_setting="leave capture_content on, and pass the messages to the wrapped model",
)
CONVENTIONS = Dialect(
    name="GenAI conventions",
    recognises=lambda span: names.OPERATION in span.attributes,
    translate=from_events,
    content_setting="set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only",
)


def normalize(
    span: StoredSpan,
    received_ns: int,
    dialect: str | None,
    prompts: PromptReader,
    prices: PriceList,
) -> NormalizedSpan:
    """Return the normalized form of a span that is already in the GenAI conventions."""
    values = span.attributes
    detail = _detail(span, received_ns, prompts, prices)
    status: Any = values.get(names.STATUS)
    if status not in _STATUSES:
        # A provider can fail inside an answer of 200, and its client then raises nothing.
        was_cut = isinstance(detail, ModelSpan) and detail.finish_reason == UNFINISHED
        status = "error" if span.failed or values.get(names.ERROR_TYPE) or was_cut else "ok"
    error = span.status_message or text(values.get(names.ERROR_TYPE)) or status
    named_in_span = _subject(span) if isinstance(detail, AgentSpan) else None
    return NormalizedSpan(
        span_id=span.span_id,
        parent_id=span.parent_id,
        start_ns=span.start_ns,
        end_ns=span.end_ns,
        received_ns=received_ns,
        is_entry=span.is_entry,
        status=status,
        error=None if status == "ok" else error,
        dialect=dialect,
        scope=span.scope,
        service=identifier(
            span.resource.get(names.IMPORTED_AGENT, span.resource.get("service.name"))
        )
        or "unknown_service",
        service_version=identifier(span.resource.get("service.version")),
        agent=identifier(values.get(names.AGENT_NAME)) or named_in_span,
        version=identifier(values.get(names.AGENT_VERSION)),
        conversation=identifier(values.get(names.CONVERSATION) or values.get("session.id")),
        run_span=text(values.get(names.RUN_SPAN)),
        step=count(values.get(names.STEP)),
        detail=detail,
        sender=span.sender,
        fragment=values.get(FRAGMENT),
    )


def _detail(
    span: StoredSpan, received_ns: int, prompts: PromptReader, prices: PriceList
) -> SpanDetail | None:
    values = span.attributes
    operation = values.get(names.OPERATION)
    if operation in names.MODEL_OPERATIONS:
        return _model(span, received_ns, prompts, prices)
    if operation == "embeddings" and (usage := read_usage(values)):
        return SideCallSpan(_cost(span, usage, received_ns, prices))
    if operation == "image_generation" and not span.failed:
        return SideCallSpan(_image_cost(span, received_ns, prices))
    if operation == "execute_tool":
        return _tool(span)
    if operation == "invoke_agent":
        return _agent(values)
    return StepSpan() if names.STEP in values else None


def _subject(span: StoredSpan) -> str | None:
    """Return the agent or the tool in a span's name, which is `<operation> <agent or tool>`."""
    operation, _, subject = span.name.partition(" ")
    return subject if subject and operation == span.attributes.get(names.OPERATION) else None


def _agent(values: Mapping[str, Any]) -> AgentSpan:
    success = values.get(names.SUCCESS)
    labels = fields(parse_json(values.get(names.LABELS)))
    effects = fields(parse_json(values.get(names.DECLARED_EFFECTS)))
    hints = fields(parse_json(values.get(names.READ_ONLY_HINTS)))
    return AgentSpan(
        is_implied=IMPLIED in values,
        is_guessed=GUESSED in values,
        is_attached=values.get(names.ATTACHED) is True,
        context=text(values.get(names.CONTEXT)),
        case=identifier(values.get(names.CASE)),
        trial=count(values.get(names.TRIAL)),
        success=success if isinstance(success, bool) else None,
        labels={name: value for name, value in labels.items() if isinstance(value, str)},
        declared_effects={tool: effect for tool, effect in effects.items() if effect in _EFFECTS},
        read_only_hints={tool: hint for tool, hint in hints.items() if isinstance(hint, bool)},
        tools=json_text(tools) if (tools := values.get(names.TOOL_DEFINITIONS)) else None,
        step_count=count(values.get(names.STEP_COUNT)),
        limits=_limits(fields(parse_json(values.get(names.LIMITS)))),
        trip=_finding(parse_json(values.get(names.TRIP))),
        warnings=_findings(values.get(names.WARNINGS)),
        blocked=_findings(values.get(names.BLOCKED)),
    )


def _finding(raw: object) -> Finding | None:
    found = fields(raw)
    rule, detail = text(found.get("rule")), text(found.get("detail"))
    is_assertion = found.get("is_assertion") is True
    step, only_warns = count(found.get("step")), found.get("only_warns") is True
    return Finding(step, rule, detail or "", is_assertion, only_warns=only_warns) if rule else None


def _findings(raw: object) -> tuple[Finding, ...]:
    return tuple(filter(None, map(_finding, items(parse_json(raw)))))


def _limits(raw: Mapping[str, Any]) -> Limits | None:
    """Return the breaker's limits, without any from a newer SDK that this release does not know."""
    try:
        return Limits(**{name: raw[name] for name in LIMIT_NAMES if name in raw}) if raw else None
    except (TypeError, ValueError):
        return None


def _model(
    span: StoredSpan, received_ns: int, prompts: PromptReader, prices: PriceList
) -> ModelSpan:
    values = span.attributes
    decision = read_decision(values.get(names.OUTPUT_MESSAGES))
    usage = with_searches(read_usage(values), decision)
    first_chunk_s = values.get(names.TIME_TO_FIRST_CHUNK)
    context, prompt = prompts.read(span)
    return ModelSpan(
        model=text(values.get(names.REQUEST_MODEL) or values.get(names.RESPONSE_MODEL)),
        usage=usage,
        cost_usd=_cost(span, usage if usage and usage.is_billable else None, received_ns, prices),
        finish_reason=text(next(iter(items(values.get(names.FINISH_REASONS))), None)),
        first_chunk_s=first_chunk_s if isinstance(first_chunk_s, float) else None,
        decision=decision,
        context=context,
        prompt=prompt,
        node=text(values.get(names.NODE)),
        link=read_link(values),
        response_id=text(values.get(names.RESPONSE_ID)),
    )


def _cost(
    span: StoredSpan,
    usage: Usage | None,
    received_ns: int,
    prices: PriceList,
    *,
    of_image: bool = False,
) -> float | None:
    values = span.attributes
    models = text(values.get(names.RESPONSE_MODEL)), text(values.get(names.REQUEST_MODEL))
    provider = text(values.get(names.PROVIDER) or values.get("gen_ai.system"))
    usd = prices.cost_usd(
        usage, *models, time_ns=span.start_ns or received_ns, provider=provider, of_image=of_image
    )
    # Tools estimate 0 for a model whose price they do not know.
    return (parse_usd(values.get(names.ESTIMATED_COST)) or None) if usd is None else usd


def _image_cost(span: StoredSpan, received_ns: int, prices: PriceList) -> float | None:
    """Return the cost of generating an image, or None if its tokens were not reported.

    Without the image's tokens only the prompt could be priced, which is not the call's cost.
    """
    usage = read_usage(span.attributes)
    if usage is None or not usage.output_tokens:
        return usage.stated_usd if usage else None
    return _cost(span, usage, received_ns, prices, of_image=True)


def _tool(span: StoredSpan) -> ToolSpan:
    values = span.attributes
    arguments, result = values.get(names.TOOL_ARGUMENTS), values.get(names.TOOL_RESULT)
    effect, fault = values.get(names.EFFECT), values.get(names.FAULT)
    return ToolSpan(
        tool=identifier(values.get(names.TOOL_NAME)) or _subject(span) or span.name,
        call_id=identifier(values.get(names.TOOL_CALL_ID)),
        arguments=None if arguments is None else json_text(arguments),
        result=None if result is None else json_text(result),
        effect=effect if effect in _EFFECTS else None,
        result_type=_result_type(span),
        fault=fault if fault in KINDS else None,
    )


def _result_type(span: StoredSpan) -> str | None:
    values = span.attributes
    if span.failed or names.ERROR_TYPE in values:
        return f"{RAISED}{text(values.get(names.ERROR_TYPE)) or ''}"
    return text(values.get(names.RESULT_TYPE)) or (TEXT if names.RUN_SPAN in values else None)

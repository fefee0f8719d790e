"""Langfuse's exports: a trace's download, the API's listings, and batch and blob exports.

Each observation becomes the span that the Langfuse SDK would have sent for it.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from shadowloop.formats.values import fields, items, json_text, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.errors import InputError
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.files.otlp_spans import (
    Json,
    otlp_document,
    otlp_span,
    records,
    time_ns,
)

_PREFIX = "langfuse.observation."
_WRAPPERS = ("data", "traces")
_KEPT_OF_A_RESOURCE = ("service.name", "service.version", "langfuse.release")
# Langfuse stores another instrumentation's attributes as text. These were numbers or lists.
_TYPED = (*names.REQUEST_PARAMETERS.values(), names.FINISH_REASONS, "ai.prompt.tools")

_SPAN_KINDS = ("openinference.span.kind", "langsmith.span.kind")
_COUNTS = re.compile("usage|token_count")

_WHICH_EXPORT = (
    "export the Observations table with all its types, or observations_v2 from blob storage, "
    "or GET /api/public/v2/observations with fields=core,basic,io,metadata,model,usage,"
    "trace_context"
)


def _recognizes(value: Mapping[str, Any]) -> bool:
    listed = (entry for key in _WRAPPERS for entry in items(value.get(key))[:1])
    record = _any_case(next(listed, value))
    return _is_observation(record) or _is_trace(record)


def _is_observation(record: Mapping[str, Any]) -> bool:
    return {"id", "traceid", "type", "starttime"}.issubset(record)


def _is_trace(record: Mapping[str, Any]) -> bool:
    listed = items(record.get("observations") or fields(record.get("trace")).get("observations"))
    if any({"type", "starttime"}.issubset(_any_case(first)) for first in listed[:1]):
        return True
    is_row = {"id", "timestamp"}.issubset(trace := _any_case(record.get("trace")) or record)
    return is_row and not {"htmlpath", "bookmarked", "observations"}.isdisjoint({*trace, *record})


def _read(values: Iterator[Located]) -> Iterator[Located]:
    first, has_calls = "", False
    for located in records(values, *_WRAPPERS):
        first = first or located.location
        with located.naming_errors():
            for observation, trace in _observations(located.value):
                is_root = not observation.get("parentobservationid")
                has_calls = has_calls or not is_root or _kind(observation) != "span"
                yield Located(located.location, _document(observation, trace))
    if not has_calls:
        raise InputError(
            f"{first}: these Langfuse traces come without their model and tool calls; "
            f"{_WHICH_EXPORT}"
        )


def _observations(value: Json) -> Iterator[tuple[Json, Json]]:
    """Yield each observation in a record, with what the record says of its trace."""
    record = _any_case(value)
    if _is_observation(record):
        if _kind(record) == "generation" and not {"input", "output"}.issubset(record):
            raise InputError(f"this generation comes without its input and output; {_WHICH_EXPORT}")
        yield record, {}
        return
    trace = _any_case(record.get("trace")) or record
    listed = parse_json(record.get("observations") or trace.get("observations"))
    if not _is_trace(record) and listed != []:
        raise InputError("this is neither a Langfuse observation nor a trace")
    if not all(map(fields, items(listed))):
        raise InputError(f"this Langfuse trace has only its observations' ids; {_WHICH_EXPORT}")
    for observation in items(listed):
        yield _any_case(observation), trace


def _any_case(record: object) -> Json:
    """Return a record by its names in lower case. Each export has its own spelling."""
    return {name.replace("_", "").lower(): value for name, value in fields(record).items()}


def _kind(observation: Json) -> str:
    return (text(observation.get("type")) or "span").lower()


def _document(observation: Json, trace: Json) -> Json:
    def get(*keys: str) -> Any:
        return next((found for key in keys if (found := _stored(observation.get(key)))), None)

    metadata = dict(fields(parse_json(get("metadata"))))
    own, resource, scope = (
        _take(metadata, name) for name in ("attributes", "resourceAttributes", "scope")
    )
    given, returned = (_stored(observation.get(key)) for key in ("input", "output"))
    first_chunk_ns = time_ns(observation.get("completionstarttime"))
    # Where such a span had no counts, Langfuse has counted the tokens of whatever text it holds.
    is_guessed = any(kind in own for kind in _SPAN_KINDS) and not (
        any(map(_COUNTS.search, own)) or fields(parse_json(get("providedusagedetails")))
    )
    estimate = fields(parse_json(get("costdetails"))).get("total")
    estimate = estimate or get("totalcost", "calculatedtotalcost")
    recorded = {
        "type": _kind(observation),
        "level": get("level"),
        "status_message": get("statusmessage"),
        "input": None if given is None else json_text(given),
        "output": None if returned is None else json_text(returned),
        "model.name": get("model", "providedmodelname"),
        "model.parameters": get("modelparameters"),
        "usage_details": None if is_guessed else _usage(observation),
        "cost_details": get("providedcostdetails"),
        "completion_start_time": datetime.fromtimestamp(first_chunk_ns / 1e9, UTC).isoformat()
        if 0 < first_chunk_ns < 2**63
        else None,
        **{f"metadata.{name}": value for name, value in metadata.items()},
    }
    about_the_trace = {
        "user.id": get("userid") or trace.get("userid"),
        "session.id": get("sessionid") or trace.get("sessionid"),
        "langfuse.trace.name": get("tracename") or trace.get("name"),
        "langfuse.release": get("release") or trace.get("release"),
        "langfuse.version": trace.get("version") or get("version"),
        names.ESTIMATED_COST: None if is_guessed else estimate,
    }
    span = otlp_span(
        trace_id=get("traceid") or trace.get("id"),
        span_id=get("id"),
        parent_id=get("parentobservationid"),
        name=observation.get("name"),
        start=get("starttime"),
        end=get("endtime"),
        attributes=_restored(own, given, returned)
        | {_PREFIX + name: value for name, value in recorded.items()}
        | {name: value for name, value in about_the_trace.items() if value},
        error=(text(get("statusmessage")) or "") if get("level") == "ERROR" else None,
        is_final=True,
    )
    kept = {name: resource.get(name) for name in _KEPT_OF_A_RESOURCE}
    return otlp_document([span], kept, text(scope.get("name")) or "langfuse-sdk")


def _stored(value: Any) -> Any:
    """Return a field's value. Some exports write None as "", or encode JSON text once more."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):
        return parse_json(value) or value
    return None if value in ("", "null") else value


def _take(metadata: Json, name: str) -> Json:
    """Remove an object from the metadata and return it. Some exports spread it over many keys."""
    taken = dict(fields(parse_json(metadata.pop(name, None))))
    for key in [key for key in metadata if key.startswith(f"{name}.")]:
        taken[key.removeprefix(f"{name}.")] = metadata.pop(key)
    return taken


def _usage(observation: Json) -> Mapping[str, Any] | None:
    """Return the token counts, from the fields of whichever release made the export."""
    older = fields(parse_json(observation.get("usage")))
    if counts := fields(parse_json(observation.get("usagedetails"))):
        return counts
    if older.get("unit") not in (None, "TOKENS"):
        return None
    counts = {
        "input": older.get("input") or observation.get("prompttokens"),
        "output": older.get("output") or observation.get("completiontokens"),
    }
    return counts if any(counts.values()) else None


def _restored(attributes: Json, given: object, returned: object) -> Json:
    """Return another instrumentation's attributes, with the content that Langfuse took out."""
    restored = {
        name: parse_json(value) if name in _TYPED and parse_json(value) is not None else value
        for name, value in attributes.items()
    }
    content: Json = {}
    if "openinference.span.kind" in restored:
        content = {"input.value": given, "output.value": returned}
    elif "ai.toolCall.name" in restored:
        content = {"ai.toolCall.args": given, "ai.toolCall.result": returned}
    elif "ai.operationId" in restored:
        reply = parse_json(returned)
        calls = parse_json(fields(reply).get("tool_calls")) or reply
        has_calls = any("toolCallId" in fields(call) for call in items(calls))
        is_message = set(fields(reply)) == {"role", "content", "tool_calls"}
        content = {
            "ai.response.toolCalls": calls if has_calls else None,
            "ai.response.text": reply["content"] if is_message else None if has_calls else returned,
        }
    return {name: json_text(value) for name, value in content.items() if value} | restored


LANGFUSE = FileFormat("Langfuse traces or observations", _recognizes, _read, in_csv=True)

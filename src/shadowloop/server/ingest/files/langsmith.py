"""LangSmith's runs, as its SDK, its API, its command line and its bulk export give them.

Each run becomes the span that the LangSmith SDK would have sent for it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.formats.values import count, fields, items, json_text, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.errors import InputError
from shadowloop.server.facts.fact import LANGSMITH_EXPORT
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.files.otlp_spans import Json, otlp_document, otlp_span, records

_WRAPPERS = ("runs", "items", "traces")
_WHICH_EXPORT = (
    "export all of a project's runs with all their fields, as client.list_runs(project_name=...) "
    "and a bulk export do"
)


def _recognizes(value: Mapping[str, Any]) -> bool:
    while listed := next((value[key] for key in _WRAPPERS if items(value.get(key))), None):
        value = fields(listed[0])
    return "run_type" in value and ("id" in value or "run_id" in value)


def _read(values: Iterator[Located]) -> Iterator[Located]:
    first, has_calls = "", False
    for located in _with_updates(records(values, *_WRAPPERS)):
        first = first or located.location
        with located.naming_errors():
            for run in _with_descendants(located.value):
                has_calls = has_calls or bool(run["parent_run_id"]) or run["run_type"] != "chain"
                # A later export brings it when it has ended, and would not replace this one.
                if run.get("status") not in ("pending", "running"):
                    yield Located(located.location, _document(run))
    if not has_calls:
        raise InputError(
            f"{first}: these LangSmith runs come without their child runs; {_WHICH_EXPORT}"
        )


def _with_updates(runs: Iterator[Located]) -> Iterator[Located]:
    """Yield whole runs. The SDK saves a run as a "post" at its start and a "patch" at its end."""
    started: dict[str, Located] = {}
    for located in runs:
        run, run_id = located.value, str(located.value.get("id"))
        if run.get("operation") == "post" and not run.get("end_time"):
            started[run_id] = located
        elif run.get("operation") == "patch" and (post := started.pop(run_id, None)):
            updates = {name: value for name, value in run.items() if value is not None}
            yield Located(post.location, post.value | updates)
        else:
            yield located
    yield from started.values()


def _with_descendants(top: Json) -> Iterator[Json]:
    """Yield a run and those nested in it, each with its own, its parent's and its trace's id."""
    waiting: list[tuple[Mapping[str, Any], Mapping[str, Any]]] = [(top, {})]
    while waiting:
        given, parent = waiting.pop()
        if not (kind := text(given.get("run_type"))):
            raise InputError('a LangSmith run has no "run_type"')
        run_id = given.get("id") or given.get("run_id")
        parent_id = given.get("parent_run_id") or parent.get("id")
        # The order begins with the root's start and id.
        root_id = (text(given.get("dotted_order")) or "").partition(".")[0].partition("Z")[2]
        trace_id = given.get("trace_id") or parent.get("trace_id") or root_id
        if parent_id and not trace_id:
            raise InputError(f'a LangSmith run has a parent but no "trace_id"; {_WHICH_EXPORT}')
        ids = {"id": run_id, "parent_run_id": parent_id, "trace_id": trace_id or run_id}
        yield (run := {**given, **ids, "run_type": kind.lower()})
        waiting += ((fields(child), run) for child in items(given.get("child_runs")))


def _document(run: Json) -> Json:
    extra, is_model = fields(parse_json(run.get("extra"))), run["run_type"] == "llm"
    if is_model and run.get("inputs") is None:
        raise InputError(f"this LangSmith run comes without its inputs; {_WHICH_EXPORT}")
    if is_model and "extra" not in run and items(next(iter(_messages(run)), None)):
        raise InputError(
            f'this LangSmith run comes without "extra", which holds its tools; {_WHICH_EXPORT}'
        )
    metadata = {
        "thread_id": run.get("thread_id"),
        "ls_run_status": run.get("status") if run.get("status") == "interrupted" else None,
        **fields(extra.get("metadata") or run.get("custom_metadata") or run.get("metadata")),
    }
    if settings := extra.get("invocation_params"):
        metadata["ls_invocation_params"] = settings
    attributes = {
        "langsmith.span.kind": run["run_type"],
        names.TOOL_CALL_ID: extra.get("tool_call_id"),
        "gen_ai.prompt": run.get("inputs") and json_text(run["inputs"]),
        "gen_ai.completion": run.get("outputs") and json_text(run["outputs"]),
        **{f"langsmith.metadata.{name}": value for name, value in metadata.items()},
    }
    # A chain's counts are the sums of its children's, and 0 stands for unknown.
    if run["run_type"] in ("llm", "embedding") and count(run.get("prompt_tokens")):
        attributes[names.INPUT_TOKENS] = run["prompt_tokens"]
        attributes[names.OUTPUT_TOKENS] = run.get("completion_tokens")
        attributes[names.ESTIMATED_COST] = run.get("total_cost")
    span = otlp_span(
        trace_id=run["trace_id"],
        span_id=run["id"],
        parent_id=run["parent_run_id"],
        name=run.get("name"),
        start=run.get("start_time"),
        end=run.get("end_time"),
        attributes=attributes,
        error=text(run.get("error")) or None,
        is_final=True,
    )
    return otlp_document([span], {}, LANGSMITH_EXPORT)


def _messages(run: Json) -> Any:
    return items(fields(parse_json(run["inputs"])).get("messages"))


LANGSMITH = FileFormat("LangSmith runs", _recognizes, _read, in_csv=True)

"""The codec for `generateContent` of the Gemini API and of Vertex AI.

It reads REST bodies in either spelling, and the arguments and objects of the `google-genai` client.
Messages are in `gemini_contents`, and schemas in `gemini_schemas`.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any
from urllib.parse import quote

from shadowloop.formats.gemini_contents import (
    Json,
    as_contents,
    as_list,
    camel_fields,
    dump_contents,
    dump_name,
    join_chunks,
    parse_contents,
    parse_parts,
)
from shadowloop.formats.gemini_schemas import dump_schema, parse_schema
from shadowloop.formats.requests import OutgoingPrompt, ParsedRequest, parse_extras
from shadowloop.formats.usage import parse_details, parse_tier
from shadowloop.formats.values import count, fields, items, text
from shadowloop.records.messages import UNFINISHED, Message, Part, Reply, Usage

_PARAMETERS = {
    "temperature": "temperature",
    "topP": "top_p",
    "maxOutputTokens": "max_tokens",
    "stopSequences": "stop",
    "seed": "seed",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
}
_BODY_EXTRAS = ("safetySettings", "serviceTier")
_GENERATION_EXTRAS = ("topK", "responseModalities", "mediaResolution", "enableEnhancedCivicAnswers")
_THINKING = "generationConfig.thinkingConfig."
_BUDGET = f"{_THINKING}thinkingBudget"
_MIME_TYPE = "generationConfig.responseMimeType"
_MODE = "toolConfig.functionCallingConfig.mode"
EXTRAS = frozenset(
    {*_BODY_EXTRAS, *(f"generationConfig.{name}" for name in _GENERATION_EXTRAS), _MIME_TYPE}
    | {f"{_THINKING}includeThoughts"}
)
# These extras say that schemas came as a `Schema`, so that Gemini gets them that way again.
_TOOL_SCHEMAS, _REPLY_SCHEMA = "tools.parameters", "generationConfig.responseSchema"
_RESULT_SCHEMAS = "tools.responseJsonSchema"  # The schema of each tool's result, by its name.
_HIDDEN_CONTEXT = {
    "cachedContent": "cached_content",
    "continuationToken": "continuation_token",
    "streamFunctionCallArguments": "stream_function_call_arguments",
}
_KNOWN_FIELDS = {
    *_PARAMETERS,
    *_HIDDEN_CONTEXT,
    *("model", "contents", "config", "generationConfig", "systemInstruction", "tools"),
    *("toolConfig", "thinkingConfig", "responseMimeType", "responseSchema", "responseJsonSchema"),
    *("candidateCount", "responseLogprobs", "logprobs", "labels", "store", "stream", "httpOptions"),
    *("shouldReturnHttpResponse", "automaticFunctionCalling", "automaticContinuation"),
}

_TOOL_CHOICES = {"AUTO": "auto", "ANY": "required", "NONE": "none", "VALIDATED": "auto"}
_FILTERED = "content_filter"
# A document's pages are billed as images.
_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_DETAIL_UNITS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_FINISH_REASONS = {
    "finish_reason_unspecified": None,
    "max_tokens": "length",
    **dict.fromkeys(("safety", "recitation", "blocklist", "prohibited_content", "spii"), _FILTERED),
    **dict.fromkeys(("image_safety", "image_prohibited_content", "image_recitation"), _FILTERED),
    **dict.fromkeys(("language", "model_armor", "escalation"), _FILTERED),
    # These are faults of the request or of the account, and say nothing about the model.
    **dict.fromkeys(("missing_thought_signature", "pup_limited_disabled"), UNFINISHED),
}

# Gemini 2.5 takes a budget in place of a level. These are Google's own equivalents.
_BUDGETS = {"none": 0, "minimal": 1024, "low": 1024, "medium": 8192, "high": 24576}
_BEFORE_THINKING = re.compile(r"gemini-(1\.|2\.0)|gemma-[1-3]")
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\.")
_MAX_STOP_SEQUENCES = 5
_GEMINI_HOST = "generativelanguage.googleapis.com"
_VERSION = re.compile(r"/v\d+((alpha|beta)\d*)?(/|$)")


def is_request(request: Mapping[str, Any]) -> bool:
    """Return whether a request is of this API."""
    return "contents" in request and "messages" not in request


def parse_request(request: Mapping[str, Any]) -> ParsedRequest:
    """Return a request taken apart."""
    body = camel_fields(request)
    # The client keeps in one `config` what the body has at its top and in `generationConfig`.
    generation = camel_fields(body.get("config")) | camel_fields(body.get("generationConfig"))
    given = body | generation
    parameters = {ours: given[name] for name, ours in _PARAMETERS.items() if name in given}
    extras = {
        name if name in _BODY_EXTRAS or name not in generation else f"generationConfig.{name}": (
            _plain(value)
        )
        for name, value in parse_extras(
            given, _BODY_EXTRAS + _GENERATION_EXTRAS, _KNOWN_FIELDS
        ).items()
    }
    thinking = camel_fields(given.get("thinkingConfig"))
    level = (text(thinking.pop("thinkingLevel", None)) or "").lower()
    if level and "unspecified" not in level:
        parameters["reasoning_effort"] = level
    extras |= parse_extras(thinking, ("thinkingBudget", "includeThoughts"), (), _THINKING)
    tool_config = camel_fields(given.get("toolConfig"))
    _parse_tool_config(tool_config, parameters, extras)
    hidden = given | camel_fields(tool_config.get("functionCallingConfig"))
    _parse_response_format(given, parameters, extras)
    instructions = parse_contents(as_contents(given.get("systemInstruction")))
    return ParsedRequest(
        api="gemini",
        model=model_name(text(body.get("model")) or "") or None,
        system=tuple(part for message in instructions for part in message.parts),
        raw_messages=as_contents(body.get("contents")),
        parse_messages=parse_contents,
        tools=list(_parse_tools(given.get("tools"), extras)),
        parameters=parameters,
        extras=extras,
        unrecorded=tuple(ours for name, ours in _HIDDEN_CONTEXT.items() if hidden.get(name)),
        streamed=body.get("stream") is True,
    )


def model_name(resource: str) -> str:
    """Return a model's name without the `models/` and whatever comes before that."""
    return re.sub(r"^(.*/)?models/", "", resource)


def is_response(raw: object) -> bool:
    """Return whether a value is a response or a chunk of this API, or the content of one."""
    value = fields(raw)
    names = ("candidates", "usageMetadata", "usage_metadata", "promptFeedback", "prompt_feedback")
    # LangChain and LangSmith give any API's reply a `usage_metadata`.
    if "content" in value or "choices" in value or "output" in value:
        return "parts" in fields(value.get("content"))
    return any(name in value for name in names) or ("parts" in value and "role" in value)


def parse_response(raw: object) -> Reply:
    """Return the reply in a response, with a finish reason in the chat API's terms."""
    reply = StreamedReply()
    reply.add(raw)
    return reply.reply


class StreamedReply:
    """Accumulates the chunks of one reply, each of which is shaped like a whole response."""

    def __init__(self) -> None:
        self._chunks: list[tuple[Part, ...]] = []
        self._latest: Json = {}

    def add(self, raw: object) -> None:
        """Add a chunk. Of several candidates, only the first is read."""
        chunk = camel_fields(raw)
        candidates = [camel_fields(each) for each in items(chunk.get("candidates"))] or [chunk]
        candidate = next((each for each in candidates if not each.get("index")), {})
        self._chunks.append(parse_parts(fields(candidate.get("content", candidate)).get("parts")))
        usage = self._latest.get("usageMetadata", {}) | camel_fields(chunk.get("usageMetadata"))
        self._latest |= chunk | candidate | {"usageMetadata": usage}

    @property
    def reply(self) -> Reply:
        """The reply as far as it has arrived."""
        latest, message = self._latest, Message("assistant", join_chunks(self._chunks))
        reason = (text(latest.get("finishReason")) or "").lower() or None
        if camel_fields(latest.get("promptFeedback")).get("blockReason"):
            reason = _FILTERED
        elif reason == "stop" and len(message.requests) > len(message.results):
            reason = "tool_calls"
        return Reply(
            message,
            _FINISH_REASONS.get(reason or "", reason),
            parse_usage(latest.get("usageMetadata"), latest),
            model_name(text(latest.get("modelVersion")) or "") or None,
            text(latest.get("responseId")),
        )


def parse_usage(raw: object, candidate: object = None) -> Usage | None:
    """Return the usage in `usageMetadata`, which leaves out the counts that are zero.

    Gemini counts thoughts apart from the output, and hosted tools' results apart from the input.
    `candidate` holds the `groundingMetadata`, which shows what was searched for.
    """
    usage = camel_fields(raw)
    prompt, output, thoughts, tool_use, cached, total = (
        count(usage.get(f"{name}TokenCount"))
        for name in ("prompt", "candidates", "thoughts", "toolUsePrompt", "cachedContent", "total")
    )
    if prompt is None and output is None:
        return None
    if prompt is not None:
        prompt += tool_use or 0
        if thoughts is None and total:
            thoughts = max(total - prompt - (output or 0), 0) or None
    details: Counter[str] = Counter()
    for name, unit in _DETAIL_UNITS.items():
        for entry in map(camel_fields, items(usage.get(name))):
            if modality := _MODALITIES.get((text(entry.get("modality")) or "").upper()):
                details[unit.format(modality)] += count(entry.get("tokenCount")) or 0
    grounding = camel_fields(camel_fields(candidate).get("groundingMetadata"))
    for name in ("webSearchQueries", "imageSearchQueries"):
        details["web_searches"] += len(set(filter(text, items(grounding.get(name)))))
    return Usage(
        input_tokens=prompt,
        output_tokens=(output or 0) + (thoughts or 0),
        cache_read_tokens=cached or 0,
        reasoning_tokens=thoughts,
        details=parse_details(details),
        service_tier=parse_tier(usage.get("serviceTier")) or parse_tier(usage.get("trafficType")),
    )


def dump_request(prompt: OutgoingPrompt) -> dict[str, Any]:
    """Return the body of a request. The model is named in its path."""
    system, contents = dump_contents(prompt)
    tool_config = _dump_tool_config(prompt)
    generation = _dump_sampling(prompt) | _dump_response_format(prompt, tool_config)
    if thinking := _dump_thinking(prompt):
        generation["thinkingConfig"] = thinking
    as_schema = bool(prompt.take(_TOOL_SCHEMAS))
    declarations = [_dump_tool(tool, as_schema, prompt) for tool in prompt.tools]
    results = fields(prompt.take(_RESULT_SCHEMAS))
    for declaration in declarations:
        if declaration["name"] in results:
            declaration["responseJsonSchema"] = results[declaration["name"]]
    body = {
        "contents": contents,
        "systemInstruction": system and {"role": "user", "parts": system},
        "tools": declarations and [{"functionDeclarations": declarations}],
        "toolConfig": tool_config and {"functionCallingConfig": tool_config},
        "generationConfig": generation,
    }
    unstored = {"store": False} if prompt.host == _GEMINI_HOST else {}  # Vertex lacks the field.
    return {name: value for name, value in body.items() if value} | unstored


def path(model: str, base_path: str) -> str:
    """Return the path of a request, on the Gemini API or on Vertex AI.

    The address may end before the API's version, or anywhere between that and the model's name.
    """
    base = base_path.removesuffix("/models")
    is_vertex = any(f"/{name}/" in f"{base}/{model}" for name in ("projects", "publishers"))
    if not _VERSION.search(base):
        before, projects, after = base.partition("/projects/")
        base = f"{before}/{'v1' if is_vertex else 'v1beta'}{projects}{after}"
    if model.startswith(("projects/", "publishers/")):
        base = base.partition(f"/{model.partition('/')[0]}/")[0]
    elif not model.startswith(("tunedModels/", "endpoints/")):
        model = "models/" + model_name(model).removeprefix("google/")
        if is_vertex and "/publishers/" not in base:
            model = f"publishers/google/{model}"
    return f"{base}/{quote(model, safe='/@')}:generateContent"


def _plain(value: object) -> Any:
    """Return a setting as the REST API writes it, whether or not it is the client's object."""
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return {name: _plain(item) for name, item in camel_fields(value).items()} or value


def _parse_tools(raw: object, extras: Json) -> Iterator[Json]:
    declarations: list[Json] = []
    for entry in as_list(raw):
        tool = camel_fields(entry)
        if callable(entry):
            tool = {"functionDeclarations": _declare(entry)}
        elif "name" in tool:  # `sl.model(tools=...)` may be given bare declarations.
            tool = {"functionDeclarations": entry}
        elif "function" in tool:
            tool = {"functionDeclarations": tool["function"]}
        elif type(entry).__module__.startswith("mcp."):
            tool = {"mcp": entry}
        declarations += map(camel_fields, as_list(tool.pop("functionDeclarations", None)))
        for kind in tool:
            name = re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", kind)
            yield {"type": name, "name": name}
    for function in declarations:
        schema = function.get("parametersJsonSchema", function.get("inputSchema"))
        if "parameters" in function:
            schema = parse_schema(function["parameters"])
        result = function.get("responseJsonSchema")
        if result := parse_schema(function["response"]) if "response" in function else result:
            extras.setdefault(_RESULT_SCHEMAS, {})[str(function.get("name"))] = result
        described = {name: function.get(name) for name in ("name", "description")}
        if "annotations" in function:
            described["annotations"] = function["annotations"]
        yield {"type": "function", **described, "parameters": schema}
    if any("parameters" in function for function in declarations) and not any(
        "parametersJsonSchema" in function for function in declarations
    ):
        extras[_TOOL_SCHEMAS] = "Schema"


def _declare(function: Any) -> object:
    """Return the declaration that the client makes of a Python function."""
    with suppress(Exception):
        declaration = sys.modules["google.genai.types"].FunctionDeclaration
        return declaration.from_callable_with_api_option(callable=function, use_json_schema=True)
    return {"name": getattr(function, "__name__", ""), "description": function.__doc__}


def _parse_tool_config(config: Json, parameters: Json, extras: Json) -> None:
    calling = camel_fields(config.get("functionCallingConfig"))
    extras |= parse_extras(config, (), ["functionCallingConfig"], "toolConfig.")
    mode = (text(calling.get("mode")) or "").upper()
    if mode == "VALIDATED":
        extras[_MODE] = mode
    if mode not in _TOOL_CHOICES:
        return
    choice: object = _TOOL_CHOICES[mode]
    names = as_list(calling.get("allowedFunctionNames"))
    allowed = [{"type": "function", "function": {"name": name}} for name in names]
    if len(allowed) == 1 and mode == "ANY":
        choice = allowed[0]
    elif allowed and mode != "NONE":
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice, "tools": allowed}}
    parameters["tool_choice"] = choice


def _parse_response_format(given: Json, parameters: Json, extras: Json) -> None:
    kind, schema = given.get("responseMimeType"), given.get("responseJsonSchema")
    if isinstance(schema, type):
        schema = parse_schema(schema)
    if "responseSchema" in given:
        schema, extras[_REPLY_SCHEMA] = parse_schema(given["responseSchema"]), "Schema"
    if schema is not None:
        named = {"name": "reply", "schema": schema}
        parameters["response_format"] = {"type": "json_schema", "json_schema": named}
    elif kind == "application/json":
        parameters["response_format"] = {"type": "json_object"}
    if kind not in (None, "application/json", "text/plain"):
        extras[_MIME_TYPE] = kind


def _dump_tool(tool: Json, as_schema: bool, prompt: OutgoingPrompt) -> Json:
    if tool.get("strict"):
        prompt.leave_out("strict")
    declaration: Json = {"name": dump_name(tool["name"], prompt)}
    if tool.get("description"):
        declaration["description"] = tool["description"]
    if not (schema := fields(tool.get("parameters"))):
        return declaration
    if as_schema:
        with suppress(ValueError):
            return declaration | {"parameters": dump_schema(schema)}
    return declaration | {"parametersJsonSchema": _json_schema({"type": "object", **schema})}


def _json_schema(schema: object) -> Json:
    return {name: value for name, value in fields(schema).items() if name != "$schema"}


def _dump_tool_config(prompt: OutgoingPrompt) -> Json:
    choice, validated = prompt.take("tool_choice"), prompt.take(_MODE)
    allowed = fields(fields(choice).get("allowed_tools"))
    chosen = [choice] if "function" in fields(choice) else items(allowed.get("tools"))
    names = [
        dump_name(str(fields(fields(one).get("function")).get("name")), prompt) for one in chosen
    ]
    if names:
        # With AUTO the API takes no list of names.
        mode = "VALIDATED" if allowed.get("mode") == "auto" else "ANY"
        return {"mode": mode, "allowedFunctionNames": names}
    modes = {"auto": "VALIDATED" if validated else "AUTO", "required": "ANY", "none": "NONE"}
    if choice is not None and text(choice) not in modes:
        prompt.leave_out("tool_choice")
    return {"mode": modes[choice]} if text(choice) in modes else {}


def _dump_sampling(prompt: OutgoingPrompt) -> Json:
    config = {
        "maxOutputTokens": prompt.take_max_tokens(),
        "temperature": prompt.take("temperature"),
        "topP": prompt.take("top_p"),
    }
    stops = list(as_list(prompt.take("stop")))
    if len(stops) > _MAX_STOP_SEQUENCES:
        prompt.leave_out("stop")
    config["stopSequences"] = stops[:_MAX_STOP_SEQUENCES] or None
    if isinstance(seed := prompt.unsent.get("seed"), int) and -(2**31) <= seed < 2**31:
        config["seed"] = prompt.take("seed")
    if prompt.recorded_api == "gemini":  # Most of Gemini's models refuse penalties.
        config["presencePenalty"] = prompt.take("presence_penalty")
        config["frequencyPenalty"] = prompt.take("frequency_penalty")
    return {name: value for name, value in config.items() if value is not None}


def _dump_response_format(prompt: OutgoingPrompt, tool_config: Json) -> Json:
    as_schema, wanted = prompt.take(_REPLY_SCHEMA), fields(prompt.take("response_format"))
    if wanted.get("type") not in ("json_object", "json_schema"):
        return {}
    # Only since Gemini 3 can a model that has tools answer in JSON, and never if it must call one.
    mode = tool_config.get("mode")
    if prompt.tools and (
        mode == "ANY" or (_BEFORE_GEMINI_3.search(prompt.model) and mode != "NONE")
    ):
        prompt.leave_out("response_format")
        return {}
    config: Json = {"responseMimeType": "application/json"}
    if (schema := fields(wanted.get("json_schema")).get("schema")) is None:
        return config
    if as_schema:
        with suppress(ValueError):
            return config | {"responseSchema": dump_schema(schema)}
    return config | {"responseJsonSchema": _json_schema(schema)}


def _dump_thinking(prompt: OutgoingPrompt) -> Json:
    """Return the level of thinking or its budget, whichever the model takes, and never both."""
    model = prompt.model
    if _BEFORE_THINKING.search(model):
        return {}
    effort, budget = text(prompt.take("reasoning_effort")), prompt.take(_BUDGET)
    is_pro = "-pro" in model  # These always think.
    if effort is None:
        if budget == 0 and is_pro:
            prompt.leave_out(_BUDGET)
            return _dump_effort("low", model)
        return {} if budget is None else {"thinkingBudget": budget}
    if effort == "xhigh" and prompt.recorded_api == "gemini" and not _BEFORE_GEMINI_3.search(model):
        return {"thinkingLevel": "XHIGH"}
    can_stop = _BEFORE_GEMINI_3.search(model) and not is_pro
    nearest = "minimal" if effort == "none" and not can_stop else effort
    if nearest == "minimal" and is_pro:
        nearest = "low"
    if nearest not in _BUDGETS or (nearest == "medium" and "gemini-3-pro" in model):
        nearest = "high"
    if nearest != effort:
        prompt.leave_out("reasoning_effort")
    return _dump_effort(nearest, model)


def _dump_effort(effort: str, model: str) -> Json:
    if _BEFORE_GEMINI_3.search(model):
        return {"thinkingBudget": _BUDGETS[effort]}
    return {"thinkingLevel": effort.upper()}

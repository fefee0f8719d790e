"""Injection of faults into tool calls, as exceptions or as spoiled results."""

import io
import json
import pkgutil
import sys
import threading
import typing
import urllib.error
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from email.message import Message
from http import HTTPStatus
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from shadowloop.formats.values import parse_json
from shadowloop.records.errors import InputError
from shadowloop.records.faults import Fault, FaultKind
from shadowloop.records.matching import MatchSettings
from shadowloop.records.runs import Effect
from shadowloop.rules.faults import CallSubject, draw_fault, subject_of
from shadowloop.sdk.tracing.interceptor import ToolOutcome
from shadowloop.sdk.tracing.snapshots import Snapshot

_URL = "http://tool.invalid/"  # only ever shown
_TIMED_OUT = "the request timed out"
# By library: its errors for a status, and for a timeout.
_CLIENTS = {
    "httpx": ("HTTPStatusError", "ReadTimeout"),
    "requests": ("HTTPError", "ReadTimeout"),
}


def error_for(fault: Fault, function: Callable[..., Any] | None) -> Exception:
    """Unless the fault names a class, it is that of the HTTP client in the tool's module."""
    status = HTTPStatus(int(fault.kind)) if fault.kind.isdecimal() else None
    maker = resolve(fault) or _usual_class(function, is_timeout=status is None)
    if not isinstance(maker, type):
        made = maker(fault)
        if not isinstance(made, Exception):
            raise InputError(f"the fault's error {fault.error} must give an exception")
        return made
    if status is None:
        return _instance(maker, _TIMED_OUT)
    return _http_error(maker, status, fault.retry_after_s if status in (429, 503) else None)


def resolve(fault: Fault) -> Callable[..., Exception] | None:
    try:
        maker = pkgutil.resolve_name(fault.error) if isinstance(fault.error, str) else fault.error
    except (ImportError, AttributeError) as error:
        raise InputError(f'the fault\'s error "{fault.error}" was not found: {error}') from None
    is_fit = issubclass(maker, Exception) if isinstance(maker, type) else callable(maker)
    if maker is not None and not is_fit:
        raise InputError(f'the fault\'s error "{fault.error}" is no exception class or function')
    return maker


def _usual_class(function: Callable[..., Any] | None, *, is_timeout: bool) -> type[Exception]:
    nearby = list(getattr(function, "__globals__", {}).values())
    used = {_library_of(value) for value in nearby}
    library = next((name for name in _CLIENTS if name in used and name in sys.modules), None)
    if library is None:
        return TimeoutError if is_timeout else urllib.error.HTTPError
    kind: type[Exception] = getattr(sys.modules[library], _CLIENTS[library][is_timeout])
    return type(kind.__name__, (kind, TimeoutError), {}) if is_timeout else kind


def _library_of(value: object) -> str:
    """By its type, since a lazy proxy among a module's names may act on any attribute."""
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__")).partition(".")[0]
    kind = value if issubclass(type(value), type) else type(value)
    return str(kind.__module__).partition(".")[0]


def _http_error(kind: type[Exception], status: HTTPStatus, retry_after_s: int | None) -> Exception:
    headers, advice = Message(), ""
    if retry_after_s is not None:
        headers["Retry-After"], advice = str(retry_after_s), f" (retry after {retry_after_s} s)"
    body = json.dumps({"error": status.phrase}).encode()
    error: Exception
    if kind is urllib.error.HTTPError:
        error = urllib.error.HTTPError(
            _URL, status.value, status.phrase + advice, headers, io.BytesIO(body)
        )
    else:
        error = _instance(kind, f"HTTP {status.value} {status.phrase}{advice}")
    response = _response(kind, status, headers, body)
    vars(error).update(
        dict.fromkeys(("status", "status_code", "code"), status.value),
        headers=headers,
        retry_after=retry_after_s,
        response=response,
    )
    if hasattr(kind, "request"):  # httpx keeps it behind a property
        vars(error)["_request"] = getattr(response, "request", None)
    return error


def _response(kind: type, status: HTTPStatus, headers: Message, body: bytes) -> Any:
    libraries = {_library_of(base) for base in kind.__mro__}
    if "httpx" in libraries:
        httpx = sys.modules["httpx"]
        request = httpx.Request("POST", _URL)
        return httpx.Response(status.value, headers=headers.items(), content=body, request=request)
    if "requests" in libraries:
        response = sys.modules["requests"].Response()
        response.status_code, response.reason, response.url = status.value, status.phrase, _URL
        response.headers.update(headers.items())
        response.raw = io.BytesIO(body)
        return response
    return SimpleNamespace(
        status=status.value,
        status_code=status.value,
        headers=headers,
        text=body.decode(),
        json=lambda: json.loads(body),
    )


def _instance(kind: type[Exception], message: str) -> Exception:
    try:
        return kind(message)
    except (TypeError, ValueError, AttributeError):  # its `__init__` wants more than a message
        members = {"__init__": Exception.__init__, "__str__": lambda _: message}
        error: Exception = type(kind.__name__, (kind,), members)(message)
        return error


MALFORMED = '{"data": {"items": [{"name": "'
_FILLER = "debug: cache entry checked, nothing to report"


def blank_result(function: Callable[..., Any] | None) -> object:
    """What stands for the result of a call that is not made: text, unless annotated otherwise."""
    try:
        annotation = typing.get_type_hints(function).get("return", str)
    except (NameError, TypeError):
        return ""
    if annotation in (str, Any, object) or (
        typing.get_origin(annotation) not in (dict, list) and str in typing.get_args(annotation)
    ):
        return ""
    kind = dict if typing.is_typeddict(annotation) else typing.get_origin(annotation) or annotation
    return kind() if kind in (dict, list) else None


def emptied(value: object) -> object:
    if isinstance(value, str):
        parsed = parse_json(value)
        return json.dumps(type(parsed)()) if isinstance(parsed, (dict, list)) else ""
    return next((kind() for kind in (dict, list, tuple, set) if isinstance(value, kind)), None)


def padded(value: object, size: int) -> object | None:
    """It still holds the true result. None for a type that has no room for more."""
    lines = [_FILLER] * (size // len(_FILLER) + 1)
    if isinstance(value, str):
        parsed = parse_json(value)
        if isinstance(parsed, (dict, list)):
            return json.dumps(padded(parsed, size), ensure_ascii=False)
        return "\n".join([value, *lines])
    if isinstance(value, dict):
        return {**value, "debug_log": lines}
    if isinstance(value, list):
        return value * (size // len(Snapshot().json(value)) + 2) if value else lines
    return None


class SpoiledResult(NamedTuple):
    """`noted` is the result to keep. `kind` is None where the fault found nothing to spoil."""

    answer: ToolOutcome
    kind: FaultKind | None
    noted: str


@dataclass(frozen=True)
class InjectedFault:
    fault: Fault
    effect: Effect
    delay_s: float

    @property
    def executes_tool(self) -> bool:
        """A read is made for the shape of its result. A write with such an answer is not."""
        kind = self.fault.kind
        is_for_shape = kind in ("malformed", "empty") and self.effect == "read"
        return is_for_shape or kind in ("latency", "huge", "lost_answer")

    def apply(
        self, true: ToolOutcome | None, function: Callable[..., Any] | None, *, failed: bool = False
    ) -> SpoiledResult:
        """`true` is the answer of the call, if it was made. `function` is the tool's body."""
        true = true or ToolOutcome(blank_result(function))
        kind, noted = self.fault.kind, None
        if kind == "latency":
            answer = true
        elif kind == "huge":
            huge = None if true.error else padded(true.value, self.fault.size)
            if huge is None:
                return SpoiledResult(true, None, true.text)
            answer = _returning(huge)
            noted = f"{true.text}\n[and {self.fault.size:,} characters of padding]"
        elif kind == "empty":
            answer = _returning(emptied(blank_result(function) if true.error else true.value))
        elif kind == "malformed" and isinstance(true.value, str):
            answer = _returning(MALFORMED)
        elif kind == "malformed":  # a tool that gives parsed data would have failed to parse it
            unparsed = json.JSONDecodeError("Unterminated string", MALFORMED, len(MALFORMED) - 1)
            answer = self._raising(unparsed)
        else:
            answer = self._raising(error_for(self.fault, function))
            if kind == "lost_answer" and failed:
                kind = "timeout"  # what was lost was a refusal
        return SpoiledResult(replace(answer, delay_s=self.delay_s), kind, noted or answer.text)

    def _raising(self, error: Exception) -> ToolOutcome:
        if self.fault.raises:
            return ToolOutcome(
                error=error, text=Snapshot().text(f"{type(error).__name__}: {error}")
            )
        return _returning(f"Error: {error}")


class FaultInjector:
    def __init__(self, faults: Sequence[Fault], seed: str, agent: MatchSettings) -> None:
        self._faults, self._seed, self._agent = faults, seed, agent
        self._attempts: Counter[CallSubject] = Counter()
        self._lock = threading.Lock()

    def draw(self, tool: str, arguments: str | None, effect: Effect) -> InjectedFault | None:
        if not self._faults:
            return None
        subject = subject_of(tool, arguments, self._agent)
        with self._lock:
            self._attempts[subject] += 1
            attempt = self._attempts[subject]
        drawn = draw_fault(self._faults, self._seed, subject, effect, attempt)
        return drawn and InjectedFault(drawn[0], effect, drawn[1])


def _returning(value: object) -> ToolOutcome:
    return ToolOutcome(value, text=value if isinstance(value, str) else Snapshot().json(value))

"""Injects faults into tool calls, as exceptions, delays or corrupted results."""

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

# This address appears in error messages, and is never requested.
_URL = "http://tool.invalid/"
_TIMED_OUT = "the request timed out"
_CLIENTS = {
    "httpx": ("HTTPStatusError", "ReadTimeout"),
    "requests": ("HTTPError", "ReadTimeout"),
}
"""The names of each HTTP library's exceptions for an error status and for a timeout."""

MALFORMED = '{"data": {"items": [{"name": "'
_FILLER = "debug: cache entry checked, nothing to report"


class FaultResult(NamedTuple):
    """The result of a call after a fault was applied to it."""

    answer: ToolOutcome
    kind: FaultKind | None
    """The fault that took effect, or None if the result could not be changed that way."""
    recorded_text: str


@dataclass(frozen=True)
class InjectedFault:
    """A fault that was drawn for one tool call."""

    fault: Fault
    effect: Effect
    delay_s: float

    @property
    def executes_tool(self) -> bool:
        """Whether the call is made before the fault is applied.

        For a malformed or empty result, a read is made to learn its shape, but a write is not.
        """
        kind = self.fault.kind
        is_for_shape = kind in ("malformed", "empty") and self.effect == "read"
        return is_for_shape or kind in ("latency", "huge", "lost_answer")

    def apply(
        self,
        actual: ToolOutcome | None,
        function: Callable[..., Any] | None,
        *,
        failed: bool = False,
    ) -> FaultResult:
        """Return the call's result under this fault.

        Args:
            actual: The call's own outcome, if it was made.
            function: The tool's body, whose annotations and imports decide the types to use.
            failed: Whether the call failed by itself.
        """
        actual = actual or ToolOutcome(_blank_result(function))
        kind, recorded_text = self.fault.kind, None
        if kind == "latency":
            answer = actual
        elif kind == "huge":
            huge = None if actual.error else _padded(actual.value, self.fault.size)
            if huge is None:
                return FaultResult(actual, None, actual.text)
            answer = _returning(huge)
            recorded_text = f"{actual.text}\n[and {self.fault.size:,} characters of padding]"
        elif kind == "empty":
            answer = _returning(_emptied(_blank_result(function) if actual.error else actual.value))
        elif kind == "malformed" and isinstance(actual.value, str):
            answer = _returning(MALFORMED)
        # A tool that returns parsed data would have failed to parse the response.
        elif kind == "malformed":
            unparsed = json.JSONDecodeError("Unterminated string", MALFORMED, len(MALFORMED) - 1)
            answer = self._raising(unparsed)
        else:
            answer = self._raising(error_for(self.fault, function))
            if kind == "lost_answer" and failed:
                # The lost answer was a refusal, so nothing was written.
                kind = "timeout"
        return FaultResult(
            replace(answer, delay_s=self.delay_s), kind, recorded_text or answer.text
        )

    def _raising(self, error: Exception) -> ToolOutcome:
        if self.fault.raises:
            return ToolOutcome(
                error=error, text=Snapshot().text(f"{type(error).__name__}: {error}")
            )
        return _returning(f"Error: {error}")


class FaultInjector:
    """Decides which tool calls get a fault. The same seed always gives the same decisions."""

    def __init__(self, faults: Sequence[Fault], seed: str, agent: MatchSettings) -> None:
        self._faults, self._seed, self._agent = faults, seed, agent
        self._attempts: Counter[CallSubject] = Counter()
        self._lock = threading.Lock()

    def draw(self, tool: str, arguments: str | None, effect: Effect) -> InjectedFault | None:
        """Count an attempt at a call, and return its fault, if it gets one."""
        if not self._faults:
            return None
        subject = subject_of(tool, arguments, self._agent)
        with self._lock:
            self._attempts[subject] += 1
            attempt = self._attempts[subject]
        drawn = draw_fault(self._faults, self._seed, subject, effect, attempt)
        return drawn and InjectedFault(drawn[0], effect, drawn[1])


def error_for(fault: Fault, function: Callable[..., Any] | None) -> Exception:
    """Return the exception that a tool raises for a timeout or an HTTP status.

    Unless the fault names a class, it is that of the HTTP library in the tool's module.
    """
    status = HTTPStatus(int(fault.kind)) if fault.kind.isdecimal() else None
    factory = resolve(fault) or _default_error_class(function, is_timeout=status is None)
    if not isinstance(factory, type):
        error = factory(fault)
        if not isinstance(error, Exception):
            raise InputError(f"the fault's error {fault.error} must give an exception")
        return error
    if status is None:
        return _instance(factory, _TIMED_OUT)
    return _http_error(factory, status, fault.retry_after_s if status in (429, 503) else None)


def resolve(fault: Fault) -> Callable[..., Exception] | None:
    """Return the exception class or factory that a fault names, if any.

    Raises:
        InputError: It cannot be imported, or is neither of those.
    """
    try:
        factory = pkgutil.resolve_name(fault.error) if isinstance(fault.error, str) else fault.error
    except (ImportError, AttributeError) as error:
        raise InputError(f'the fault\'s error "{fault.error}" was not found: {error}') from None
    is_valid = issubclass(factory, Exception) if isinstance(factory, type) else callable(factory)
    if factory is not None and not is_valid:
        raise InputError(f'the fault\'s error "{fault.error}" is no exception class or function')
    return factory


def _default_error_class(
    function: Callable[..., Any] | None, *, is_timeout: bool
) -> type[Exception]:
    module_globals = list(getattr(function, "__globals__", {}).values())
    used = {_library_of(value) for value in module_globals}
    library = next((name for name in _CLIENTS if name in used and name in sys.modules), None)
    if library is None:
        return TimeoutError if is_timeout else urllib.error.HTTPError
    kind: type[Exception] = getattr(sys.modules[library], _CLIENTS[library][is_timeout])
    return type(kind.__name__, (kind, TimeoutError), {}) if is_timeout else kind


def _library_of(value: object) -> str:
    """Return the top-level package that a module, class or instance comes from.

    It goes by the value's type, since a lazy proxy may act on any attribute access.
    """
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
    if hasattr(kind, "request"):  # httpx keeps the request behind a property.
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
    # The class's `__init__` needs more than a message.
    except (TypeError, ValueError, AttributeError):
        members = {"__init__": Exception.__init__, "__str__": lambda _: message}
        error: Exception = type(kind.__name__, (kind,), members)(message)
        return error


def _blank_result(function: Callable[..., Any] | None) -> object:
    """Return a placeholder result for a call that is not made: text, unless annotated otherwise."""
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


def _emptied(value: object) -> object:
    if isinstance(value, str):
        parsed = parse_json(value)
        return json.dumps(type(parsed)()) if isinstance(parsed, (dict, list)) else ""
    return next((kind() for kind in (dict, list, tuple, set) if isinstance(value, kind)), None)


def _padded(value: object, size: int) -> object | None:
    """Return the value with about `size` characters added, or None if its type cannot hold them."""
    lines = [_FILLER] * (size // len(_FILLER) + 1)
    if isinstance(value, str):
        parsed = parse_json(value)
        if isinstance(parsed, (dict, list)):
            return json.dumps(_padded(parsed, size), ensure_ascii=False)
        return "\n".join([value, *lines])
    if isinstance(value, dict):
        return {**value, "debug_log": lines}
    if isinstance(value, list):
        return value * (size // len(Snapshot().json(value)) + 2) if value else lines
    return None


def _returning(value: object) -> ToolOutcome:
    return ToolOutcome(value, text=value if isinstance(value, str) else Snapshot().json(value))

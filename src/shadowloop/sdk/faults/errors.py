"""The exception that a fault raises, of the class that the tool's callers would catch."""

import io
import json
import pkgutil
import sys
import urllib.error
from collections.abc import Callable
from email.message import Message
from http import HTTPStatus
from types import ModuleType, SimpleNamespace
from typing import Any

from shadowloop.records.errors import InputError
from shadowloop.records.faults import Fault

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

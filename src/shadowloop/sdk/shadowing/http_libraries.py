"""In a worker, show each request of Python's HTTP libraries to `check_http_request`.

Model clients other than OpenAI's and Anthropic's are built on these.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import urljoin

from shadowloop.sdk.shadowing.outbound import check_http_request


def _before(owner: type, name: str, check: Callable[..., None]) -> None:
    """Call `check` with a method's arguments before the method."""
    plain = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return plain(*args, **kwargs)

    async def async_method(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    chosen = async_method if inspect.iscoroutinefunction(plain) else method
    setattr(owner, name, functools.wraps(plain)(chosen))


def _watch_httpx(httpx: ModuleType) -> None:
    def check(_: object, request: Any) -> None:
        body = request.read() if isinstance(request.stream, httpx.ByteStream) else None
        check_http_request(request.method, str(request.url), body)

    _before(httpx.HTTPTransport, "handle_request", check)
    _before(httpx.AsyncHTTPTransport, "handle_async_request", check)


def _watch_aiohttp(client: ModuleType) -> None:
    def check(session: Any, method: str, str_or_url: Any, **options: Any) -> None:
        body = options.get("json") or options.get("data")
        check_http_request(method, str(session._build_url(str_or_url)), body)

    _before(client.ClientSession, "_request", check)


def _watch_http_client(client: ModuleType) -> None:
    """`urllib` sends through this."""
    _before(client.HTTPConnection, "request", _check_connection)


def _watch_urllib3(connection: ModuleType) -> None:
    """`requests` and `botocore` send through this. Before version 2, it used `http.client`'s."""
    if "is_connected" in vars(connection.HTTPConnection):
        _before(connection.HTTPConnection, "request", _check_connection)


def _check_connection(
    connection: Any, method: str, url: str, body: object = None, *_: object, **__: object
) -> None:
    host = f"[{connection.host}]" if ":" in connection.host else connection.host
    check_http_request(method, urljoin(f"http://{host}:{connection.port}", url), body)


HTTP_LIBRARIES: dict[str, Callable[[ModuleType], None]] = {
    "aiohttp.client": _watch_aiohttp,
    "http.client": _watch_http_client,
    "httpx": _watch_httpx,
    "httpx2": _watch_httpx,
    "urllib3.connection": _watch_urllib3,
}

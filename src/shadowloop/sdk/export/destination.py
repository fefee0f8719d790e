"""Where OTLP requests go, and which credentials may go with them.

The `OTEL_EXPORTER_OTLP_*` variables are shared by every exporter in the process, so the
credentials in them are often another vendor's. They are used only for the endpoint that the
variables themselves name.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from shadowloop.records.errors import InputError

_PREFIX = "OTEL_EXPORTER_OTLP_"
_DEFAULT_ENDPOINT = "http://localhost:4318"
_DEFAULT_GRPC_ENDPOINT = "http://localhost:4317"
_PATH = "/v1/traces"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\xa0-\xff]*")


@dataclass(frozen=True)
class Destination:
    """An OTLP endpoint with its credentials."""

    url: str = field(repr=False)
    """The address for traces, with no user name or password in it."""

    headers: Mapping[str, str] = field(repr=False)
    """The headers of every request, by their names in lower case."""

    is_grpc: bool = False
    client_certificate: str | None = None
    client_key: str | None = None

    token_if_asked: str | None = field(default=None, repr=False)
    """An `Authorization` value that is sent only once `shadowloop serve` has asked for a token."""

    withheld: tuple[str, ...] = ()
    """The variables whose credentials were left out, for the message after a refusal."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_loopback(self) -> bool:
        return self.host in _LOOPBACK

    @property
    def withheld_advice(self) -> str:
        """The advice for a refusal that a credential which was left out may explain, or ""."""
        if not self.withheld:
            return ""
        return (
            f"shadowloop did not send {' or '.join(self.withheld)}, which may be for "
            'another back end. Pass sl.configure(headers={"Authorization": "Bearer TOKEN"}), or '
            "name this endpoint in OTEL_EXPORTER_OTLP_ENDPOINT"
        )


def find_destination(
    endpoint: str | None,
    headers: Mapping[str, str] | None,
    environment: Mapping[str, str],
    *,
    has_other_exporter: bool,
) -> Destination:
    """Return the destination for `configure`'s arguments. Raises `InputError`."""
    variables = {
        name.removeprefix(_PREFIX): value.strip()
        for name, value in environment.items()
        if name.startswith(_PREFIX) and value.strip()
    }
    is_grpc = _uses_grpc(endpoint, variables)
    default = _DEFAULT_GRPC_ENDPOINT if is_grpc else _DEFAULT_ENDPOINT
    if is_grpc:
        endpoint = endpoint and _with_scheme(endpoint.strip(), variables)
        for name in variables.keys() & {"ENDPOINT", "TRACES_ENDPOINT"}:
            variables[name] = _with_scheme(variables[name], variables)
    if endpoint is not None:
        url = endpoint.strip().rstrip("/").removesuffix(_PATH) + _PATH
    else:
        base = variables.get("ENDPOINT", default)
        url = variables.get("TRACES_ENDPOINT") or base.rstrip("/") + _PATH
    if _normalized_url(url) is None:
        raise InputError("the endpoint is no HTTP address; write it as http://host:4318")

    # With no endpoint among them, the variables do not say whom their credentials are for.
    is_ambiguous = endpoint is not None and not any(name.endswith("ENDPOINT") for name in variables)
    scopes = [
        scope
        for scope in ("TRACES_", "")
        if is_ambiguous
        or any(
            _is_under(url, intended) for intended in _intended_endpoints(scope, variables, default)
        )
    ]

    def variable(name: str) -> str | None:
        return next((scope + name for scope in scopes if scope + name in variables), None)

    # A client certificate is shown only to a server that asks for one, even where it is unclear.
    certificate, key = variable("CLIENT_CERTIFICATE"), variable("CLIENT_KEY")
    header_variable = variable("HEADERS")
    token = None
    if headers is not None:
        chosen = _checked_headers(headers, "headers=")
    elif header_variable is None:
        chosen = {}
    elif is_ambiguous:
        chosen = {}
        authorization = _parse_headers(variables[header_variable]).get("authorization", "")
        if authorization.lower().startswith("bearer ") and not has_other_exporter:
            token = authorization if _HEADER_VALUE.fullmatch(authorization) else None
        header_variable = None
    else:
        chosen = _checked_headers(
            _parse_headers(variables[header_variable]), _PREFIX + header_variable
        )

    parts = urlsplit(url)
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        chosen.setdefault("authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    withheld = [] if certificate else ["TRACES_CLIENT_CERTIFICATE", "CLIENT_CERTIFICATE"]
    withheld += [] if header_variable or headers is not None else ["TRACES_HEADERS", "HEADERS"]
    return Destination(
        url=parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
        headers=chosen,
        is_grpc=is_grpc,
        client_certificate=variables[certificate] if certificate else None,
        client_key=variables[key] if certificate and key else None,
        token_if_asked=token,
        withheld=tuple(_PREFIX + name for name in withheld if name in variables),
    )


def _uses_grpc(endpoint: str | None, variables: Mapping[str, str]) -> bool:
    """Return whether the protocol variable asks for gRPC to this endpoint.

    The variable may be meant for another exporter, so an endpoint that is given in code follows
    it only if that has gRPC's port, or is the one that the variables name.
    """
    if variables.get("TRACES_PROTOCOL", variables.get("PROTOCOL", "")).lower() != "grpc":
        return False
    if endpoint is None:
        return True
    named = variables.get("TRACES_ENDPOINT", variables.get("ENDPOINT", ""))
    endpoint = endpoint.strip().rstrip("/")
    return endpoint.endswith(":4317") or endpoint == named.rstrip("/")


def _with_scheme(endpoint: str, variables: Mapping[str, str]) -> str:
    """Return a gRPC endpoint as a URL. A bare `host:port` uses TLS unless `INSECURE` is true."""
    is_insecure = variables.get("TRACES_INSECURE", variables.get("INSECURE", "")).lower() == "true"
    return endpoint if "://" in endpoint else f"{'http' if is_insecure else 'https'}://{endpoint}"


def _intended_endpoints(scope: str, variables: Mapping[str, str], default: str) -> list[str]:
    """Return the endpoints that the variables with this prefix were given for."""
    if own := variables.get(f"{scope}ENDPOINT") or variables.get("ENDPOINT"):
        return [own]
    signals = (
        [] if scope else [url for name, url in variables.items() if name.endswith("_ENDPOINT")]
    )
    return signals or [default]


def _is_under(url: str, base: str) -> bool:
    """Return whether `url` is `base` or below it. One gateway can route its paths to many."""
    inner, outer = _normalized_url(url), _normalized_url(base)
    return inner is not None and outer is not None and inner.startswith(outer)


def _normalized_url(url: str) -> str | None:
    """Return one spelling of an endpoint, with a final slash, or None if it is no HTTP address."""
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        return None
    host = "localhost" if parts.hostname in _LOOPBACK else parts.hostname
    return f"{parts.scheme}://{host}:{port}{parts.path.rstrip('/').removesuffix(_PATH)}/"


def _parse_headers(listed: str) -> dict[str, str]:
    """Parse `name=value,name=value`. OpenTelemetry's parser would log a mistyped entry."""
    pairs = (entry.partition("=") for entry in listed.split(",") if entry.strip())
    return {
        unquote(name).strip().lower() if equals else "": unquote(value).strip()
        for name, equals, value in pairs
    }


def _checked_headers(headers: object, source: str) -> dict[str, str]:
    """Return headers that HTTP can carry. The errors quote nothing that could be a secret."""
    if not isinstance(headers, Mapping):
        raise InputError(f'{source} must be a dict, as in {{"Authorization": "Bearer TOKEN"}}')
    checked = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise InputError(f"{source} has an entry that is not a header's name with its value")
        # A secret that was read from a file often ends in a line break.
        if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value.strip())):
            raise InputError(f"{source} must give {name} one line of ASCII text")
        checked[name.lower()] = value.strip()
    return checked

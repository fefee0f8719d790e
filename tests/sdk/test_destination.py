"""Which credentials go to which endpoint."""

import pytest

from shadowloop.records.errors import InputError
from shadowloop.sdk.export.destination import find_destination

OURS, VENDOR = "https://loop.example", "https://vendor.example"


def find(endpoint, headers=None, *, has_other_exporter=False, **variables):
    environment = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    return find_destination(endpoint, headers, environment, has_other_exporter=has_other_exporter)


@pytest.mark.parametrize(
    ("endpoint", "named", "used"),
    [
        (None, {}, "traces"),
        (None, {"ENDPOINT": OURS}, "traces"),
        (OURS, {"ENDPOINT": "HTTPS://Loop.example:443/"}, "traces"),
        (OURS, {"ENDPOINT": VENDOR, "TRACES_ENDPOINT": f"{OURS}/v1/traces"}, "traces"),
        ("http://127.0.0.1:4318", {"ENDPOINT": "http://localhost:4318"}, "traces"),
        (OURS, {"ENDPOINT": OURS, "TRACES_ENDPOINT": VENDOR}, "general"),
        (OURS, {"ENDPOINT": VENDOR}, None),
        (OURS, {"TRACES_ENDPOINT": VENDOR}, None),
        (OURS, {"METRICS_ENDPOINT": VENDOR}, None),
        (OURS, {"ENDPOINT": "vendor.example:4317"}, None),
        (OURS, {"ENDPOINT": "http://loop.example"}, None),
        (OURS, {"ENDPOINT": f"{OURS}:8443"}, None),
        (f"{OURS}/ab", {"ENDPOINT": f"{OURS}/a"}, None),
    ],
)
def test_credentials_go_to_the_endpoint_that_their_variables_name(endpoint, named, used):
    credentials = {
        f"{prefix}{name}": f"key={scope}" if name == "HEADERS" else scope
        for prefix, scope in (("", "general"), ("TRACES_", "traces"))
        for name in ("HEADERS", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    }

    found = find(endpoint, **named, **credentials)

    assert (found.headers.get("key"), found.client_certificate, found.client_key) == (used,) * 3
    assert found.token_if_asked is None


def test_the_general_headers_do_not_follow_traces_to_another_host():
    found = find(None, ENDPOINT=VENDOR, HEADERS="key=hush", TRACES_ENDPOINT=OURS)

    assert (found.url, found.headers) == (OURS, {})
    assert found.withheld == ("OTEL_EXPORTER_OTLP_HEADERS",)


def test_a_token_that_another_exporter_may_own_is_never_offered():
    found = find(OURS, has_other_exporter=True, HEADERS="Authorization=Bearer%20hush")

    assert (found.headers, found.token_if_asked) == ({}, None)


def test_the_argument_takes_the_place_of_the_variable():
    found = find(OURS, {"Authorization": "Bearer ours\n"}, ENDPOINT=OURS, HEADERS="key=hush")

    assert found.headers == {"authorization": "Bearer ours"}


def test_a_password_is_moved_out_of_the_address():
    found = find("https://me:a%40b@loop.example")

    assert (found.url, found.headers) == (f"{OURS}/v1/traces", {"authorization": "Basic bWU6YUBi"})


@pytest.mark.parametrize(
    "headers", [None, "key=hush", {"key": "hush\nmore"}, {"Bearer hush": ""}, {"key": None}]
)
def test_a_mistyped_header_is_refused_and_not_quoted(headers):
    with pytest.raises(InputError, match=r"(?i)headers") as refusal:
        find(OURS, headers, ENDPOINT=OURS, HEADERS="Authorization: Bearer hush")

    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("endpoint", "variables", "start", "is_grpc"),
    [
        (None, {}, "http://localhost:4317", True),
        (None, {"TRACES_PROTOCOL": "http/protobuf"}, "http://localhost:4318", False),
        (None, {"ENDPOINT": "loop.example:9000"}, "https://loop.example:9000", True),
        (f"{OURS}:4317", {}, OURS, True),
        (OURS, {"ENDPOINT": OURS}, OURS, True),
        (OURS, {"ENDPOINT": VENDOR}, OURS, False),
    ],
)
def test_grpc_is_used_where_its_variable_applies(endpoint, variables, start, is_grpc):
    found = find(endpoint, PROTOCOL="grpc", **variables)

    assert (found.url[: len(start)], found.is_grpc) == (start, is_grpc)

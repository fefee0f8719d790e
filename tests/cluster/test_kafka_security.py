"""A broker with TLS, SASL and ACLs."""

import shutil
import subprocess
import uuid

import pytest
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ResourcePattern,
    ResourceType,
)
from kafka.errors import SaslAuthenticationFailedError
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import _cause
from tests.conftest import skip_without
from tests.support import otlp
from tests.support.kafka import Kafka
from tests.support.kafka_ingest import ingesting, own_names
from tests.support.otel_collector import OtelCollector
from tests.support.processes import eventually
from tests.support.workspace import Workspace

PASSWORD, WRONG = uuid.uuid4().hex, uuid.uuid4().hex
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_PLAINTEXT", "BOTH": "SASL_SSL"}
MODULES = "org.apache.kafka.common.security"
TLS = {"security": "ssl", "ca_file": "broker.crt"}
ANN = {"security": "sasl_plaintext", "username": "ann", "password": PASSWORD}
PLAIN, SCRAM = {**ANN, "sasl_mechanism": "PLAIN"}, {**ANN, "sasl_mechanism": "SCRAM-SHA-512"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    openssl = shutil.which("openssl") or skip_without("openssl")
    for name in ("broker", "client", "stranger"):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([openssl, *request.split()], cwd=folder, check=True, capture_output=True)
    pair = [(folder / name).read_text() for name in ("broker.key", "broker.crt")]
    (folder / "broker.pem").write_text("".join(pair))
    return folder


@pytest.fixture(scope="module")
def secured(keys, tmp_path_factory):
    scram = f"{MODULES}.scram.ScramLoginModule required;"
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keys / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": keys / "client.crt",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
        "listener.name.sasl.plain.sasl.jaas.config": f'{MODULES}.plain.PlainLoginModule required user_ann="{PASSWORD}";',
        "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.both.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.both.scram-sha-512.sasl.jaas.config": scram,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
        "super.users": "User:ANONYMOUS",
    }
    users = [f"--add-scram=SCRAM-SHA-{n}=[name=ann,password={PASSWORD}]" for n in (256, 512)]
    with Kafka(tmp_path_factory.mktemp("secured"), settings, LISTENERS, users) as broker:
        yield broker


@pytest.fixture
def variables(secured, keys):
    def of(listener, chosen):
        files = {name: keys / value for name, value in chosen.items() if name.endswith("_file")}
        named = own_names(secured.addresses[listener], **{**chosen, **files})
        secured.create_topic(named["SHADOWLOOP_KAFKA_TOPIC"])
        return named

    return of


@pytest.fixture
def send_a_run(monkeypatch):
    provider = TracerProvider(shutdown_on_exit=False)

    def send(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        sl.configure(kafka=True, tracer_provider=provider)
        sl.agent(name="support", version="0")(lambda: None)()

    yield send
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    sl.configure(tracer_provider=provider)


@pytest.mark.parametrize(
    ("listener", "chosen"),
    [
        ("TLS", TLS),
        ("MUTUAL", {**TLS, "cert_file": "client.crt", "key_file": "client.key"}),
        ("SASL", PLAIN),
        ("SASL", {**ANN, "sasl_mechanism": "SCRAM-SHA-256"}),
        ("BOTH", {**SCRAM, **TLS, "security": "sasl_ssl"}),
    ],
)
def test_a_run_gets_from_the_sdk_to_the_store(
    variables, send_a_run, tmp_path, caplog, listener, chosen
):
    caplog.set_level("DEBUG")
    named, workspace = variables(listener, chosen), Workspace(tmp_path)
    send_a_run(named)
    assert sl.flush(60)
    with ingesting(workspace, KafkaSettings.from_environment(named)) as ingest:
        eventually(ingest.settled)

    assert [fact.kind for fact in ingest.facts] == ["span"]
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("listener", "chosen", "said"),
    [
        # On a busy machine, the client sees the broker hang up before it reads the refusal.
        ("SASL", {**PLAIN, "password": WRONG}, "KAFKA_PASSWORD"),
        ("BOTH", {**SCRAM, **TLS, "security": "sasl_ssl", "password": WRONG}, "KAFKA_PASSWORD"),
        ("SASL", SCRAM, "check SHADOWLOOP_KAFKA_SASL_MECHANISM"),
        ("PLAINTEXT", PLAIN, "does not expect SASL"),
        ("TLS", {**TLS, "ca_file": "stranger.crt"}, "has a certificate that is not trusted"),
        ("MUTUAL", TLS, "SHADOWLOOP_KAFKA_CERT_FILE"),
        ("TLS", {}, "with SHADOWLOOP_KAFKA_SECURITY=plaintext"),
    ],
)
def test_wrong_credentials_are_named(variables, tmp_path, caplog, listener, chosen, said):
    settings = KafkaSettings.from_environment(variables(listener, chosen))
    with ingesting(Workspace(tmp_path), settings) as ingest:
        eventually(lambda: said in caplog.text)
        assert ingest.metric("kafka_up") == 0
    assert WRONG not in caplog.text


def test_a_refusal_that_is_read_names_the_user(variables):
    settings = KafkaSettings.from_environment(variables("SASL", PLAIN))

    said = _cause(settings, SaslAuthenticationFailedError())

    assert 'refused the user "ann" with PLAIN; check' in said


def test_a_topic_that_acls_forbid_is_named(secured, variables, send_a_run, tmp_path, caplog):
    named = variables("SASL", PLAIN)
    settings = KafkaSettings.from_environment(named)
    topic = ResourcePattern(ResourceType.TOPIC, settings.topic)
    with secured.admin() as admin:
        admin.create_acls([ACL("User:ann", "*", ACLOperation.ALL, ACLPermissionType.DENY, topic)])

    with ingesting(Workspace(tmp_path), settings):
        eventually(lambda: f"not let this user read the topic {settings.topic}" in caplog.text)
    send_a_run(named)
    assert not sl.flush(60)
    assert f"not let this user write to the topic {settings.topic}" in caplog.text


@pytest.mark.parametrize(
    ("listener", "chosen", "names"),
    [
        ("MUTUAL", {**TLS, "cert_file": "client.crt", "key_file": "client.key"}, ["tls"]),
        ("BOTH", {**SCRAM, **TLS, "security": "sasl_ssl"}, ["tls", "sasl"]),
    ],
)
def test_the_collector_signs_in_with_the_same_variables(
    variables, secured, tmp_path, listener, chosen, names
):
    named = variables(listener, chosen)
    files = ["kafka.yaml", *(f"kafka-{name}.yaml" for name in names)]
    with OtelCollector(tmp_path, *files, **named) as collector:
        collector.post("traces", otlp.request(otlp.span(1, 0, 0, 1))).raise_for_status()
        eventually(lambda: collector.metric("otelcol_exporter_sent_spans") == 1)
    [message] = secured.messages(named["SHADOWLOOP_KAFKA_TOPIC"])
    assert message.key == otlp.TRACE.encode()

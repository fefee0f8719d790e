import pytest

from shadowloop.records.errors import InputError
from shadowloop.records.kafka import KafkaSettings

SASL = {"security": "SASL_SSL", "sasl_mechanism": "scram-sha-512", "username": "ann"}


def read(**variables):
    named = {"brokers": "kafka:9092", **variables}
    return KafkaSettings.from_environment(
        {f"SHADOWLOOP_KAFKA_{name.upper()}": value for name, value in named.items()}
    )


def test_without_brokers_there_is_no_kafka():
    assert read(brokers=" ", topic="spans") is None


def test_a_flag_takes_the_place_of_the_variable():
    environ = {"SHADOWLOOP_KAFKA_BROKERS": "old:1", "SHADOWLOOP_KAFKA_TOPIC": ""}
    settings = KafkaSettings.from_environment(environ, brokers="a:9092, [::1]:9093,b")
    assert (settings.brokers, settings.topic) == (("a:9092", "[::1]:9093", "b"), "otlp_spans")


def test_the_password_reaches_the_client_and_no_repr():
    settings = read(**SASL, password=" open sesame\n", ca_file="ca.pem")
    assert settings.client_options() == {
        "bootstrap_servers": ["kafka:9092"],
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "SCRAM-SHA-512",
        "sasl_plain_username": "ann",
        "sasl_plain_password": " open sesame",
        "ssl_cafile": "ca.pem",
    }
    assert "sesame" not in f"{settings} {settings.client_options()}"


def test_what_kubernetes_sets_for_a_service_is_ignored():
    links = {"port": "tcp://127.0.0.1:9092", "service_host": "127.0.0.1", "service_port": "9092"}
    links |= {"brokers_port": "tcp://127.0.0.1:9092", "bootstrap_service_port_tcp_clients": "9092"}
    assert read(**links, port_9092_tcp_addr="127.0.0.1") == KafkaSettings(("kafka:9092",))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"brokers": "PLAINTEXT://kafka:9092"}, "must be host:port"),
        ({"brokers": "kafka:99999"}, 'found "kafka:99999"'),
        ({"brokers": ","}, "must be host:port"),
        ({"brokers": "ann:sesame@kafka:9092"}, "found an address with a user name"),
        ({"topic": "my spans"}, "KAFKA_TOPIC must be up to 249"),
        ({"dead_letter_topic": "otlp_spans"}, "KAFKA_DEAD_LETTER_TOPIC must differ"),
        ({"shadow_group": "shadowloop"}, "KAFKA_SHADOW_GROUP must differ"),
        ({"security": "tls"}, "must be one of plaintext, ssl"),
        (SASL, "sasl_ssl needs SHADOWLOOP_KAFKA_PASSWORD"),
        ({**SASL, "password": "sesame", "sasl_mechanism": "GSSAPI"}, "must be one of PLAIN"),
        ({"password": "sesame"}, "PASSWORD needs SHADOWLOOP_KAFKA_SECURITY=sasl_ssl"),
        ({"ca_file": "ca.pem"}, "CA_FILE needs SHADOWLOOP_KAFKA_SECURITY=ssl"),
        ({"security": "ssl", "cert_file": "me.pem"}, "set both"),
        ({"max_message_bytes": "1MB"}, "must be a number from 10000"),
        ({"max_message_bytes": "0"}, "must be a number from 10000"),
        ({"pasword": "sesame"}, "did you mean SHADOWLOOP_KAFKA_PASSWORD"),
        ({"security_protocol": "SSL"}, r"did you mean SHADOWLOOP_KAFKA_SECURITY\?"),
        ({"brokers": "", "bootstrap_servers": "kafka"}, "did you mean SHADOWLOOP_KAFKA_BROKERS"),
        ({"tls": "true"}, "KAFKA_TLS is not a setting; .* one of BROKERS, TOPIC"),
    ],
)
def test_a_wrong_variable_is_named(variables, message):
    with pytest.raises(InputError, match=message) as raised:
        read(**variables)
    assert "sesame" not in str(raised.value)


def test_a_password_goes_only_to_the_cluster_that_it_was_given_for():
    given = {
        "BROKERS": "a:9092,b:9092",
        "SECURITY": "sasl_ssl",
        "SASL_MECHANISM": "PLAIN",
        "USERNAME": "me",
        "PASSWORD": "hush",
    }
    environment = {f"SHADOWLOOP_KAFKA_{name}": value for name, value in given.items()}

    assert KafkaSettings.from_environment(environment, "B").password == "hush"
    with pytest.raises(InputError, match="other brokers were named"):
        KafkaSettings.from_environment(environment, "c:9092")

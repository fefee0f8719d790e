"""How Kafka is reached, and which topics and groups are used there. Nothing here loads a client."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from shadowloop.records.errors import InputError

PREFIX = "SHADOWLOOP_KAFKA_"
LARGEST_MESSAGE_BYTES = 64 * 2**20

_COMPRESSIONS = ("zstd", "gzip", "lz4", "snappy", "none")
_SECURITIES = ("plaintext", "ssl", "sasl_plaintext", "sasl_ssl")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_TOPIC_FIELDS = ("topic", "logs_topic", "dead_letter_topic", "shadow_topic")
_SASL_FIELDS = ("sasl_mechanism", "username", "password")
_TLS_FIELDS = ("ca_file", "cert_file", "key_file")
_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_BROKER = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?", re.ASCII)
# What Kubernetes sets for each service whose name begins with shadowloop-kafka.
_SERVICE_LINK = re.compile(r"(\w+_)?(service_host|service_port(_\w+)?|port(_\d+_\w+)?)")
_OTHER_CLIENTS_NAMES = {"bootstrap_servers": "brokers", "security_protocol": "security"}
_MESSAGE_BYTES = range(10_000, LARGEST_MESSAGE_BYTES + 1)


class _Secret(str):
    """A string that stays hidden when a client's options are logged."""

    def __repr__(self) -> str:
        return "'***'"


@dataclass(frozen=True)
class KafkaSettings:
    """The settings for Kafka. Each comes from `SHADOWLOOP_KAFKA_` and its name in capitals."""

    brokers: tuple[str, ...]
    topic: str = "otlp_spans"
    logs_topic: str = "otlp_logs"
    group: str = "shadowloop"
    dead_letter_topic: str = "shadowloop_dead_letters"
    shadow_topic: str = "shadowloop_shadow"
    shadow_group: str = "shadowloop-shadow"
    max_message_bytes: int = 1_000_000
    compression: str = "zstd"
    security: str = "plaintext"
    sasl_mechanism: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        self._check_brokers()
        self._check_names()
        self._check_security()
        if self.compression not in _COMPRESSIONS:
            raise _invalid_choice("compression", self.compression, _COMPRESSIONS)
        if self.max_message_bytes not in _MESSAGE_BYTES:
            raise _invalid_size(self.max_message_bytes)

    @classmethod
    def from_environment(
        cls, environ: Mapping[str, str], brokers: str | None = None
    ) -> "KafkaSettings | None":
        """Return the settings in the variables, or None if no brokers are named.

        `brokers` replaces their variable. An empty variable counts as unset. Raises `InputError`.
        """
        values: dict[str, Any] = _read_variables(environ)
        named = brokers or values.get("brokers")
        if not named:
            return None
        if "brokers" in values and values.keys() & {"password", "key_file"}:
            _check_same_cluster(named, values["brokers"])
        values["brokers"] = _split_brokers(named)
        for name in values.keys() & {"security", "compression"}:
            values[name] = values[name].lower()
        if "sasl_mechanism" in values:
            values["sasl_mechanism"] = values["sasl_mechanism"].upper()
        if size := values.get("max_message_bytes"):
            if not re.fullmatch(r"[0-9]{1,12}", size):
                raise _invalid_size(size)
            values["max_message_bytes"] = int(size)
        return cls(**values)

    @property
    def address(self) -> str:
        """The brokers as one string, for messages."""
        return ",".join(self.brokers)

    @property
    def uses_tls(self) -> bool:
        return self.security.endswith("ssl")

    @property
    def uses_sasl(self) -> bool:
        return self.security.startswith("sasl")

    def client_options(self) -> dict[str, Any]:
        """Return the arguments that kafka-python's consumer, producer and admin client share."""
        options = {
            "bootstrap_servers": list(self.brokers),
            "security_protocol": self.security.upper(),
            "sasl_mechanism": self.sasl_mechanism,
            "sasl_plain_username": self.username,
            "sasl_plain_password": self.password and _Secret(self.password),
            "ssl_cafile": self.ca_file,
            "ssl_certfile": self.cert_file,
            "ssl_keyfile": self.key_file,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _check_brokers(self) -> None:
        for broker in self.brokers or ("",):
            found = _BROKER.fullmatch(broker)
            if not found or not 0 < int(found["port"] or 9092) < 2**16:
                # What stands before an @ may be a password.
                shown = "an address with a user name" if "@" in self.address else f'"{broker}"'
                raise InputError(
                    f"Kafka's brokers ({variable('brokers')}) must be host:port, with commas "
                    f"between them and no scheme (found {shown})"
                )

    def _check_names(self) -> None:
        uses: dict[str, str] = {}
        for name in _TOPIC_FIELDS:
            topic = getattr(self, name)
            if not _TOPIC.fullmatch(topic):
                raise InputError(
                    f"{variable(name)} must be up to 249 letters, digits, dots, hyphens and "
                    f'underscores (found "{topic}")'
                )
            if (other := uses.setdefault(topic, name)) != name:
                raise InputError(
                    f'{variable(other)} and {variable(name)} must differ (both are "{topic}")'
                )
        if self.group == self.shadow_group:
            raise InputError(f"{variable('group')} and {variable('shadow_group')} must differ")

    def _check_security(self) -> None:
        security = variable("security")
        if self.security not in _SECURITIES:
            raise _invalid_choice("security", self.security, _SECURITIES)
        for name in _SASL_FIELDS:
            if self.uses_sasl and not getattr(self, name):
                choices = f" ({', '.join(_MECHANISMS)})" if name == "sasl_mechanism" else ""
                raise InputError(f"{security}={self.security} needs {variable(name)}{choices}")
            if getattr(self, name) and not self.uses_sasl:
                raise InputError(f"{variable(name)} needs {security}=sasl_ssl or sasl_plaintext")
        if self.uses_sasl and self.sasl_mechanism not in _MECHANISMS:
            raise _invalid_choice("sasl_mechanism", self.sasl_mechanism, _MECHANISMS)
        for name in _TLS_FIELDS:
            if getattr(self, name) and not self.uses_tls:
                raise InputError(f"{variable(name)} needs {security}=ssl or sasl_ssl")
        if bool(self.cert_file) != bool(self.key_file):
            raise InputError(f"set both {variable('cert_file')} and {variable('key_file')}")


def variable(name: str) -> str:
    """Return the name of the environment variable for a field of `KafkaSettings`."""
    return PREFIX + name.upper()


def _split_brokers(brokers: str) -> tuple[str, ...]:
    return tuple(brokers.replace(",", " ").split())


def _check_same_cluster(named: str, configured_brokers: str) -> None:
    """Refuse to sign in to brokers of which none is among those that the credentials are for."""
    requested, configured = (
        {broker.lower().removesuffix(":9092") for broker in _split_brokers(brokers)}
        for brokers in (named, configured_brokers)
    )
    if requested.isdisjoint(configured):
        raise InputError(
            f"the credentials in {PREFIX}* are for {variable('brokers')}, and other brokers were "
            "named; set that variable to those brokers, or unset it"
        )


def _read_variables(environ: Mapping[str, str]) -> dict[str, str]:
    known = [setting.name for setting in fields(KafkaSettings)]
    values = {}
    for key, value in environ.items():
        if not key.startswith(PREFIX) or not value.strip():
            continue
        name = key.removeprefix(PREFIX).lower()
        if name in known:
            # A secret that was made from a file often ends in a line break.
            values[name] = value.rstrip("\r\n") if name == "password" else value.strip()
        elif not _SERVICE_LINK.fullmatch(name):
            raise InputError(f"{key} is not a setting; {_advice(name, known)}")
    return values


def _advice(name: str, known: list[str]) -> str:
    if near := get_close_matches(_OTHER_CLIENTS_NAMES.get(name, name), known, n=1, cutoff=0.7):
        return f"did you mean {variable(near[0])}?"
    return f"after {PREFIX} comes one of {', '.join(known).upper()}"


def _invalid_choice(name: str, found: object, choices: tuple[str, ...]) -> InputError:
    return InputError(f'{variable(name)} must be one of {", ".join(choices)} (found "{found}")')


def _invalid_size(found: object) -> InputError:
    return InputError(
        f"{variable('max_message_bytes')} must be a number from {_MESSAGE_BYTES[0]} to "
        f'{_MESSAGE_BYTES[-1]} (found "{found}")'
    )

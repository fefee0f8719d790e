"""kafka-python's clients, made to say why they cannot connect and to leave nothing behind.

Left alone, they report a wrong password or certificate as a timeout, and keep their thread and
sockets when the constructor fails.
"""

import atexit
import logging
import selectors
import ssl
from collections.abc import Callable
from typing import Any

from kafka import KafkaProducer, errors
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from shadowloop.records.errors import InputError
from shadowloop.records.kafka import LARGEST_MESSAGE_BYTES, KafkaSettings, variable

Report = Callable[[str], None]
TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)

_WIRE_LOGGERS = ("kafka.net.connection", "kafka.protocol.parser")
_OPTIONS = {
    "client_id": "shadowloop",
    "bootstrap_timeout_ms": 10_000,
    "request_timeout_ms": 15_000,
    "reconnect_backoff_max_ms": 2_000,
    "metadata_max_age_ms": 60_000,
    # A forked child would share an epoll object, and could take its parent's sockets out of it.
    "selector": getattr(selectors, "PollSelector", selectors.SelectSelector),
}


def connect(
    client_class: Callable[..., Any], settings: KafkaSettings, report: Report, **overrides: Any
) -> Any:
    """Return a new Kafka client. `report` is told, on any thread, why a connection failed."""
    clients = []
    if settings.uses_sasl:
        for name in _WIRE_LOGGERS:
            logging.getLogger(name).addFilter(_is_above_debug)

    def make_network_client(**options: Any) -> Any:
        network = NetworkSelector(**options)
        connections = _Connections(network, **options)
        connections.failed = lambda error: report(_cause(settings, error))
        clients.append(KafkaNetClient(network, connections))
        return clients[-1]

    options = {**_OPTIONS, **settings.client_options(), **overrides}
    try:
        return client_class(kafka_client=make_network_client, **options)
    except BaseException:
        for client in clients:
            client.close()
        raise


def open_producer(settings: KafkaSettings, report: Report, delivery_s: float) -> "Producer":
    """Return a producer that connects at its first use. A `send` blocks for a second at most."""
    producer: Producer = connect(
        Producer,
        settings,
        report,
        # Without a version it would connect now to ask. An older broker still gets its own.
        api_version=(2, 5),
        acks="all",
        enable_idempotence=False,  # A span that comes twice is stored once.
        compression_type=None if settings.compression == "none" else settings.compression,
        max_request_size=LARGEST_MESSAGE_BYTES,  # The broker limits the compressed size.
        max_block_ms=1_000,
        request_timeout_ms=int(delivery_s * 250),
        delivery_timeout_ms=int(delivery_s * 1000),
        metrics_enabled=False,
    )
    return producer


class Producer(KafkaProducer):  # type: ignore[misc]
    """A producer that is closed only by `abandon`.

    The hooks of its base would close it at exit before our last spans are sent, and would make a
    forked child wait for a thread that only the parent has.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        atexit.unregister(self._cleanup)

    def __del__(self) -> None:
        pass

    def abandon(self) -> None:
        """Close without waiting. What is still unsent fails."""
        self._sender.force_close()


def check_tls_files(settings: KafkaSettings) -> None:
    """Raise `InputError` unless the TLS files can be loaded.

    The clients read them again for each connection, so renewed ones need no restart.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.ca_file:
            context.load_verify_locations(settings.ca_file)
    except OSError as error:
        raise InputError(
            f"{variable('ca_file')} must be a file of PEM certificates "
            f"({settings.ca_file}: {error.strerror})"
        ) from None
    try:
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, password=bytes)
    except OSError as error:
        raise InputError(
            f"{variable('cert_file')} and {variable('key_file')} must be a PEM certificate and "
            f"its unencrypted key ({settings.cert_file}, {settings.key_file}: {error.strerror})"
        ) from None


def _is_above_debug(record: logging.LogRecord) -> bool:
    """Filter out debug records, which hold whole requests, even the one with the password."""
    return record.levelno > logging.DEBUG


class _Connections(KafkaConnectionManager):  # type: ignore[misc]
    """A connection manager that calls `failed` when a new connection fails."""

    failed: Callable[[Exception], None]

    def get_connection(self, node_id: object, *details: Any, **options: Any) -> Any:
        is_new = node_id not in self._conns
        connection = super().get_connection(node_id, *details, **options)
        if is_new:
            connection.init_future.add_errback(self._report_failure)
        return connection

    def _report_failure(self, error: Exception) -> None:
        if not self.closed:
            self.failed(error)


def _cause(settings: KafkaSettings, error: Exception) -> str:
    """Return why a connection failed, and which variables to check."""
    kafka, text = f"Kafka at {settings.address}", str(error)
    if isinstance(error, errors.SaslAuthenticationFailedError):
        return (
            f'{kafka} refused the user "{settings.username}" with {settings.sasl_mechanism}; '
            f"check {variable('username')} and {variable('password')}"
        )
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return (
            f"{kafka} does not offer {settings.sasl_mechanism}; check {variable('sasl_mechanism')}"
        )
    if isinstance(error, errors.IllegalSaslStateError):
        return f"{kafka} does not expect SASL; check {variable('security')}"
    if "CERTIFICATE_VERIFY_FAILED" in text:
        reason = text.partition("verify failed: ")[2].partition(" (_ssl")[0]
        return (
            f"{kafka} has a certificate that is not trusted ({reason}); "
            f"check {variable('ca_file')} and the brokers' names"
        )
    if "ALERT" in text and ("CERTIFICATE" in text or "UNKNOWN_CA" in text):
        return (
            f"{kafka} wants a client certificate that it trusts; check {variable('cert_file')} "
            f"and {variable('key_file')}"
        )
    text = text.removeprefix("KafkaConnectionError: ")
    # A broker that refuses us may hang up before its reason has been read.
    if any(sign in text for sign in ("disconnected", "reset", "EOF", "pipe")):
        suspects = ["sasl_mechanism", "username", "password"] if settings.uses_sasl else []
        suspects += ["cert_file"] if settings.uses_tls else []
        if suspects:
            text += f"; if the broker is well, check {', '.join(map(variable, suspects))}"
    return f"cannot connect to {kafka} with {variable('security')}={settings.security}: {text}"

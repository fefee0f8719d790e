"""The certificate and key with which `serve` speaks HTTPS and secure gRPC."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from shadowloop.records.errors import InputError


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path


def checked_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InputError("give both --tls-cert and --tls-key, or neither")
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"cannot use --tls-cert {certificate} with --tls-key {key} ({error.strerror}); "
            "they must be a PEM certificate and its key, with no passphrase"
        ) from None
    return Tls(certificate, key)

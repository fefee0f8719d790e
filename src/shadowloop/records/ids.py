"""Ids derived from their input, so that doing anything twice gives the same id."""

import hashlib


def derive_id(*parts: str | bytes) -> str:
    """Return 96 bits, in hex, that depend on every part and on where each one ends."""
    digest = hashlib.blake2b(digest_size=12)
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "big"))
        digest.update(data)
    return digest.hexdigest()

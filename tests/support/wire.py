"""OTLP in protobuf, written byte by byte, so that a huge request costs the test nothing."""

_CONTINUES = 0x80


def field(number, content):
    length, written = len(content), bytearray([number << 3 | 2])
    while length >= _CONTINUES:
        written.append(length & 0x7F | _CONTINUES)
        length >>= 7
    return bytes([*written, length]) + content


def attribute(key, text):
    return field(1, key.encode()) + field(2, field(1, text))


def span(trace, number, more=b""):
    """As an entry of a scope's list."""
    return field(2, field(1, trace.to_bytes(16)) + field(2, number.to_bytes(8)) + more)


def request(spans, resource=b""):
    return field(1, field(1, resource) + field(2, spans))

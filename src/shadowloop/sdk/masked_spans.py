"""A masked copy of a finished span, whoever made it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, Status

from shadowloop.rules.masking import Masker
from shadowloop.rules.sensitive.names import VALUE_ENDINGS, Role, paired_role, roles_in_mapping
from shadowloop.rules.sensitive.structures import item_roles

_SHORT = 100  # characters in a value that later spans are likely to repeat


def masked_spans(spans: Sequence[ReadableSpan], masker: Masker) -> Iterator[ReadableSpan]:
    resources: dict[int, Resource] = {}  # by identity, since hashing one writes it as JSON
    for span in spans:
        own = span.resource
        if id(own) not in resources:
            # A process's command line is among a resource's attributes.
            resources[id(own)] = Resource(masked_attributes(own.attributes, masker), own.schema_url)
        yield _MaskedSpan(span, resources[id(own)], masker)


class _MaskedSpan(ReadableSpan):
    """It keeps the counts of what the original lost, which decide whether it can be mirrored."""

    def __init__(self, span: ReadableSpan, resource: Resource, masker: Masker) -> None:
        status = span.status
        if status.description:
            status = Status(status.status_code, masker.text(status.description))
        super().__init__(
            name=masker.text(span.name),
            context=span.context,
            parent=span.parent,
            resource=resource,
            attributes=masked_attributes(plain_attributes(span), masker),
            events=[
                Event(
                    masker.text(event.name),
                    masked_attributes(event.attributes, masker),
                    event.timestamp,
                )
                for event in span.events
            ],
            links=[
                Link(link.context, masked_attributes(link.attributes, masker))
                for link in span.links
            ],
            kind=span.kind,
            status=status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )
        self._lost = span.dropped_attributes, span.dropped_events, span.dropped_links

    @property
    def dropped_attributes(self) -> int:
        return self._lost[0]

    @property
    def dropped_events(self) -> int:
        return self._lost[1]

    @property
    def dropped_links(self) -> int:
        return self._lost[2]


def plain_attributes(span: ReadableSpan) -> dict[str, Any]:
    """A copy, which is several times quicker to go through than the span's own mapping."""
    proxy: Any = span.attributes
    values: dict[str, Any] = proxy.copy()
    return values


def masked_attributes(values: Mapping[str, Any] | None, masker: Masker) -> dict[str, Any]:
    masked = {}
    for name, value in (values or {}).items():
        if values and name.endswith(VALUE_ENDINGS):
            masked[name] = _masked(name, value, masker, paired_role(name, values.get))
        elif type(value) is int or (type(value) is str and len(value) <= _SHORT):
            masked[name] = _remembered(name, value, masker)
        else:
            masked[name] = _masked(name, value, masker)
    return masked


def _masked(name: str, value: object, masker: Masker, role: Role | None = None) -> object:
    if isinstance(value, str):
        return masker.attribute(name, value, role)
    role = masker.role(name) if role is None else role
    if type(value) is int and value.bit_length() < 64:
        return masker.integer(value, role) or value
    if isinstance(value, (list, tuple)):
        roles = item_roles(role, name, _texts(value))
        return tuple(map(_masked, repeat(""), value, repeat(masker), roles))
    if isinstance(value, Mapping):
        keys = list(map(str, value))
        roles = roles_in_mapping(role, keys, _texts(value.values()))
        return dict(
            zip(value, map(_masked, keys, value.values(), repeat(masker), roles), strict=True)
        )
    return value


def _texts(values: Iterable[object]) -> list[str | None]:
    return [each if isinstance(each, str) else None for each in values]


_remembered = functools.lru_cache(maxsize=1024)(_masked)

"""A masked copy of a finished span, whoever made it."""

import functools
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, Status

from shadowloop.rules.masking import Masker


class MaskedSpan(ReadableSpan):
    """It keeps the counts of what the original lost, which decide whether it can be mirrored."""

    def __init__(self, span: ReadableSpan, masker: Masker) -> None:
        description = span.status.description
        super().__init__(
            name=masker.text(span.name),
            context=span.context,
            parent=span.parent,
            resource=_masked_resource(span.resource, masker),
            attributes=masked_attributes(span.attributes, masker),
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
            status=Status(span.status.status_code, description and masker.text(description)),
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


def masked_attributes(values: Mapping[str, Any] | None, masker: Masker) -> dict[str, Any]:
    return {name: _masked(name, value, masker) for name, value in (values or {}).items()}


def _masked(name: str, value: object, masker: Masker) -> object:
    if isinstance(value, str):
        return masker.attribute(name, value)
    if type(value) is int and value.bit_length() < 64:
        return masker.integer(name, value) or value
    if isinstance(value, (list, tuple)):
        return tuple(_masked(name, each, masker) for each in value)
    return masked_attributes(value, masker) if isinstance(value, Mapping) else value


@functools.lru_cache(maxsize=16)
def _masked_resource(resource: Resource, masker: Masker) -> Resource:
    """A process's command line is among a resource's attributes."""
    return Resource(masked_attributes(resource.attributes, masker), resource.schema_url)

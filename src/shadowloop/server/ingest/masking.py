"""Masking facts before they are stored."""

import os
import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span

from shadowloop.formats.values import fields
from shadowloop.records.attributes import CONVERSATION
from shadowloop.records.base import is_derived_id
from shadowloop.records.errors import InputError
from shadowloop.records.privacy import Privacy
from shadowloop.records.runs import OperatorAction
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.masking.names import VALUE_ENDINGS, FieldRole, paired_role, roles_in_mapping
from shadowloop.rules.masking.structures import item_roles
from shadowloop.server.config.root import AttributeNames
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.facts.feedback import Feedback

_NOT_CONTENT = frozenset(
    {"agent", "version", "model", "source", "trial", "success", "role", "usage", "timestamp"}
)
# An integer attribute long enough for a phone or card number, as protobuf writes it.
_LONG_INTEGER = r"[\x04-\x09]\x18[\x80-\xff]{2,7}[\x01-\x7f]"
_BASE64 = re.compile(r"(?:\w+:)?[\w+/=\r\n-]+")


def key_for(privacy: Privacy) -> str:
    """Return the key for pseudonyms, which is empty if none is set."""
    return os.environ.get(privacy.key_env, "").strip()


def masker_for(privacy: Privacy, names: AttributeNames | None = None) -> Masker:
    """Return the masker of a command. It keeps the ids in the attributes given by `names`."""
    key = key_for(privacy)
    if privacy.needs_key and not key:
        raise InputError(
            f"[privacy] asks for pseudonyms, which need a key: set {privacy.key_env} to a long "
            "random text, the same here and wherever the SDK masks"
        )
    subjects = [name for name in (names.user, names.conversation) if name] if names else []
    return Masker(privacy, key, subjects)


def mask_facts(facts: Sequence[Fact], masker: Masker) -> list[Fact]:
    """Return the facts with their secrets and personal data masked.

    Most facts hold nothing to mask. One scan with Arrow's RE2 finds those, and they are not parsed.
    """
    bodies = pa.array([fact.body for fact in facts], pa.large_binary())
    suspects = pc.match_substring_regex(bodies, f"{masker.hint}|{_LONG_INTEGER}").to_pylist()
    envelopes = {
        envelope: _masked_envelope(envelope, masker)
        for envelope in {fact.envelope for fact in facts if fact.kind in ("span", "log")}
    }
    groups = {
        group: masker.attribute(CONVERSATION, group)
        for group in {fact.group for fact in facts if fact.group != fact.trace_id}
    }
    masked = []
    for fact, is_suspect in zip(facts, suspects, strict=True):
        group = fact.group if fact.group == fact.trace_id else groups[fact.group]
        envelope = envelopes.get(fact.envelope, fact.envelope)
        if fact.kind == "decision":
            # The fact is made anew, since its trace id must come from the masked case.
            fact = _masked_decision(OperatorDecision.of(fact), masker).as_fact()
        elif fact.kind == "feedback":
            fact = _masked_feedback(Feedback.of(fact), masker).as_fact()
        elif is_suspect or group != fact.group or envelope != fact.envelope:
            pieces = split_body(_masked_body(fact, masker))
            fact = fact._replace(group=group, pieces=pieces, envelope=envelope)
        masked.append(fact)
    return masked


def _masked_body(fact: Fact, masker: Masker) -> bytes:
    if fact.kind == "span":
        span = Span.FromString(fact.body)
        _mask_pairs(span.attributes, masker)
        for event in span.events:
            event.name = masker.text(event.name)
            _mask_pairs(event.attributes, masker)
        for link in span.links:
            _mask_pairs(link.attributes, masker)
        span.name = masker.text(span.name)
        if span.status.message:
            span.status.message = masker.text(span.status.message)
        return span.SerializeToString()
    if fact.kind == "log":
        record = LogRecord.FromString(fact.body)
        _mask_pairs(record.attributes, masker)
        _mask_value("", record.body, masker)
        return record.SerializeToString()
    return orjson.dumps(_masked_entry(orjson.loads(fact.body), masker))


def _masked_entry(entry: dict[str, Any], masker: Masker) -> dict[str, Any]:
    """Mask a transcript or one of its messages, except the fields that `import` validated."""
    masked: dict[str, Any] = {}
    for name, value in entry.items():
        if name.strip().lower() == "messages" and isinstance(value, list):
            masked[name] = [_masked_entry(dict(fields(message)), masker) for message in value]
        elif name.strip().lower() in _NOT_CONTENT:
            masked[name] = value
        elif name == "parts" and isinstance(value, list):
            masked[name] = _masked_parts(value, masker)
        elif isinstance(value, str):
            masked[name] = masker.attribute(name.strip().lower(), value)
        elif type(value) is int:
            masked[name] = masker.integer(value, masker.role(name.strip().lower())) or value
        else:
            written = masker.json(orjson.dumps(value).decode(), masker.role(name.strip().lower()))
            masked[name] = orjson.Fragment(written)
    return masked


def _masked_parts(parts: list[dict[str, Any]], masker: Masker) -> list[dict[str, Any]]:
    """Mask a message's parts, except the images and signatures, which one changed byte ruins."""
    encoded = [
        {
            name: value
            for name, value in part.items()
            if name.endswith("signature") or (name == "content" and part["type"] == "blob")
            if _BASE64.fullmatch(value or "")
        }
        for part in parts
    ]
    readable = [part | dict.fromkeys(kept) for part, kept in zip(parts, encoded, strict=True)]
    masked = orjson.loads(masker.json(orjson.dumps(readable).decode(), FieldRole.NONE))
    return [
        part | kept | {"type": original["type"]}
        for part, kept, original in zip(masked, encoded, parts, strict=True)
    ]


def _masked_decision(decision: OperatorDecision, masker: Masker) -> OperatorDecision:
    actions = tuple(
        OperatorAction(*(text and masker.text(text) for text in astuple(action)))
        for action in decision.actions
    )
    return replace(decision, case=masker.attribute("case", decision.case), actions=actions)


def _masked_feedback(feedback: Feedback, masker: Masker) -> Feedback:
    """Mask the id as a run's is masked, so that the two still match."""
    target_id = feedback.target_id
    if feedback.level == "run" and is_derived_id(target_id):
        target_id = target_id.lower()
    else:
        target_id = masker.attribute("", target_id, FieldRole.SUBJECT)
    comment = feedback.comment and masker.text(feedback.comment)
    return replace(feedback, target_id=target_id, comment=comment)


def _masked_envelope(envelope: bytes, masker: Masker) -> bytes:
    parsed = ResourceSpans.FromString(envelope)
    _mask_pairs(parsed.resource.attributes, masker)
    _mask_pairs(parsed.scope_spans[0].scope.attributes, masker)
    return parsed.SerializeToString()


def _mask_pairs(pairs: Sequence[KeyValue], masker: Masker) -> None:
    by_name: dict[str, AnyValue] = {}

    def text_of(name: str) -> str | None:
        if not by_name:
            by_name.update((pair.key, pair.value) for pair in pairs)
        return by_name[name].string_value if name in by_name else None

    for pair in pairs:
        name = pair.key
        role = paired_role(name, text_of) if name.endswith(VALUE_ENDINGS) else None
        _mask_value(name, pair.value, masker, role or masker.role(name))


def _mask_value(
    name: str, value: AnyValue, masker: Masker, role: FieldRole = FieldRole.NONE
) -> None:
    if text := value.string_value:
        if (masked := masker.attribute(name, text, role)) != text:
            value.string_value = masked
    elif value.HasField("int_value"):
        if mask := masker.integer(value.int_value, role):
            value.string_value = mask
    elif value.HasField("array_value"):
        items = value.array_value.values
        roles = item_roles(role, name, [entry.string_value for entry in items])
        for item, item_role in zip(items, roles, strict=True):
            _mask_value("", item, masker, item_role)
    elif value.HasField("kvlist_value"):
        pairs = value.kvlist_value.values
        keys, texts = [entry.key for entry in pairs], [entry.value.string_value for entry in pairs]
        for pair, item_role in zip(pairs, roles_in_mapping(role, keys, texts), strict=True):
            _mask_value(pair.key, pair.value, masker, item_role)

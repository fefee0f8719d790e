"""Which of an agent's runs a candidate or a judge takes."""

from collections.abc import Mapping

from shadowloop.records.ids import derive_id
from shadowloop.records.samples import SampleKeys


def is_sampled(conversation: str, share: float) -> bool:
    """By conversation alone: its turns stay together, and a smaller sample lies within a larger."""
    return int(derive_id("sample", conversation)[:13], 16) / 16**13 < share


def has_labels(labels: Mapping[str, str], keys: SampleKeys) -> bool:
    return all(labels.get(name) in values for name, values in keys.only.items())

"""Telling which imported chats are new, so that no run and no model call is counted twice."""

from collections.abc import Iterable
from typing import Literal

import orjson

from shadowloop.server.facts.chats import revision_of
from shadowloop.server.facts.fact import Fact

Novelty = Literal["new", "updated", "known"]


class KnownChats:
    """The chats that a store has, and those that an import has added so far.

    Args:
        stored: The trace id and the envelope of each stored transcript.
    """

    def __init__(self, stored: Iterable[tuple[str, bytes]]) -> None:
        self._revisions: dict[str, list[int]] = {}
        self._step_owners: dict[str, str] = {}
        for trace_id, envelope in stored:
            revision = revision_of(envelope)
            self._revisions[trace_id] = max(revision, self._revisions.get(trace_id, []))
            if revision:
                self._step_owners.update(dict.fromkeys(orjson.loads(envelope)["steps"], trace_id))

    def admit(self, fact: Fact) -> tuple[Novelty, Fact]:
        """Return whether a transcript adds anything, and the fact to store if it does.

        A resumed session repeats the steps of an earlier one. They stay with the run that had them
        first, and are only history in the other.
        """
        revision, known = revision_of(fact.envelope), self._revisions.get(fact.trace_id)
        if known is not None and revision <= known:
            return "known", fact
        if revision:
            envelope = orjson.loads(fact.envelope)
            steps = envelope["steps"]
            copied = [
                steps.pop(key)
                for key in list(steps)
                if self._step_owners.setdefault(key, fact.trace_id) != fact.trace_id
            ]
            if copied and not steps:
                return "known", fact
            fact = fact._replace(envelope=orjson.dumps(envelope | {"copied": copied}))
        self._revisions[fact.trace_id] = revision
        return "new" if known is None else "updated", fact

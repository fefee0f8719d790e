"""Whom a trace is about, and which other traces must leave the store with it."""

from typing import Literal, NamedTuple

from shadowloop.records.base import derive_id
from shadowloop.records.privacy import contains_shared_mask, mask_kinds
from shadowloop.server.facts.decisions import decisions_trace_id
from shadowloop.server.pipeline.feedback import identities
from shadowloop.server.pipeline.traces import Trace
from shadowloop.server.storage.state_files import Erased

ANY_AGENT, NO_AGENT = "*", ""

ErasedAs = Literal["user", "name"]


def conversation_name(conversation_id: str, agent: str) -> str:
    """Return the digest by which `erase` finds a conversation's traces."""
    return derive_id("conversation", agent, conversation_id)


def user_name(user_id: str, agent: str) -> str:
    """Return the digest by which `erase` finds a user's traces."""
    return derive_id("user", agent, user_id)


def masked_name(of: Literal["user", "conversation"], kind: str, has_key: bool, agent: str) -> str:
    """Return the name of all traces whose user or conversation has a mask of this kind.

    Nothing is erased by it. It tells `erase` what it may have missed.
    """
    return derive_id("masked", of, kind, "pseudonym" if has_key else "shared", agent)


class Subjects(NamedTuple):
    """The digests by which erasure finds a trace, and the traces that must go with it."""

    names: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    conversations: tuple[str, ...] = ()
    """The names of the other turns of its conversations."""
    dependents: tuple[str, ...] = ()
    """The names of what repeats it or is about it, such as decisions, feedback and trials."""
    began_ns: int = 0

    def erased_as(self, erased: Erased) -> ErasedAs | None:
        """Return the way in which the trace has been erased, or None if it has not."""
        if any(erased.covers(user, self.began_ns) for user in self.users):
            return "user"
        return "name" if any(map(erased.covers, self.names)) else None


def subjects_of(trace: Trace) -> Subjects:
    """Return whom a trace is about."""
    runs, fingerprints = trace.runs, trace.fingerprints
    agents = {run.agent for run in runs} or {given.agent for given in trace.feedback} or {NO_AGENT}
    names = {trace.trace_id, *fingerprints.lone}
    conversations, dependents = set(), set(fingerprints.claimed)
    for run in runs:
        # A run that is part of no conversation stands for one, under its case and its own id.
        for name in {run.conversation_id} if run.conversation_id else {run.case_id, run.run_id}:
            names.update(conversation_name(name, agent) for agent in (run.agent, ANY_AGENT))
        if run.conversation_id:
            conversations.add(conversation_name(run.conversation_id, run.agent))
            conversations.add(conversation_name(run.conversation_id, NO_AGENT))
        dependents |= {decisions_trace_id(run.agent, run.case_id), _drawn_from(run.run_id)}
    ids = {*trace.lost_ids, *trace.conversations, *(run.case_id for run in runs)}
    dependents.update(target.trace_id for run in identities(runs) for target in run.targets)
    # Feedback goes by the id that it names, so that it can be erased although it has no run.
    with_feedback = {feedback.target_id for feedback in trace.feedback}
    ids |= with_feedback
    for named in with_feedback:
        if not contains_shared_mask(named):
            names.update(conversation_name(named, agent) for agent in (*agents, ANY_AGENT))
    for named in trace.conversations - {run.conversation_id for run in runs}:
        if contains_shared_mask(named):
            continue
        names.update(conversation_name(named, agent) for agent in (*agents, ANY_AGENT))
        if not runs:
            conversations.add(conversation_name(named, ANY_AGENT))
    if log := trace.replay_log:
        if log.plan and log.plan.case.run_id:
            names.add(_drawn_from(log.plan.case.run_id))
        for by_condition in log.replay.trials.values() if log.replay else ():
            dependents.update(*by_condition.values())
    users = {user_name(user, agent) for user in trace.users for agent in (*agents, ANY_AGENT)}
    for agent in (*agents, ANY_AGENT):
        for user in trace.users:
            names.update(masked_name("user", *kind, agent) for kind in mask_kinds(user))
        for name in ids:
            names.update(masked_name("conversation", *kind, agent) for kind in mask_kinds(name))
    return Subjects(
        tuple(sorted(names)),
        tuple(sorted(users)),
        tuple(sorted(conversations)),
        tuple(sorted(dependents)),
        trace.began_ns,
    )


def _drawn_from(run_id: str) -> str:
    return derive_id("drawn from", run_id)

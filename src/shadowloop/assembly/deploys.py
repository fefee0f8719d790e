"""Find deploys and rollbacks in the order of an agent's live conversations.

The rule reads no clock, so the same conversations always give the same deploys.
`docs/deploys.md` explains it to users.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

WINDOW = 100
"""How many conversations each decision looks at. The counts below are out of these."""

_MAJORITY = 80
_LONG_STREAK = 20
_SHORT_STREAK = 5
_SILENCE_NS = 600 * 10**9


class FirstSeen(NamedTuple):
    """A run that may be its agent's first. The checkpoint stores these fields, in this order."""

    received_ns: int
    started_ns: int
    version: str | None
    run_digest: str  # not its id, since this outlasts its erasure


class LiveConversation(NamedTuple):
    order_ns: int
    """When it began. Those without times come before all others, in order of arrival."""
    received_ns: int
    version: str | None
    is_repeated: bool
    """Whether its case was tried again later, as the cases of a test suite are."""


class Deploy(NamedTuple):
    """The point at which a version took over the traffic."""

    order_ns: int
    version: str | None


def find_deploys(
    conversations: Sequence[LiveConversation],
    *,
    from_ns: int,
    serving: str | None,
    first_seen: FirstSeen,
) -> Iterator[Deploy]:
    """Yield the deploys at or after `from_ns`.

    Args:
        conversations: In order, with the `WINDOW` before `from_ns` if there are that many.
        from_ns: Where to start deciding.
        serving: The version that had the traffic just before `from_ns`.
        first_seen: The first run of this agent that the store received.
    """
    versions = [conversation.version for conversation in conversations]
    for end, conversation in enumerate(conversations, start=1):
        if conversation.version == serving or conversation.order_ns < from_ns:
            continue
        window = slice(max(end - WINDOW, 0), end)
        if _has_most_traffic(versions[window], serving) or _serves_alone(
            conversations[window], versions[window], first_seen
        ):
            serving = conversation.version
            yield Deploy(conversation.order_ns, serving)


def _has_most_traffic(versions: list[str | None], serving: str | None) -> bool:
    """Whether the last version has a large majority, or leads now that `serving` has gone."""
    count = versions.count(versions[-1])
    if len(versions) == WINDOW and serving not in versions:
        # A version that is new with every conversation would otherwise be a deploy each time.
        return count > 1 and count == max(map(versions.count, set(versions)))
    return count >= _MAJORITY


def _serves_alone(
    window: Sequence[LiveConversation], versions: list[str | None], first_seen: FirstSeen
) -> bool:
    """Whether the last version has had so many conversations in a row that it is no chance."""
    last = window[-1]
    # The agent's first run needs no streak, or importing older logs would displace its version.
    is_first_run = (
        last.received_ns <= first_seen.received_ns and last.order_ns <= first_seen.started_ns
    )
    if not is_first_run and versions[-_SHORT_STREAK:] != [last.version] * _SHORT_STREAK:
        return False
    *earlier, streak = (len(list(own)) for name, own in groupby(versions) if name == last.version)
    # One earlier streak is a rollback. More mean that the version has been sharing the traffic.
    is_clean_switch = len(earlier) <= 1
    last_other = window[max(len(window) - streak - 1, 0)]
    others_are_silent = last.order_ns - last_other.order_ns >= _SILENCE_NS
    if streak >= _LONG_STREAK:
        return is_clean_switch or others_are_silent
    return is_clean_switch and (others_are_silent or is_first_run)


def live_versions(conversations: Sequence[LiveConversation], deployed_ns: int) -> list[str | None]:
    """Return the versions of the newest conversations since the last deploy, the newest first.

    There are none if most of those conversations turned out to be trials.
    """
    recent = [each for each in conversations[-WINDOW:] if each.order_ns >= deployed_ns]
    if 2 * sum(each.is_repeated for each in recent) >= len(recent):
        return []
    return list(dict.fromkeys(each.version for each in reversed(recent)))

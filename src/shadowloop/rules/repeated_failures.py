"""Notice calls of one tool that differ a little and keep getting the same failure."""

from shadowloop.records.formats.values import parse_json
from shadowloop.records.frozen import record
from shadowloop.records.limits import Limits
from shadowloop.rules.arguments import matches
from shadowloop.rules.call_results import words_of
from shadowloop.rules.repeats import Excess, most_tries


@record
class Attempt:
    """A call's arguments, as far as they are compared with those of other attempts."""

    tool: str
    words: frozenset[int]
    commands: frozenset[int]
    """Hashes of the arguments that have several words, as a command or a query has."""
    command_words: frozenset[int]

    @classmethod
    def of(cls, tool: str, arguments: str) -> "Attempt":
        commands = [text for text in _texts(parse_json(arguments), depth=4) if " " in text.strip()]
        hashes = frozenset(map(hash, commands))
        return cls(tool, words_of(arguments), hashes, words_of(" ".join(commands)))

    def resembles(self, other: "Attempt") -> bool:
        """Return whether two commands share at least half of the shorter one's words."""
        shared = len(self.command_words & other.command_words)
        shorter = min(len(self.command_words), len(other.command_words))
        return 0 < shorter <= 2 * shared


@record
class Failures:
    """The last failed call, and how many steps running have had its failure."""

    last: Attempt
    words: frozenset[int]
    times: int = 1
    variations: int = 0
    """How many of those steps varied the command of the step before."""

    def excess(self, tool: str, arguments: str, limits: Limits) -> Excess | None:
        """Describe why one more such call is too many. A different approach never is.

        Calls that differ in an id or a path are the items of a batch, of which many may fail.
        They have the budget of a poll.
        """
        if limits.max_repeats is None or tool != self.last.tool:
            return None
        is_varied = 2 * self.variations >= self.times
        limit = most_tries(limits.max_repeats) if is_varied else limits.max_polls
        if limit is None or self.times < limit or matches(tool, tuple(limits.polling)):
            return None
        if is_varied and not Attempt.of(tool, arguments).resembles(self.last):
            return None
        detail = f"{tool} got the same failure {self.times} times running (limit {limit})"
        return Excess("repeated_call", detail)


def after_failure(earlier: Failures | None, attempt: Attempt, failure: str) -> Failures:
    """Return the state after a failed call. A failure that only quotes its call is the same one."""
    words = words_of(failure)
    if earlier is None or earlier.last.tool != attempt.tool:
        return Failures(attempt, words)
    if not words ^ earlier.words <= attempt.words | earlier.last.words:
        return Failures(attempt, words)
    is_varied = attempt.commands != earlier.last.commands and attempt.resembles(earlier.last)
    variations = earlier.variations + is_varied
    return Failures(attempt, words, earlier.times + 1, variations)


def _texts(value: object, depth: int) -> list[str]:
    if isinstance(value, str):
        return [value]
    if depth == 0 or not isinstance(value, (dict, list)):
        return []
    inner = value.values() if isinstance(value, dict) else value
    texts = [text for each in inner for text in _texts(each, depth - 1)]
    # A list of strings is how many tools take a command.
    return [" ".join(texts)] if isinstance(value, list) else texts

"""The gate's input: one candidate's conversations, and which of them have settled."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shadowloop.server.comparison.decisions import Aspect
from shadowloop.server.comparison.divergence import has_labels, is_sampled
from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.config.assertions import JudgedRules
from shadowloop.server.gate.results import GateTarget
from shadowloop.server.stats.betting import Floats

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]


_RATES = ("candidate_low", "candidate_high", "control_low", "control_high")
_SCORE_COLUMNS = (
    *_RATES,
    *(f"{name}_total" for name in _RATES),
    "is_open",
    "differs",
    "control_differs",
)


SettingSource = Literal["configured", "default", "off", "none"]
"""Where a control's or a judge's setting comes from. "none" means that there is no default."""

# If the reference was repeated in a smaller share of the cases, those trials are no control.
_MIN_SHARE_WITH_CONTROL = 0.1
_TIME_RESOLUTION_S = 1e-3
"""The transcripts of one import begin within this time of each other."""


class AspectScores:
    """One aspect's scores in each conversation, with an attribute for each score column.

    An aspect is one way to differ, such as missing a call to one tool. Scores are zero where no
    side differs. `differs` is NaN where that is unknown.
    """

    def __init__(self, conversations: int, rows: Indices, columns: Mapping[str, Floats]) -> None:
        self._conversations, self._rows, self._columns = conversations, rows, columns

    def __getattr__(self, name: str) -> Floats:
        # Most conversations have no score, so a column is filled out only while it is in use.
        column = np.zeros(self._conversations)
        if len(self._rows):
            column[self._rows] = self._columns[name]
        return column


class GateConversations:
    """One candidate's summary rows, in the order in which their conversations began.

    For trials, a row is a case with all its trials. The columns are described in
    `pipeline/pair_summaries.py`.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._columns: dict[str, Floats] = {}

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, name: str) -> Floats:
        """Return a column as numbers. NaN is unknown."""
        if name not in self._columns:
            self._columns[name] = _floats(self.table[name])
        return self._columns[name]

    def first(self, count: int) -> "GateConversations":
        """Return the first `count` conversations."""
        return self if count == len(self) else GateConversations(self.table.slice(0, count))

    def flags(self, name: str) -> Flags:
        """Return which rows have a positive or true value in a column."""
        return self[name] > 0

    def has_text(self, name: str, *values: str) -> Flags:
        """Return which rows have one of these values in a column of text."""
        return _floats(pc.is_in(self.table[name], pa.array(values))) > 0

    def starts_with(self, name: str, text: str) -> Flags:
        return _floats(pc.starts_with(self.table[name], text)) > 0

    def counts_of(self, name: str) -> Counter[str]:
        """Return how often each text occurs in a column of lists."""
        counts = pc.value_counts(pc.list_flatten(self.table[name])).to_pylist()
        return Counter(dict(sorted((row["values"], row["counts"]) for row in counts)))

    def lists_any(self, name: str, *values: str) -> Flags:
        """Return which rows have any of these in a column of lists."""
        column = self.table[name].combine_chunks()
        is_wanted = pc.is_in(column.flatten(), pa.array(values, pa.string()))
        found = np.zeros(len(self), np.bool_)
        found[pc.list_parent_indices(column).filter(is_wanted).to_numpy()] = True
        return found

    @cached_property
    def is_compared(self) -> Flags:
        """The conversations that the limits are tested on.

        One that a budget or an outage interrupted is left out until it is complete. That adds no
        bias, because it does not depend on what the candidate answered.
        """
        return self.flags("decisions") & ~(
            self.flags("deferred_steps") | self.flags("pending_steps")
        )

    @cached_property
    def has_control(self) -> Flags:
        """The conversations that the current control has answered."""
        return self.flags("has_control") & ~self.flags("lacks_current_control")

    @cached_property
    def success_loss(self) -> Floats:
        """How much more often the reference succeeded. NaN where an outcome is unknown."""
        return self["reference_success"] - self["success"]

    @property
    def aspects(self) -> list[Aspect]:
        """The aspects in which any side differs in any conversation."""
        return sorted(self._scores)

    def scores(self, aspect: Aspect) -> AspectScores:
        return self._scores.get(aspect) or AspectScores(len(self), np.zeros(0, np.int64), {})

    @cached_property
    def segments(self) -> Mapping[str, Indices]:
        """The rows that have each label, keyed by `name = value`."""
        encoded = self.table["labels"].combine_chunks().dictionary_encode()
        rows_by_code = _positions_by_code(encoded.indices.to_numpy())
        parts_by_segment = defaultdict(list)
        for labels, rows in zip(encoded.dictionary.to_pylist(), rows_by_code, strict=True):
            for name, value in orjson.loads(labels).items():
                parts_by_segment[f"{name} = {value}"].append(rows)
        return {segment: np.concatenate(parts) for segment, parts in parts_by_segment.items()}

    @cached_property
    def _scores(self) -> Mapping[Aspect, AspectScores]:
        column = self.table["scores"].combine_chunks()
        flat, rows = column.flatten(), pc.list_parent_indices(column).to_numpy()
        if not len(flat):
            return {}
        columns = {name: _floats(flat.field(name)) for name in _SCORE_COLUMNS}
        # Scores that were measured beside an earlier control fall back to the first draw alone.
        is_stale, differs = self.flags("lacks_current_control")[rows], columns["differs"]
        without_control = {"candidate_low": differs == 1, "candidate_high": differs != 0}
        for name in set(_SCORE_COLUMNS) - {"is_open", "differs"} if is_stale.any() else ():
            columns[name] = np.where(
                is_stale, without_control.get(name.removesuffix("_total"), 0), columns[name]
            )
        names = pc.binary_join_element_wise(*map(flat.field, Aspect._fields), "\0")
        by_aspect = {}
        for members in _positions_by_code(names.dictionary_encode().indices.to_numpy()):
            aspect = Aspect(*(flat.field(name)[members[0]].as_py() for name in Aspect._fields))
            aspect_columns = {name: values[members] for name, values in columns.items()}
            by_aspect[aspect] = AspectScores(len(self), rows[members], aspect_columns)
        return by_aspect


def _floats(column: pa.ChunkedArray | pa.Array) -> Floats:
    values: Floats = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values


def _positions_by_code(codes: Indices) -> list[Indices]:
    """Return the positions of each code, for codes that count from 0."""
    if not len(codes):
        return []
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


class UnfinishedTrials(NamedTuple):
    """How many of a recorded version's trials have not come to an end."""

    unfinished: int = 0
    trials: int = 0

    @property
    def share(self) -> float:
        return self.unfinished / max(self.trials, 1)


@dataclass(frozen=True, kw_only=True)
class GateEvidence:
    """Everything that the gate has read from the store about one candidate."""

    target: GateTarget
    conversations: GateConversations
    control: SettingSource = "none"
    judge: SettingSource = "none"
    judged_rules: JudgedRules | None = None
    is_human_reference: bool = False
    reference_write_tools: Collection[str] = ()
    """The write tools that the reference has ever used."""
    live_versions: Sequence[str] = ()
    """The versions that get live traffic. It is empty if the reference need not be live."""
    unfinished: UnfinishedTrials = field(default_factory=UnfinishedTrials)
    reference_unfinished: UnfinishedTrials = field(default_factory=UnfinishedTrials)
    budget_notes: Sequence[str] = ()
    """A sentence on each budget that ran out and left some evidence missing."""
    unshadowed_began_s: Sequence[float] = ()
    """The start time of each conversation that should get a shadow and has none yet."""
    expires_s: float = math.inf
    """When a shadow is no longer expected for one of those, so the store must be read again."""

    @property
    def has_control(self) -> bool:
        """Whether there is a noise floor. A configured control counts before it has answered."""
        rows = self.conversations
        compared = rows.flags("judged_steps") | (self.target.basis == "trials")
        answered = (rows.has_control & compared).sum()
        min_answered = _MIN_SHARE_WITH_CONTROL * compared.sum()
        return self.control == "configured" or bool(answered and answered >= min_answered)

    @property
    def has_judge(self) -> bool:
        """Whether a judge has been asked about any of the conversations."""
        return bool(self.conversations.flags("asked_questions").any())

    @cached_property
    def awaits_verdicts(self) -> Flags:
        """The conversations in which the judge of assertions has yet to read a side."""
        rules, table = self.judged_rules, self.conversations.table
        awaits = np.zeros(len(table), np.bool_)
        if rules:
            keys, awaited = table["sample_key"].to_pylist(), table["awaited_verdicts"].to_pylist()
            awaits[:] = [
                any(has_labels(orjson.loads(labels), rules) for labels in of_runs)
                and is_sampled(key, rules.sample)
                for key, of_runs in zip(keys, awaited, strict=True)
            ]
        return awaits

    def is_open(self, limits: GateLimits, now_s: float) -> Flags:
        """Return which conversations may go on, or still lack a shadow or a judge's answer."""
        rows = self.conversations
        is_open = rows.flags("can_continue") & (rows["active_s"] > now_s - limits.settle_after_s)
        is_open |= rows.flags("pending_steps")
        # A default control or judge is waited for once it has shown that it is running.
        lacks_control = rows.flags("awaits_control") | rows.flags("lacks_current_control")
        lacks_control &= rows.flags("judged_steps")
        has_begun = (rows.flags("judged_steps") & ~lacks_control).any()
        if self.control == "configured" or (self.control == "default" and has_begun):
            is_open |= lacks_control
        if self.judge != "off" and self.has_judge:
            is_open |= rows.flags("unasked_questions")
        if limits.max_added_assertion_failures is not None:
            is_open |= self.awaits_verdicts
        return is_open

    def count_settled(self, limits: GateLimits, now_s: float) -> int:
        """Return how many conversations come before the first that is open and not yet overdue.

        Skipping an open one would favour short conversations and quick answers, which differ least.
        """
        rows = self.conversations
        # Shadowing stored runs starts the wait afresh, or none of them would be waited for.
        waited_from_s: Floats = np.fmax(rows["began_s"], rows["first_shadow_s"])
        blocks = self.is_open(limits, now_s) & (waited_from_s > now_s - limits.longest_wait_s)
        due = (began for began in self.unshadowed_began_s if began > now_s - limits.longest_wait_s)
        blocks |= rows["began_s"] > min(due, default=math.inf) + _TIME_RESOLUTION_S
        return int(blocks.argmax()) if blocks.any() else len(rows)

"""What a reader must know before trusting an agent's loop figures."""

from collections.abc import Iterator, Sequence

from shadowloop.analytics.loops.figures import Slice
from shadowloop.analytics.loops.projection import DAY_S, length_of_time
from shadowloop.analytics.loops.slicing import MOST_SLICES, Slicing
from shadowloop.records.words import counted


def on_outcomes(overall: Slice) -> Iterator[str]:
    unknown = overall.tasks - overall.success.total
    if not overall.labelled:
        yield (
            "No run has a success label, so success here only means ending without an error or a "
            "trip. Label runs with sl.annotate(success=...)."
        )
    elif unknown:
        least = overall.success.hits / overall.tasks
        most = 1 - overall.costs.failures / overall.tasks
        yield (
            f"Success rates leave out {counted(unknown, 'task')} with no label. "
            f"Of all {overall.tasks:,}, between {least:.1%} and {most:.1%} succeeded."
        )


def on_costs(overall: Slice, timed_tasks: int) -> Iterator[str]:
    costs = overall.costs
    if costs.priced_tasks < overall.tasks and (costs.priced_tasks or costs.failures_usd):
        yield (
            f"Model spend leaves out {counted(overall.tasks - costs.priced_tasks, 'task')} with no "
            f"usage or no known price, {costs.failures - costs.priced_failures:,} of them failed."
        )
    if costs.projection and timed_tasks < overall.tasks:
        untimed = counted(overall.tasks - timed_tasks, "task")
        yield f"Projections leave out {untimed} with no time."
    if costs.projection and costs.projection.span_s < 7 * DAY_S:
        span = length_of_time(costs.projection.span_s)
        yield f"Projections rest on {span}: less than a week, so other weekdays may differ."


def on_slices(
    slicing: Slicing, names: int, labels: Sequence[str], slices: Sequence[Slice]
) -> Iterator[str]:
    if names > MOST_SLICES:
        yield (
            f"{slicing.noun} has {names:,} values: the {MOST_SLICES} with most tasks are shown, "
            "and the others together."
        )
    if slicing.label and all(each.kind == "unknown" for each in slices):
        present = f"The labels are {', '.join(labels)}." if labels else "No run has any."
        yield f'No run has the label "{slicing.label}". {present}'

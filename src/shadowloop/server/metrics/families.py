"""The definitions of the counters and histograms that are read from the store."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

# A family's name, and its labels' values. A histogram's has one more: a bucket's number, or SUM.
Series = tuple[str, tuple[str, ...]]
SUM = "sum"
Values = Mapping[tuple[str, ...], float]


class CounterSpec(NamedTuple):
    """A counter whose value is `column` of a query in sql/, labelled by its columns `labels`.

    A NULL value makes no series.
    """

    query: str
    column: str
    labels: tuple[str, ...]
    description: str


class HistogramSpec(NamedTuple):
    """A histogram of `figure`, which is a column of `runs`."""

    figure: str
    bounds: Sequence[float]
    description: str


VERSION = ("agent", "version")
_TOOL, _RULE = ("agent", "tool"), (*VERSION, "rule")
_PAIR = ("agent", "reference", "candidate", "role", "unit", "kind")

COUNTERS = {
    "runs": CounterSpec("runs", "runs", (*VERSION, "status", "success"), "Live runs that ended."),
    "steps": CounterSpec("usage", "steps", VERSION, "Steps of live runs."),
    "input_tokens": CounterSpec("usage", "input_tokens", VERSION, "Input tokens, as reported."),
    "output_tokens": CounterSpec("usage", "output_tokens", VERSION, "Output tokens, as reported."),
    "cost_usd": CounterSpec("usage", "cost_usd", VERSION, "Cost of the runs whose cost is known."),
    "unpriced_runs": CounterSpec("usage", "unpriced_runs", VERSION, "Runs whose cost is unknown."),
    "runs_with_trips": CounterSpec("usage", "runs_with_trips", VERSION, "Runs with any trip."),
    "runs_with_assertion_failures": CounterSpec(
        "usage", "runs_with_assertion_failures", VERSION, "Runs that broke any assertion."
    ),
    "tool_calls": CounterSpec("tools", "calls", _TOOL, "Tool calls of live runs."),
    "tool_failures": CounterSpec("tools", "failures", _TOOL, "Tool calls that failed."),
    "trips": CounterSpec("findings", "trips", _RULE, "Runs that tripped this breaker rule."),
    "assertion_failures": CounterSpec(
        "findings", "assertion_failures", _RULE, "Runs that broke this assertion."
    ),
    "comparisons": CounterSpec(
        "comparisons", "comparisons", _PAIR, "Comparisons with the reference."
    ),
    "divergences": CounterSpec(
        "comparisons", "divergences", _PAIR, "Those that diverged; the control's are the floor."
    ),
    "shadow_steps": CounterSpec(
        "shadow_steps",
        "steps",
        ("agent", "candidate", "mode", "result"),
        "What became of the steps that were chosen for a candidate.",
    ),
    "shadow_cost_usd": CounterSpec(
        "shadow_spend", "usd", ("agent", "candidate"), "What shadows and judges were charged."
    ),
}
HISTOGRAMS = {
    "run_duration_seconds": HistogramSpec(
        "duration_s", (0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 900), "A run's duration."
    ),
    "run_steps": HistogramSpec(
        "steps", (1, 2, 3, 5, 8, 12, 20, 30, 50, 100, 250), "A run's steps."
    ),
    "run_peak_context_tokens": HistogramSpec(
        "peak_context_tokens",
        [1000 * 2**power for power in range(11)],
        "A run's largest context, as reported.",
    ),
}


def gauge(name: str, description: str, labels: str, values: Values) -> Metric:
    """Return a gauge with these values. `labels` holds the label names, separated by spaces."""
    family = GaugeMetricFamily(f"shadowloop_{name}", description, labels=labels.split())
    for label_values, value in sorted(values.items()):
        family.add_metric(label_values, value)
    return family


def labels_of(series: Series) -> dict[str, str]:
    name, values = series
    return dict(zip(COUNTERS[name].labels if name in COUNTERS else VERSION, values, strict=False))


def as_families(counts: Mapping[Series, float]) -> Iterator[Metric]:
    """Yield the counts as Prometheus counters and histograms."""
    by_name: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for (name, labels), count in sorted(counts.items()):
        by_name[name][labels] = count
    for name, spec in COUNTERS.items():
        counter = CounterMetricFamily(f"shadowloop_{name}", spec.description, labels=spec.labels)
        for labels, count in by_name[name].items():
            counter.add_metric(labels, count)
        yield counter
    for name, histogram in HISTOGRAMS.items():
        yield _histogram(name, histogram, by_name[name])


def _histogram(name: str, spec: HistogramSpec, cells: Mapping[tuple[str, ...], float]) -> Metric:
    histogram = HistogramMetricFamily(f"shadowloop_{name}", spec.description, labels=VERSION)
    bounds = [*map(floatToGoString, spec.bounds), "+Inf"]
    for labels in dict.fromkeys(cell[:-1] for cell in cells):
        buckets = [(bound, cells[*labels, str(number)]) for number, bound in enumerate(bounds)]
        histogram.add_metric(labels, buckets, cells[*labels, SUM])
    return histogram

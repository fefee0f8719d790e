"""Write the Grafana dashboards in grafana/. Run it with `uv run python dashboards/build.py`."""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import BigValueGraphMode, BigValueTextMode

FOLDER = Path(__file__).parent / "grafana"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")

AGENT = 'agent=~"$agent"'
VERSION = f'{AGENT}, version=~"$version"'
CANDIDATE = f'{AGENT}, candidate=~"$candidate"'
INSTANCE = 'instance=~"$instance"'


def rate(metric: str, where: str, by: str) -> str:
    return f"sum by ({by}) (rate(shadowloop_{metric}{{{where}}}[$__rate_interval]))"


def total(metric: str, where: str) -> str:
    return f"sum(increase(shadowloop_{metric}{{{where}}}[$__range]))"


def per_run(metric: str, where: str = VERSION) -> str:
    runs = rate("runs_total", VERSION, "agent, version")
    return share(rate(metric, where, "agent, version"), runs)


def share(part: str, whole: str) -> str:
    """Zero where the part has no series yet, and nothing where the whole is zero."""
    return f"({part} or 0 * {whole}) / ({whole} > 0)"


def quantile(level: float, histogram: str, where: str, by: str) -> str:
    return f"histogram_quantile({level}, {rate(f'{histogram}_bucket', where, f'le, {by}')})"


def chart(title: str, unit: str, *lines: tuple[str, str], note: str = "") -> timeseries.Panel:
    """Each line is a query and its legend."""
    legend = common.VizLegendOptions().show_legend(True)
    panel = timeseries.Panel().title(title).description(note).datasource(SOURCE).unit(unit)
    for letter, (query, name) in zip("ABCD", lines, strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name))
    return panel.axis_soft_min(0).legend(legend).span(8).height(8)


def figure(title: str, unit: str, query: str, *, red_from: float | None = None) -> stat.Panel:
    steps = [model.Threshold(color="text")]
    if red_from is not None:
        steps.append(model.Threshold(red_from, "red"))
    colours = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    return (
        stat.Panel()
        .title(title)
        .datasource(SOURCE)
        .unit(unit)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(BigValueGraphMode.NONE)
        .thresholds(colours)
        .span(4)
        .height(4)
    )


def names(title: str, query: str, legend: str) -> stat.Panel:
    """A tile with the name of each series that the query has now."""
    target = prometheus.Dataquery().ref_id("A").expr(query).legend_format(legend).instant()
    panel = figure(title, "none", query).targets([target])
    return panel.text_mode(BigValueTextMode.NAME).no_value("None").span(24)


def variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .datasource(SOURCE)
        .query(f"label_values(shadowloop_{series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )


def board(
    name: str,
    variables: list[dashboard.QueryVariable],
    rows: dict[str, list[stat.Panel | timeseries.Panel]],
) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("shadowloop").type(model.DashboardLinkType.DASHBOARDS)
    built = (
        dashboard.Dashboard(f"shadowloop: {name}")
        .uid(f"shadowloop-{name}")
        .tags(["shadowloop"])
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["shadowloop"]).keep_time(True))
        .variables([dashboard.DatasourceVariable("datasource").type("prometheus"), *variables])
    )
    number = 0
    for title, panels in rows.items():
        built.with_row(dashboard.Row(title).id(number := number + 1))
        for panel in panels:
            built.with_panel(panel.id(number := number + 1))
    return built


def agents() -> dashboard.Dashboard:
    by, name = "agent, version", "{{agent}} {{version}}"
    runs = total("runs_total", VERSION)
    succeeded, labelled = f'{VERSION}, success="true"', f'{VERSION}, success!="unknown"'

    def spread(title: str, unit: str, histogram: str) -> timeseries.Panel:
        levels = {"median": 0.5, "p95": 0.95, "p99": 0.99}
        lines = (
            (quantile(level, histogram, VERSION, by), f"{name} {word}")
            for word, level in levels.items()
        )
        return chart(title, unit, *lines)

    def by_rule(title: str, metric: str) -> timeseries.Panel:
        query = f"60 * {rate(metric, VERSION, 'agent, rule')}"
        return chart(title, "short", (query, "{{agent}} {{rule}}")).no_value("None")

    tripped = share(total("runs_with_trips_total", VERSION), runs)
    broken = share(total("runs_with_assertion_failures_total", VERSION), runs)
    failing = share(
        *(rate(f"tool_{counter}_total", AGENT, "agent, tool") for counter in ("failures", "calls"))
    )
    success = share(rate("runs_total", succeeded, by), rate("runs_total", labelled, by))
    priced = f"{rate('runs_total', VERSION, by)} - {rate('unpriced_runs_total', VERSION, by)}"
    # For a moment, both the replica that showed a gauge and its successor have it.
    firing = f"sum(max by (agent, rule) (shadowloop_alerts_firing{{{AGENT}}})) or vector(0)"
    drifting = f"sum(max by (agent) (shadowloop_drift{{{AGENT}}}))"
    rows = {
        "At a glance": [
            figure("Alerts firing", "none", firing, red_from=1),
            figure("Agents drifting", "none", drifting, red_from=1),
            figure("Runs", "short", f"round({runs})"),
            figure("Runs with a trip", "percentunit", tripped, red_from=0.05),
            figure("Runs that broke an assertion", "percentunit", broken, red_from=0.05),
            figure("Cost", "currencyUSD", total("cost_usd_total", VERSION)),
        ],
        "Outcomes": [
            chart(
                "Runs a minute",
                "short",
                (f"60 * {rate('runs_total', VERSION, 'agent, status')}", "{{agent}} {{status}}"),
            ),
            chart("Success", "percentunit", (success, name), note="Of the runs that say."),
            chart(
                "Errors",
                "percentunit",
                (per_run("runs_total", f'{VERSION}, status="error"'), name),
            ),
            by_rule("Trips a minute", "trips_total"),
            by_rule("Assertion failures a minute", "assertion_failures_total"),
            chart("Tool calls that fail", "percentunit", (failing, "{{agent}} {{tool}}")),
        ],
        "The loop": [
            spread("Run duration", "s", "run_duration_seconds"),
            spread("Steps in a run", "short", "run_steps"),
            spread("Peak context, in tokens", "short", "run_peak_context_tokens"),
            chart(
                "Tool calls a minute",
                "short",
                (f"60 * {rate('tool_calls_total', AGENT, 'agent, tool')}", "{{agent}} {{tool}}"),
            ),
            chart(
                "Evidence of drift",
                "percentunit",
                (f"shadowloop_drift_strength{{{AGENT}}}", "{{agent}} {{metric}}"),
                note="It is drift from 100%. The /drift page says what moved.",
            ).span(16),
        ],
        "Spend": [
            chart(
                "Cost an hour",
                "currencyUSD",
                (f"3600 * {rate('cost_usd_total', VERSION, by)}", name),
            ),
            chart(
                "Cost of a run",
                "currencyUSD",
                (f"{rate('cost_usd_total', VERSION, by)} / (({priced}) > 0)", name),
                note="Of the runs whose cost is known.",
            ),
            chart(
                "Tokens a minute",
                "short",
                (f"60 * {rate('input_tokens_total', VERSION, by)}", f"{name} input"),
                (f"60 * {rate('output_tokens_total', VERSION, by)}", f"{name} output"),
            ),
        ],
    }
    variables = [variable("agent", "runs_total"), variable("version", f"runs_total{{{AGENT}}}")]
    return board("agents", variables, rows)


def rollouts() -> dashboard.Dashboard:
    by, name = "agent, candidate", "{{agent}} {{candidate}}"
    tested, control = f'{CANDIDATE}, role="candidate"', f'{AGENT}, role="control"'

    def divergence(where: str) -> str:
        pair = "agent, reference, candidate, unit"
        return share(rate("divergences_total", where, pair), rate("comparisons_total", where, pair))

    coverage = share(
        rate("shadow_steps_total", f'{CANDIDATE}, result=~"answered|failed"', by),
        rate("shadow_steps_total", CANDIDATE, by),
    )
    rows = {
        "The gate": [
            names(
                "Verdicts", f"shadowloop_gate_verdict{{{CANDIDATE}}} == 1", name + ": {{verdict}}"
            ),
            chart(
                "Divergence and the noise floor",
                "percentunit",
                (divergence(tested), name + " from {{reference}}, by {{unit}}"),
                (divergence(control), "{{agent}} noise floor, by {{unit}}"),
                note="The noise floor is how often the reference differs from itself.",
            ).span(16),
            chart(
                "Divergences a minute",
                "short",
                (f"60 * {rate('divergences_total', tested, f'{by}, kind')}", name + " {{kind}}"),
            ),
            chart(
                "Missed and extra writes, net of the floor",
                "percentunit",
                (
                    f'shadowloop_gate_estimate{{{CANDIDATE}, limit=~"missed.*|extra.*"}}',
                    name + " {{limit}}",
                ),
                note="Over all settled conversations. This is what the gate goes by.",
            ).span(16),
            chart(
                "The gate's noise floor",
                "percentunit",
                (f"shadowloop_gate_noise_floor{{{CANDIDATE}}}", name + " {{limit}}"),
            ),
        ],
        "Shadows": [
            chart(
                "Coverage", "percentunit", (coverage, name), note="Of the steps that were chosen."
            ),
            chart(
                "Steps waiting",
                "short",
                (f"shadowloop_shadow_pending_steps{{{AGENT}}}", name + " {{mode}}"),
            ),
            chart(
                "Spend an hour",
                "currencyUSD",
                (f"3600 * {rate('shadow_cost_usd_total', AGENT, by)}", name),
                note="Controls and judges included.",
            ),
        ],
    }
    variables = [
        variable("agent", "gate_verdict"),
        variable("candidate", f"gate_verdict{{{AGENT}}}"),
    ]
    return board("rollouts", variables, rows)


def collector() -> dashboard.Dashboard:
    def now(metric: str, label: str = "") -> tuple[str, str]:
        legend = "{{instance}}" + (f" {{{{{label}}}}}" if label else "")
        return f"shadowloop_{metric}{{{INSTANCE}}}", legend

    def commits(level: float, word: str) -> tuple[str, str]:
        query = quantile(level, "commit_duration_seconds", INSTANCE, "instance")
        return query, "{{instance}} " + word

    requests = rate("ingest_requests_total", INSTANCE, "transport, result")
    refusals = rate("access_refusals_total", INSTANCE, "reason")
    cores = rate("process_cpu_seconds_total", INSTANCE, "instance")
    rows = {
        "Ingest": [
            chart(
                "Spans a second", "short", (rate("spans_total", INSTANCE, "result"), "{{result}}")
            ),
            chart("Requests", "reqps", (requests, "{{transport}} {{result}}")),
            chart("Requests turned away", "reqps", (refusals, "{{reason}}")),
            chart("Commit time", "s", commits(0.5, "median"), commits(0.99, "p99")),
            chart("Assembly lag", "s", now("assembly_lag_seconds")),
            chart("Age of these figures", "s", now("metrics_age_seconds", "part")),
        ],
        "Resources": [
            chart("Store", "bytes", now("store_bytes", "part")),
            chart("Memory", "bytes", now("process_resident_memory_bytes")),
            chart("Cores in use", "short", (cores, "{{instance}}")),
        ],
        "Alerts": [
            chart("Alerts", "short", now("alerts", "state")).span(12),
            chart("Deliveries", "short", now("alert_deliveries", "status")).span(12),
        ],
    }
    return board("collector", [variable("instance", "spans_total")], rows)


def kafka() -> dashboard.Dashboard:
    topic = 'topic=~"$topic"'
    # Every replica of ingest reports every partition.
    lag = f"max by (group, topic, partition) (shadowloop_kafka_lag{{{topic}}})"
    dead = total("kafka_messages_total", f'{topic}, result="dead_letter"')
    resets = total("kafka_offset_resets_total", topic)
    messages = rate("kafka_messages_total", topic, "topic, result")
    rows = {
        "At a glance": [
            figure("Messages waiting", "short", f"sum({lag})").span(6),
            figure("Replicas cut off", "none", "sum(1 - shadowloop_kafka_up)", red_from=1).span(6),
            figure("Dead letters", "short", f"round({dead})", red_from=1).span(6),
            figure("Offsets that were gone", "short", f"round({resets})", red_from=1).span(6),
        ],
        "Topics": [
            chart("Lag", "short", (f"sum by (group, topic) ({lag})", "{{group}} {{topic}}")),
            chart("Lag by partition", "short", (lag, "{{topic}}/{{partition}}")),
            chart("Messages a second", "short", (messages, "{{topic}} {{result}}")),
        ],
    }
    return board("kafka", [variable("topic", "kafka_lag")], rows)


def files() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=1)
    boards = (agents, rollouts, collector, kafka)
    return {f"{board.__name__}.json": encoder.encode(board().build()) + "\n" for board in boards}


if __name__ == "__main__":
    for file_name, text in files().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")

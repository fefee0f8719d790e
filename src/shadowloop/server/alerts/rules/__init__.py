"""The built-in alert rules, and the user's SQL rules.

A rule is a function that takes one agent's data, its settings and the time, and yields a `Signal`
for each thing that is wrong now. It keeps no state: waiting, resolving and delivery are handled for
it. For example::

    def long_run(traffic: LiveTraffic, rule: AlertRule, now_s: float) -> Iterator[Signal]:
        recent = [run for run in traffic.runs if run.active_s > now_s - 300]
        if any(run.steps > 50 for run in recent):
            yield Signal(rule="long_run", agent=traffic.agent, summary="a run passed 50 steps")

To add it, give `AlertRules` in `config/alerts.py` the field `long_run: AlertRule = AlertRule()`,
and give a group in `groups.rule_groups` the entry `long_run=per_agent(traffic.read, long_run,
rules.long_run)`.
"""

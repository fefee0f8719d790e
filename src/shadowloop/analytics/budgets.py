"""What an agent's daily budgets were charged, and what work waits for them."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shadowloop.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.budgets import assumed_price_note, usd_text
from shadowloop.records.config import Config
from shadowloop.records.endpoints import EndpointKeys
from shadowloop.records.outcomes import utc_day
from shadowloop.records.words import counted, listed
from shadowloop.rules.own_prices import PriceList

_TABLES = ("charges", "judge_charges", "shadow_steps", "judge_questions", "judged_runs", "runs")


@dataclass(frozen=True)
class BudgetUse:
    """One budget, on the last day on which it was charged."""

    title: str
    candidates: Sequence[str]
    """Those whose verdicts depend on it."""
    limit_usd: float
    setting: str
    day: int
    spent_usd: float
    unpriced_models: Sequence[str]
    waiting: Counter[str]
    """How many steps, questions or runs were left out for lack of it."""

    def __str__(self) -> str:
        date = datetime.fromtimestamp(self.day * 86_400, UTC)
        amount = f"{'an assumed ' if self.unpriced_models else ''}{usd_text(self.spent_usd)}"
        spent = f"{amount} of ${self.limit_usd:g} a day was spent on {date:%Y-%m-%d} (UTC)"
        if waiting := [counted(number, unit) for unit, number in self.waiting.items()]:
            spent += f", and {listed(waiting)} went over budget"
        said = f"The budget of {self.title}: {spent}. To raise it, {self.setting}"
        return ". ".join([said, *map(assumed_price_note, self.unpriced_models)]) + "."


def read_budgets(derived: Derived, agent: str) -> list[BudgetUse]:
    """Return the use of each budget that the configuration gives this agent."""
    table = derived.config.agent(agent)
    if not (table.candidates or table.control or table.judge or table.assertions.judged):
        return []

    def query(connection: Connection) -> list[list[Row]]:
        return [rows(connection, name, agent=agent) for name in ("spending", "over_budget")]

    charges, waiting = with_tables(derived, _TABLES, query)
    return list(_uses(derived.config, agent, charges, [row for row in waiting if row["waiting"]]))


def _uses(
    config: Config, agent: str, charges: Sequence[Row], waiting: Sequence[Row]
) -> Iterator[BudgetUse]:
    table, prices = config.agent(agent), PriceList(config.prices)

    def use(
        title: str,
        keys: EndpointKeys,
        place: Sequence[str],
        candidates: Sequence[str],
        charged: Sequence[Row],
        left_out: Sequence[Row],
    ) -> BudgetUse:
        day = max((row["day"] for row in charged), default=utc_day(time.time_ns()))
        of_the_day = [row for row in charged if row["day"] == day]
        models = {model for row in of_the_day for model in row["models"]}
        counts: Counter[str] = Counter()
        for row in left_out:
            counts[row["unit"]] += row["waiting"]
        return BudgetUse(
            title=title,
            candidates=candidates,
            limit_usd=keys.budget_usd_per_day,
            setting=config.budget_setting(agent, *place),
            day=day,
            spent_usd=sum(row["usd"] for row in of_the_day),
            unpriced_models=sorted(
                each for each in models if not prices.knows(each, keys.base_url)
            ),
            waiting=counts,
        )

    def of(definition: str, *units: str) -> list[Row]:
        own = (row for row in waiting if (row["definition"] or "").startswith(definition))
        return [row for row in own if row["unit"] in units]

    paid_units = ("step",) if table.judge else ("step", "question")
    for name, candidate in table.candidates.items():
        left_out = [
            row for row in of(candidate.definition, *paid_units) if row["candidate"] == name
        ]
        if (control := table.control_for(name)) and control not in table.control:
            left_out += of(control.definition, *paid_units)
        charged = [row for row in charges if row["candidate"] == name]
        yield use(name, candidate, ("candidates", name), [name], charged, left_out)
    for control in table.control:
        peers = [name for name in table.candidates if table.control_for(name) == control]
        charged = [row for row in charges if row["candidate"] not in (None, *table.candidates)]
        title = f"the {control.mode}-mode control"
        yield use(title, control, ["control"], peers, charged, of(control.definition, "step"))
    if judge := table.judge:
        charged = [row for row in charges if row["subject"] == "replies"]
        yield use("the judge", judge, ["judge"], [*table.candidates], charged, of("", "question"))
    if rules := table.assertions.judged:
        charged = [row for row in charges if row["subject"] == "runs"]
        place = "assertions", "judged"
        yield use("the judge of assertions", rules, place, [], charged, of("", "run"))

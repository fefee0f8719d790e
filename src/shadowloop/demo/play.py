"""`demo`: scripted customers talk to the agent, while the collector mirrors their turns."""

import logging
import os
import time
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import openai
from opentelemetry.sdk.trace import TracerProvider, sampling

from shadowloop.analytics.queries import Connection, rows, with_tables
from shadowloop.analytics.report import Report, build_report
from shadowloop.assembly.derived import Derived
from shadowloop.collector.access.policy import LOOPBACK
from shadowloop.collector.http_server import listen, serving
from shadowloop.collector.server import collector
from shadowloop.demo.agent import MODELS_VARIABLE, NAME, POLICY, VERSION, support_agent
from shadowloop.demo.scripted_models import HASTY, scripted_models
from shadowloop.demo.shop import Shop
from shadowloop.records.alert_settings import AlertSettings
from shadowloop.records.config import Config, parse_config
from shadowloop.records.errors import ShadowloopError
from shadowloop.sdk.setup import configure, flush
from shadowloop.shadow.confinement.confined import why_unavailable
from shadowloop.store.folder import Store

log = logging.getLogger(__name__)

SCRIPTED = (
    "The demo's models and customers are scripted, and its prices made up. "
    "The SDK, collector, mirror and report are real."
)
EAGER = "short-prompt"
_CONVERSATIONS = 44
_PATIENCE_S = 180.0
_SHOWN_ALERTS = ("trip_rate", "assertion_failures")
# Made up, in US dollars: for a million tokens, and for a person to put one failure right.
_PRICES = {VERSION: {"input": 2.0, "output": 8.0}, HASTY: {"input": 0.4, "output": 1.6}}
_FAILURE_COST_USD = 6.5
_WINDOW_TOKENS = 4096


@contextmanager
def play_demo(store: Store, port: int, *, is_watched: bool) -> Iterator[tuple[Report, str]]:
    """Yields the report and the collector's address, with the collector still up.

    Alerts take time to evaluate, so there are some only where the pages will be watched.
    """
    _stay_on_this_machine()
    # The shadows trip where the agent did. The report says so, and the log need not.
    logging.getLogger("shadowloop.shadow.worker").setLevel(logging.ERROR)
    started = datetime.now(UTC)
    with serving(scripted_models(), listen(0)) as models_url:
        config = _configuration(models_url, _SHOWN_ALERTS if is_watched else ())
        derived = Derived(store, config)
        with collector(derived, port) as url:
            configure(endpoint=url, tracer_provider=TracerProvider(sampling.ALWAYS_ON))
            log.info("Playing %d conversations through the agent...", _CONVERSATIONS)
            _converse(openai.OpenAI(base_url=f"{models_url}/v1", api_key="none"))
            if not flush():
                raise ShadowloopError("the demo's spans did not reach its collector")
            agent = config.agent(NAME)
            log.info("Mirroring to %s, and to the control...", " and ".join(agent.candidates))
            shadows = len(agent.candidates) + len(agent.control)
            report = _report_when_mirrored(derived, started, shadows)
            yield replace(report, notes=[*report.notes, SCRIPTED]), url


def _configuration(models_url: str, alerts: Collection[str] = ()) -> Config:
    """Another model in step mode and, where the kernel can confine it, a new prompt in run mode."""
    step_mode = {"base_url": f"{models_url}/v1"}
    candidates: dict[str, Any] = {HASTY: {"model": HASTY, **step_mode}}
    controls: list[Any] = [step_mode]
    if reason := why_unavailable():
        log.info("Run mode is left out: %s", reason)
    else:
        os.environ[MODELS_VARIABLE] = f"{models_url}/v1"
        run_mode = {"allow": [models_url], "env": [MODELS_VARIABLE], "concurrency": 1}
        candidates[EAGER] = {"entry": "shadowloop.demo.entries:eager", **run_mode}
        controls.append({"entry": "shadowloop.demo.entries:control", **run_mode})
    # Every conversation is over by the time that the gate is read.
    table = {
        "candidates": candidates,
        "control": controls,
        "judge": False,  # The scripted models cannot judge.
        "gate": {"settle_after_s": 0},
        "breaker": {"context_window_tokens": _WINDOW_TOKENS},
        "failure_cost_usd": _FAILURE_COST_USD,
        "assertions": {"confirmation": [{"tools": "refund"}]},
    }
    rules = {name: False for name in AlertSettings().every_rule if name not in alerts}
    return parse_config({"agents": {NAME: table}, "prices": _PRICES, "alerts": {"rules": rules}})


def _stay_on_this_machine() -> None:
    """Settings that are meant for the user's own agent must not redirect or silence this one."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = LOOPBACK


def _converse(client: openai.OpenAI) -> None:
    shop = Shop(_CONVERSATIONS, seed=7)
    handle = support_agent(client, shop, is_live=True)
    this_demo = uuid.uuid4().hex[:4]

    def customer(number: int, order_id: str) -> None:
        conversation, history = f"{this_demo}-{order_id}", [{"role": "system", "content": POLICY}]
        ask = f"I want a refund for {order_id}." if number % 4 else f"Where is my order {order_id}?"
        channel = "chat" if number % 3 else "email"
        if handle(conversation, history, ask, channel).endswith("?"):
            handle(conversation, history, "Yes, please.", channel)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(customer, range(_CONVERSATIONS), shop.orders))


def _report_when_mirrored(derived: Derived, started: datetime, shadows: int) -> Report:
    def is_done(connection: Connection) -> bool:
        since_us = int(started.timestamp() * 1e6)
        [steps] = rows(connection, "mirrored_steps", agent=NAME, since_us=since_us)
        return bool(steps["mirrored"] == shadows * steps["recorded"])

    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        if with_tables(derived, ["runs", "shadow_steps"], is_done):
            return build_report(derived, NAME, started)
        time.sleep(0.5)
    raise ShadowloopError(f"the demo's shadows did not finish within {_PATIENCE_S:g} s")

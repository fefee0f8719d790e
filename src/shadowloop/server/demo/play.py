"""Runs the demo: scripted customers talk to the agent, while the server mirrors their turns."""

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

from shadowloop.records.errors import ShadowloopError
from shadowloop.records.prices import CARELESS_MODEL, EQUAL_MODEL
from shadowloop.sandbox.process import why_unavailable
from shadowloop.sdk.configure import configure, flush
from shadowloop.server.access.policy import LOOPBACK
from shadowloop.server.analytics.queries import Connection, rows, with_tables
from shadowloop.server.app.background import listen, serve_http
from shadowloop.server.app.serve import run_server
from shadowloop.server.config.alerts import AlertSettings
from shadowloop.server.config.demo import DEMO_AGENT, DEMO_TABLE
from shadowloop.server.config.root import Config, parse_config
from shadowloop.server.demo.agent import MODELS_VARIABLE, POLICY, Shop, support_agent
from shadowloop.server.demo.models import scripted_models
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.report.query import Report, build_report
from shadowloop.server.shadowing.experiments import experiments_of
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

SCRIPTED = (
    "The demo's models and customers are scripted, and its prices made up. "
    "The SDK, collector, mirror and gate are real."
)
EQUAL, CARELESS, EAGER = "scripted-mini", "scripted-nano", "short-prompt"
CANDIDATES = {
    EQUAL: "a cheaper model",
    CARELESS: "the cheapest model",
    EAGER: "the agent with a new prompt",
}

# The default limits take about 180 conversations to promote, and 90 of them must write.
_CONVERSATIONS = 200
# A rejection takes far fewer, so the other candidates get only this channel's conversations.
_SMALL_CHANNEL = "email"
_TIMEOUT_S = 180.0
_SHOWN_ALERTS = ("trip_rate", "assertion_failures")


@contextmanager
def play_demo(store: Store, port: int, *, is_watched: bool) -> Iterator[tuple[Report, str]]:
    """Run the demo, and yield its report and the server's address while the server is still up.

    Alerts take time to evaluate, so they are on only if the pages will be watched.
    """
    _isolate_environment()
    # The shadows trip where the agent did. The report says so, and the log need not.
    logging.getLogger("shadowloop.server.shadowing.worker").setLevel(logging.ERROR)
    started = datetime.now(UTC)
    with serve_http(scripted_models(), listen(0)) as models_url:
        warehouse = Warehouse(
            store, _configuration(models_url, _SHOWN_ALERTS if is_watched else ())
        )
        with run_server(warehouse, port) as url:
            configure(endpoint=url, tracer_provider=TracerProvider(sampling.ALWAYS_ON))
            log.info("Playing %d conversations with a shop's support agent...", _CONVERSATIONS)
            # The key seeds the models, so OPENAI_CUSTOM_HEADERS must not replace it.
            key = {"Authorization": "Bearer live"}
            _run_customers(
                openai.OpenAI(base_url=f"{models_url}/v1", api_key="live", default_headers=key)
            )
            if not flush():
                raise ShadowloopError("the demo's spans did not reach its collector")
            _wait_for_shadows(warehouse, started)
            report = build_report(warehouse, DEMO_AGENT)
            yield replace(report, notes=[*report.notes, SCRIPTED]), url


def _configuration(models_url: str, alerts: Collection[str] = ()) -> Config:
    """Return the demo's configuration.

    It has two models in step mode, and a new prompt in run mode if that can be sandboxed.
    """
    base_url, small_sample = f"{models_url}/v1", {"only": {"channel": _SMALL_CHANNEL}}
    # A scripted model gives one caller the same answer each time, so more draws would add nothing.
    step_mode = {"base_url": base_url, "draws": 1}
    candidates: dict[str, Any] = {
        EQUAL: {"model": EQUAL_MODEL, **step_mode},
        CARELESS: {"model": CARELESS_MODEL, **step_mode, **small_sample},
    }
    table = {**DEMO_TABLE, "candidates": candidates}
    if reason := why_unavailable():
        log.info("Run mode is left out: %s", reason)
    else:
        os.environ[MODELS_VARIABLE] = base_url
        run_mode = {"allow": [models_url], "env": [MODELS_VARIABLE], "concurrency": 1, "draws": 1}
        candidates[EAGER] = {
            "entry": "shadowloop.server.demo.entries:eager",
            **run_mode,
            **small_sample,
        }
        table["control"] = {"entry": "shadowloop.server.demo.entries:control", **run_mode}
    rules = {name: False for name in AlertSettings().every_rule if name not in alerts}
    return parse_config({"agents": {DEMO_AGENT: table}, "alerts": {"rules": rules}})


def _isolate_environment() -> None:
    """Remove the settings of the user's own agent, which could redirect or silence this one."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = LOOPBACK


def _run_customers(client: openai.OpenAI) -> None:
    shop = Shop(_CONVERSATIONS, seed=7)
    handle = support_agent(client, shop, is_live=True)
    this_demo = uuid.uuid4().hex[:8]

    def customer(number: int, order_id: str) -> None:
        conversation, history = f"{this_demo}-{order_id}", [{"role": "system", "content": POLICY}]
        wants_refund = number % 5 < 3
        ask = f"I want a refund for {order_id}." if wants_refund else f"Where is order {order_id}?"
        channel = _SMALL_CHANNEL if wants_refund and number % 4 == 1 else "chat"
        if handle(conversation, history, ask, channel).endswith("?"):
            handle(conversation, history, "Yes, please.", channel)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(customer, range(_CONVERSATIONS), shop.orders))


def _wait_for_shadows(warehouse: Warehouse, started: datetime) -> None:
    """Return once each candidate and control has answered all its steps, and the judge too."""
    pairings = experiments_of(DEMO_AGENT, warehouse.config, None)
    of_channel = sum(
        all(sampler.only for sampler in experiment.samplers) for experiment in pairings
    )
    scope = {
        "agent": DEMO_AGENT,
        "since_us": int(started.timestamp() * 1e6),
        "channel": _SMALL_CHANNEL,
    }

    def is_done(connection: Connection) -> bool:
        [steps] = rows(connection, "mirrored_steps", **scope)
        due = (len(pairings) - of_channel) * steps["recorded"]
        due += of_channel * steps["recorded_in_channel"]
        return steps["mirrored"] == due and not steps["unjudged"]

    deadline = time.monotonic() + _TIMEOUT_S
    while not with_tables(warehouse, ["runs", "shadow_steps", "judge_questions"], is_done):
        if time.monotonic() > deadline:
            raise ShadowloopError(f"the demo's shadows did not finish within {_TIMEOUT_S:g} s")
        time.sleep(0.5)

"""`demo`: scripted customers talk to the agent, while the collector mirrors each step."""

import logging
import os
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

import openai
from opentelemetry.sdk.trace import TracerProvider, sampling

from shadowloop.analytics.report import Report, build_report
from shadowloop.assembly.derived import Derived
from shadowloop.collector.http_server import HOST, listen, serving
from shadowloop.collector.server import collector
from shadowloop.demo.agent import NAME, POLICY, VERSION, support_agent
from shadowloop.demo.scripted_models import HASTY, scripted_models
from shadowloop.demo.shop import Shop
from shadowloop.records.config import parse_config
from shadowloop.records.errors import ShadowloopError
from shadowloop.sdk.setup import configure, flush
from shadowloop.store.folder import Store

log = logging.getLogger(__name__)

SCRIPTED = (
    "The demo's models and customers are scripted. The SDK, collector, mirror and report are real."
)
_CONVERSATIONS = 60
_PATIENCE_S = 60.0


@contextmanager
def play_demo(store: Store, port: int) -> Iterator[tuple[Report, str]]:
    """Yields the report and the collector's address, with the collector still up."""
    _stay_on_this_machine()
    started = datetime.now(UTC)
    with serving(scripted_models(), listen(0)) as models_url:
        # A candidate that is named after the reference is the control.
        candidates = {
            name: {"model": name, "base_url": f"{models_url}/v1"} for name in (HASTY, VERSION)
        }
        derived = Derived(store, parse_config({"agents": {NAME: {"candidates": candidates}}}))
        with collector(derived, port) as url:
            configure(endpoint=url, tracer_provider=TracerProvider(sampling.ALWAYS_ON))
            log.info("Playing %d conversations through the agent...", _CONVERSATIONS)
            _converse(openai.OpenAI(base_url=f"{models_url}/v1", api_key="none"))
            if not flush():
                raise ShadowloopError("the demo's spans did not reach its collector")
            log.info("Mirroring each step to %s, and to %s as the control...", HASTY, VERSION)
            report = _report_when_mirrored(derived, started, len(candidates))
            yield replace(report, notes=[*report.notes, SCRIPTED]), url


def _stay_on_this_machine() -> None:
    """Settings that are meant for the user's own agent must not redirect or silence this one."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = HOST


def _converse(client: openai.OpenAI) -> None:
    shop = Shop(_CONVERSATIONS, seed=7)
    handle = support_agent(client, shop)
    this_demo = uuid.uuid4().hex[:4]

    def customer(number: int, order_id: str) -> None:
        conversation, history = f"{this_demo}-{order_id}", [{"role": "system", "content": POLICY}]
        ask = f"I want a refund for {order_id}." if number % 3 else f"Where is my order {order_id}?"
        answer = handle(conversation, history, ask)
        if answer.endswith("?"):
            handle(conversation, history, "Yes, please.")
        handle(conversation, history, "Thank you.")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(customer, range(_CONVERSATIONS), shop.orders))


def _report_when_mirrored(derived: Derived, started: datetime, candidates: int) -> Report:
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        report = build_report(derived, NAME, started)
        live_steps = sum(
            row["steps"] for row in report.sections["versions"] if row["source"] == "live"
        )
        if sum(row["steps"] for row in report.sections["coverage"]) == candidates * live_steps:
            return report
        time.sleep(0.5)
    raise ShadowloopError(f"the demo's shadows did not finish within {_PATIENCE_S:g} s")

"""Several `serve` processes on one store, and runs that end now."""

import contextlib
import os
import time
import uuid

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import otlp
from tests.support.processes import Serve


class Replicas(contextlib.ExitStack):
    def __init__(self, workspace, environment=None):
        super().__init__()
        self._workspace = workspace
        self._environment = environment or {}

    def start(self, role, *options, **variables):
        workspace = self._workspace
        shared = ["--store", workspace.store.place, "--config", workspace.config_file]
        environment = {**os.environ, **self._environment, "SHADOWLOOP_ROLES": role, **variables}
        serve = Serve(workspace.folder / "store", *shared, *options, env=environment)
        return self.enter_context(serve)


def send_runs(url, *questions, tokens=10):
    """A run of one step for each question, in a conversation of its own."""
    now_s = (time.time_ns() - otlp.START_NS) / 1e9
    spans = []
    for question in questions:
        trace = uuid.uuid4().hex
        step = otlp.chat([otlp.text("user", question)], otlp.text("assistant", "hi"), (tokens, 1))
        spans.append(otlp.span(1, 0, now_s, now_s, otlp.agent(conversation=question), trace=trace))
        spans.append(otlp.span(2, 1, now_s, now_s, step, trace=trace))
    httpx.post(f"{url}/v1/traces", json=otlp.request(*spans), timeout=60).raise_for_status()


def questions(models, model=None):
    asked = [body for body in models.requests if model in (None, body["model"])]
    return sorted(body["messages"][-1]["content"] for body in asked)


def samples(urls, name):
    """Of every replica, as Prometheus would add them up."""
    pages = [httpx.get(f"{url}/metrics", timeout=60).text for url in urls]
    families = [family for page in pages for family in text_string_to_metric_families(page)]
    found = [sample for family in families for sample in family.samples]
    return [sample for sample in found if sample.name == f"shadowloop_{name}"]

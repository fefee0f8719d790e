import compileall
import gc
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry import trace

from shadowloop.sandbox.process import why_unavailable
from tests.support.examples import example_count
from tests.support.model_server import ModelServer, Raw
from tests.support.recording import Recording
from tests.support.run_mode import RunMode
from tests.support.scheduling import ByFileAndServer
from tests.support.workspace import Workspace

SLOW_TIERS = [Path(__file__).with_name(name) for name in ("integration", "cluster")]

# AWS's clients would otherwise look for credentials at the cloud's metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded",
    max_examples=example_count(100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    _leave_plugin_unparsed(config)
    if not hasattr(config, "workerinput"):
        # Where Python may not write bytecode, each process that a test starts would compile it.
        for folder in ("src", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from going through every imported module again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _leave_plugin_unparsed(config):
    """pytest would parse each module of a plugin's package again as it is imported.

    `serve` imports in several threads, and two parses at once can fail in Python 3.11.
    """
    if config.getoption("assertmode") == "rewrite":
        hook = config.pluginmanager.rewrite_hook
        hook._must_rewrite.discard("shadowloop")
        hook._marked_for_rewrite_cache.clear()


def pytest_ignore_collect(collection_path, config):
    """Leave out the slow tiers when the command line names no file or folder."""
    if config.args_source != pytest.Config.ArgsSource.ARGS and collection_path in SLOW_TIERS:
        return True
    return None


def pytest_xdist_make_scheduler(config, log):
    return ByFileAndServer(config, log) if config.getvalue("dist") == "loadfile" else None


def skip_without(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must have {what}")
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def data():
    """Public agent runs, and the figures that they must give."""
    beside = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SHADOWLOOP_TEST_DATA", beside))
    if not (folder / "expected.json").exists():
        skip_without("the public agent runs: name their folder in SHADOWLOOP_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def chromium():
    return shutil.which(os.environ.get("CHROMIUM", "chromium")) or skip_without("chromium")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("OTEL_", "OPENAI_", "ANTHROPIC_")) or re.match(
            "SHADOWLOOP_(.*_TOKENS|ALLOW_HOSTS|STORE|CONFIG|ROLES|CLUSTER|KAFKA_)", name
        ):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_global_provider_left():
    """It can be set only once, and would then take the frameworks' own spans in later tests."""
    before = trace.get_tracer_provider()
    yield
    assert trace.get_tracer_provider() is before, "give configure a tracer_provider, or a process"


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def recording(workspace):
    with Recording(workspace) as recording:
        yield recording


@pytest.fixture
def models():
    with ModelServer() as server:
        yield server


@pytest.fixture
def hook():
    """An HTTP server that takes any JSON, and keeps it in `requests`."""
    with ModelServer() as server:
        server.answer = lambda body: Raw(200, b"ok")
        yield server


@pytest.fixture(scope="session")
def confinement():
    if reason := why_unavailable():
        skip_without(f"a kernel that can confine: {reason}")


@pytest.fixture
def run_mode(confinement, recording, models, monkeypatch):
    return RunMode(recording, models, monkeypatch)

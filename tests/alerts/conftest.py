import pytest

from tests.conftest import skip_without
from tests.support.alertmanager import PROGRAM, Alertmanager
from tests.support.model_server import ModelServer, Raw


@pytest.fixture(scope="module")
def alertmanager(tmp_path_factory):
    if not PROGRAM:
        skip_without("prometheus-alertmanager")
    with Alertmanager(tmp_path_factory.mktemp("alertmanager")) as running:
        yield running


@pytest.fixture
def hook():
    """An HTTP server that takes any JSON, and keeps it in `requests`."""
    with ModelServer() as server:
        server.answer = lambda body: Raw(200, b"ok")
        yield server

import pytest

from tests.conftest import skip_without
from tests.support.alertmanager import PROGRAM, Alertmanager


@pytest.fixture(scope="module")
def alertmanager(tmp_path_factory):
    if not PROGRAM:
        skip_without("prometheus-alertmanager")
    with Alertmanager(tmp_path_factory.mktemp("alertmanager")) as running:
        yield running

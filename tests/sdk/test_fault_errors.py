import importlib
import subprocess
import sys

import pytest

from shadowloop.records.errors import InputError
from shadowloop.records.faults import Fault
from shadowloop.sdk.candidate.faults import error_for


def tool_beside(library):
    module = {"client": importlib.import_module(library)}
    exec("def tool(): ...", module)
    return module["tool"], module["client"]


@pytest.mark.parametrize(
    ("library", "for_status", "for_timeout"),
    [("httpx", "HTTPStatusError", "TimeoutException"), ("requests", "HTTPError", "Timeout")],
)
def test_the_error_is_that_of_the_tools_own_http_client(library, for_status, for_timeout):
    tool, client = tool_beside(library)

    error = error_for(Fault(429, retry_after_s=7), tool)

    assert isinstance(error, getattr(client, for_status))
    assert (error.response.status_code, error.response.headers["retry-after"]) == (429, "7")
    assert error.response.json() == {"error": "Too Many Requests"}
    assert isinstance(error_for(Fault("timeout"), tool), getattr(client, for_timeout))


def test_the_users_own_error_is_made_whatever_its_constructor_wants():
    class ApiError(Exception):
        def __init__(self, status, body): ...

    error = error_for(Fault(404, error=ApiError), None)

    assert (isinstance(error, ApiError), error.status_code) == (True, 404)
    assert error_for(Fault(500, error=lambda fault: KeyError(fault.kind)), None).args == ("500",)
    with pytest.raises(InputError, match="must give an exception"):
        error_for(Fault(500, error=lambda fault: "down"), None)


def test_a_live_process_does_not_even_load_the_injector():
    live = (
        "import sys, shadowloop as sl\n"
        "sl.Fault(503)\n"
        "print(sl.agent(sl.tool(lambda: 'paid', name='refund'), name='support')())\n"
        "print([name for name in sys.modules if name.startswith('shadowloop.sdk.candidate')])"
    )
    done = subprocess.run([sys.executable, "-c", live], capture_output=True, text=True, check=True)

    assert done.stdout == "paid\n[]\n"

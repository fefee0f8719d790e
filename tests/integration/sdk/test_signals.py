import json
import subprocess
import sys
from signal import SIGHUP, SIGTERM

from tests.support.services import ROOT


def test_finished_runs_are_delivered_and_the_process_ends_as_it_would_have():
    script = ROOT / "tests" / "support" / "signalled_agents.py"

    printed = subprocess.check_output([sys.executable, "-P", script], timeout=120)

    assert json.loads(printed) == {  # the exit status, and the runs delivered
        "no_handler": [-SIGTERM, 20],
        "hangup": [-SIGHUP, 20],
        "handler_before": [7, 20],
        "handler_after": [7, 20],
        "handler_that_kills": [-SIGTERM, 20],
        "own_faulthandler": [7, 40],
        "asyncio_handler": [0, 20],
        "under_uvicorn": [-SIGTERM, 20],
        "off_the_main_thread": [-SIGTERM, 20],
        "stuck_in_c": [-SIGTERM, 20],
        "stuck_with_the_gil": [-SIGTERM, 20],
        "terminates_its_children": [7, 60],
        "collector_down": [-SIGTERM, 0],
    }

"""A real Alertmanager on loopback, and an agent that gives it something to hear of."""

import re
import shutil
import subprocess
import time

import httpx

import shadowloop as sl
from tests.support.chats import calls, says
from tests.support.loops import loop, scripted
from tests.support.processes import eventually

PROGRAM = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")


class Alertmanager:
    def __init__(self, folder):
        self._log = folder / "alertmanager.log"
        settings = folder / "alertmanager.yml"
        settings.write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
        self._client = httpx.Client(trust_env=False, timeout=60)
        self._command = [
            PROGRAM,
            f"--config.file={settings}",
            f"--storage.path={folder / 'alertmanager'}",
            "--web.listen-address=127.0.0.1:0",
            "--cluster.listen-address=",
        ]

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, stderr=log)
        try:
            self.url = f"http://{eventually(self._address)}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._client.close()

    def _address(self):
        assert self._process.poll() is None, self._log.read_text()
        found = re.search(r"address=(127\.0\.0\.1:[1-9]\d*)\s", self._log.read_text())
        return found and found[1]

    def active(self, **labels):
        alerts = self._client.get(f"{self.url}/api/v2/alerts").raise_for_status().json()
        return [alert for alert in alerts if labels.items() <= alert["labels"].items()]


def run_away(name, until, breaker=None, step_s=0.1):
    """One run that looks the same parcel up again and again, until `until()` or its breaker."""
    looping, giving_up = scripted(calls(("track", {"parcel": "A17"}))), scripted(says("sorry"))

    @sl.tool(effect="read")
    def track(parcel):
        time.sleep(step_s)
        return "unknown"

    @sl.agent(name=name, version="v1", breaker=breaker)
    def handle():
        return loop(lambda **asked: (giving_up if until() else looping)(**asked), {"track": track})

    return handle()

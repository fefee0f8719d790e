"""A real Prometheus that scrapes one server every two seconds."""

import json
import re
import shutil
import socket
import subprocess

import httpx

from tests.conftest import skip_without
from tests.support.processes import eventually


def program(name):
    return shutil.which(name) or skip_without(name)


class Prometheus:
    def __init__(self, folder, target_url, token, rule_files=()):
        job = {
            "job_name": "shadowloop",
            "authorization": {"credentials": token},
            "static_configs": [{"targets": [re.sub("^http://", "", target_url)]}],
        }
        settings = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(path) for path in rule_files],
            "scrape_configs": [job],
        }
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        options = [
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'prometheus'}",
            f"--web.listen-address={address}",
        ]
        self._log = folder / "prometheus.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen([program("prometheus"), *options], stderr=log)
        self._client = httpx.Client(
            base_url=f"http://{address}/api/v1", trust_env=False, timeout=60
        )

    def __enter__(self):
        def is_ready():
            assert self._process.poll() is None, self._log.read_text()
            return "ready to receive web requests" in self._log.read_text()

        eventually(is_ready)
        return self

    def __exit__(self, *_):
        self._client.close()
        self._process.kill()
        self._process.wait()

    def get(self, path, **parameters):
        answer = self._client.get(path, params=parameters).json()
        assert answer["status"] == "success", (answer, parameters)
        return answer["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("/query", query=query)["result"]]

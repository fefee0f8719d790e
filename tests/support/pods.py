"""A rendered pod as a real process. Only addresses, paths and secrets' values are substituted."""

import base64
import os
import re
import sys
from pathlib import Path

import httpx

from shadowloop.server.access.policy import access_for
from tests.support.services import Daemon, free_port


def generated_secrets(rendered):
    return {
        name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        for name, secret in rendered.all("Secret").items()
    }


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Pod:
    """`secrets` has each Secret's keys by its name; `addresses` says what stands for each one."""

    def __init__(self, rendered, component, folder, secrets, addresses=None):
        spec = rendered.pods()[component]["spec"]
        [self.container] = spec["containers"]
        self._rendered, self._component, self._secrets = rendered, component, secrets
        self._root, self._addresses = folder / component, addresses or {}
        self._ingests = component in ("all", "ingest")
        self.ports = {port["name"]: free_port() for port in self.container["ports"]}
        self.url = f"http://127.0.0.1:{self.ports['http']}"
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self._mounts = [mount["mountPath"] for mount in self.container["volumeMounts"]]
        for mount in self.container["volumeMounts"]:
            place = Path(self._path(mount["mountPath"]))
            place.mkdir(parents=True, exist_ok=True)
            for name, text in _files(volumes[mount["name"]], rendered, secrets).items():
                (place / name).write_text(self._readdressed(text))

        self.environment = {}
        for variable in self.container["env"]:
            self.environment[variable["name"]] = self._value(variable, secrets)
        image = {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [*self.container["command"], *map(self._argument, self.container["args"])]
        log = Path(self._path(self.container["workingDir"])) / "log"
        self._daemon = Daemon(command, log, image | self.environment)

    def _path(self, text):
        is_mounted = any(Path(text).is_relative_to(mount) for mount in self._mounts)
        assert is_mounted, f"{text} is on no volume"
        return f"{self._root}{text}"

    def _readdressed(self, text):
        for there, here in self._addresses.items():
            text = text.replace(there, here)
        return text

    def _value(self, variable, secrets):
        if "valueFrom" in variable:
            reference = variable["valueFrom"]["secretKeyRef"]
            return secrets[reference["name"]][reference["key"]]
        text = re.sub(r"\$\((\w+)\)", lambda found: self.environment[found[1]], variable["value"])
        return self._path(text) if text.startswith("/") else self._readdressed(text)

    def _argument(self, text):
        if text.startswith("--host="):
            return "--host=127.0.0.1"
        for port in self.container["ports"]:
            if text.endswith(f"port={port['containerPort']}"):
                return f"{text.split('=')[0]}={self.ports[port['name']]}"
        return text

    def __enter__(self):
        # Loopback asks for no tokens, so the address of the pod is checked apart.
        access_for("0.0.0.0", (), None, self.environment, ingests=self._ingests)
        self._daemon.start()
        return self

    def __exit__(self, failure, *_):
        self.client.close()
        if failure:
            self._daemon.kill()
            print(self.log)
        else:
            assert self._daemon.stop() == 0, self.log
            assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._daemon.log

    def probe(self, kind):
        """As the kubelet does: by the pod's address, and with no token."""
        get = self.container[kind]["httpGet"]
        url = f"http://127.0.0.1:{self.ports[get['port']]}{get['path']}"
        try:
            return self.client.get(url, headers={"Host": "10.244.1.7:4318"}).status_code
        except httpx.TransportError:
            return None

    def scrape(self):
        """As the ServiceMonitor that selects this pod's service says to."""
        for monitor in self._rendered.all("ServiceMonitor").values():
            wanted = monitor["spec"]["selector"]["matchLabels"].items()
            services = self._rendered.all("Service").values()
            [service] = [
                service for service in services if wanted <= service["metadata"]["labels"].items()
            ]
            if self._rendered.selected(service["spec"]["selector"]) == [self._component]:
                [endpoint] = monitor["spec"]["endpoints"]
                [port] = [
                    one for one in service["spec"]["ports"] if one["name"] == endpoint["port"]
                ]
                key = endpoint["authorization"]["credentials"]
                url = f"http://127.0.0.1:{self.ports[port['targetPort']]}{endpoint['path']}"
                answer = self.client.get(
                    url, headers=bearer(self._secrets[key["name"]][key["key"]])
                )
                return answer.raise_for_status().text
        raise AssertionError(f"no ServiceMonitor selects {self._component}")

    def wait_until_ready(self):
        self._daemon.wait_until(lambda: self.probe("startupProbe") == 200)
        self._daemon.wait_until(lambda: self.probe("readinessProbe") == 200)
        assert self.probe("livenessProbe") == 200


def _files(volume, rendered, secrets):
    if "configMap" in volume:
        return rendered.all("ConfigMap")[volume["configMap"]["name"]]["data"]
    if secret := volume.get("secret"):
        keys = secrets[secret["secretName"]]
        return {entry["path"]: keys[entry["key"]] for entry in secret["items"]}
    return {}

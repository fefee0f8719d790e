"""The real OpenTelemetry Collector on loopback, with configurations from collectors/."""

import re

import httpx

from tests.support.services import ROOT, Daemon, free_port, installed

CONFIGURATIONS = ROOT / "collectors"


def command(*names):
    program = installed("collector") / "bin" / "otelcol-shadowloop"
    flags = [name if name[:2] == "--" else f"--config={CONFIGURATIONS / name}" for name in names]
    return [program, *flags]


class OtelCollector:
    def __init__(self, folder, *names, **environment):
        self.ports = {use: free_port() for use in ("GRPC", "HTTP", "HEALTH", "METRICS")}
        self.url = self._url("HTTP")
        environment |= {f"COLLECTOR_{use}_PORT": port for use, port in self.ports.items()}
        environment["COLLECTOR_QUEUE_DIR"] = folder / "queue"
        self._daemon = Daemon(
            command(*names),
            folder / "collector.log",
            {name: str(value) for name, value in environment.items()},
        )
        self._client = httpx.Client(trust_env=False, timeout=60)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._client.close()

    @property
    def log(self):
        return self._daemon.log

    def start(self):
        self._daemon.start()
        self._daemon.wait_until(self._healthy)

    def stop(self):
        assert self._daemon.stop() == 0, self.log

    def kill(self):
        self._daemon.kill()

    def post(self, signal, request):
        return self._client.post(f"{self.url}/v1/{signal}", json=request)

    def metric(self, name, **labels):
        """The sum of the Collector's own series that have this name and these labels."""
        text = self._client.get(f"{self._url('METRICS')}/metrics").text
        return sum(
            float(value)
            for found, value in re.findall(rf"^{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
            if all(f'{label}="{wanted}"' in found for label, wanted in labels.items())
        )

    def _url(self, use):
        return f"http://127.0.0.1:{self.ports[use]}"

    def _healthy(self):
        try:
            return self._client.get(self._url("HEALTH")).is_success
        except httpx.TransportError:
            return False

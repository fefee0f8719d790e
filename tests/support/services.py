"""What the real servers of tests/cluster share: where `.ci/services` put them, ports and logs."""

import hashlib
import os
import random
import socket
import subprocess
from pathlib import Path

from tests.conftest import skip_without
from tests.support.processes import eventually

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shadowloop-services"
_given_ports = set()


def installed(service):
    """The folder of kafka (with lib/), or of s3, kubernetes or collector (with bin/)."""
    folder = CACHE / service
    if service == "collector":
        digest = hashlib.sha256((ROOT / "collectors" / "builder.yaml").read_bytes()).hexdigest()
        folder = CACHE / f"collector-{digest[:16]}"
    if not (folder / "installed").exists():
        skip_without(f"{service}: run `.ci/services {service}`")
    return folder


def free_port():
    """A port below those that the kernel hands out, so that it stays free over a restart."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        if port in _given_ports:
            continue
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        _given_ports.add(port)
        return port


class Daemon:
    """A server's process. It can be started again, and its log is shown if it ends too soon."""

    def __init__(self, command, log, env=None):
        self._command, self._log, self._env = [str(word) for word in command], log, env
        self.process = None

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._log.parent,
            )

    def wait_until(self, ready, timeout_s=180):
        def check():
            assert self.process.poll() is None, self.log[-5000:]
            return ready()

        try:
            return eventually(check, timeout_s, pause_s=0.1)
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(timeout=120)
        finally:
            self.kill()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

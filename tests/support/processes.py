"""The real command, in processes of its own."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "shadowloop"]


def shadowloop(*arguments, cwd=None, env=None, status=0):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=env,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def sql(store, query, *options):
    return json.loads(
        shadowloop("sql", query, "--store", store, "--format", "json", *options).stdout
    )


def eventually(check, timeout_s=60, pause_s=None):
    """Return the first true value that `check` returns.

    By default a costly check is followed by a longer pause, which leaves the cores to the work
    that it waits for.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        started_cpu_s = time.thread_time()
        if value := check():
            return value
        assert time.monotonic() < deadline, "the condition never held"
        cost_s = time.thread_time() - started_cpu_s
        time.sleep(min(0.05 + 4 * cost_s, 0.5) if pause_s is None else pause_s)


class Serve:
    """`shadowloop serve` on a free port."""

    def __init__(self, store, *options, env=None):
        self.store = Path(store)
        self._log = self.store.with_name(f"serve-{time.time_ns()}.log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", "--store", str(store), "--port", "0", *map(str, options)],
                stderr=log,
                env=env,
            )
        self.url = eventually(self._address)

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"https?://127\.0\.0\.1:\d+", self.log)
        return found and found[0]

    @property
    def log(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            assert self.process.wait(timeout=120) == 0, self.log
        assert "Traceback" not in self.log, self.log

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill() if failure else self.stop()

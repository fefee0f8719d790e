"""A real Dask scheduler and workers, each in a process of its own, on 127.0.0.1."""

import json
import subprocess
import sys

from tests.support.processes import eventually

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_ONE_PROCESS = ["--no-nanny", "--nthreads", "1", "--memory-limit", "0"]


class DaskCluster:
    """`options` go to the scheduler and to each worker. `workers` are processes, by name."""

    def __init__(self, folder, *options):
        self._folder = folder
        self._options = list(map(str, options))
        self.workers = {}
        file = folder / "scheduler.json"
        self.scheduler = self._start(
            "scheduler", "dask_scheduler", "--port", "0", "--scheduler-file", str(file)
        )
        eventually(lambda: file.exists() and file.read_text().strip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_workers(self, *names, env=None):
        for name in names:
            self.workers[name] = self._start(
                name,
                "dask_worker",
                *(self.address, "--name", name, "--local-directory", str(self._folder)),
                *_ONE_PROCESS,
                env=env,
            )
        for name in names:
            eventually(lambda name=name: "Registered to" in self.log(name), timeout_s=120)

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def kill(self, process):
        process.kill()
        process.wait()

    def _start(self, name, program, *arguments, env=None):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *arguments]
        with (self._folder / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                [*command, *_LOOPBACK, *self._options], stderr=log, env=env, cwd=self._folder
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers.values(), self.scheduler):
            self.kill(process)

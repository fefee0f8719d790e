"""Kill a process between any two of its changes to a folder, and work out what a power cut leaves.

As a program it imports a module of scenarios once, and forks a process for each line of its input.
A scenario takes the folder, and a function by which it acknowledges something to the outside.
"""

import importlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

_CHANGES = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}
_WRITING = os.O_WRONLY | os.O_RDWR
_REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Ending:
    """`left` are the folder itself, and then what each kind of power cut makes of it."""

    was_killed: bool
    moment: int
    acknowledged: list
    left: list


class Killer:
    def __init__(self, module):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=_REPOSITORY,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def run(self, scenario, folder, kill_at=None):
        print(json.dumps([scenario.__name__, str(folder), kill_at]), file=self._process.stdin)
        self._process.stdin.flush()
        status = int(self._process.stdout.readline())
        assert status in (0, -signal.SIGKILL)
        moment, acknowledged = json.loads(folder.with_suffix(".json").read_text())
        cuts = sorted(folder.parent.glob(f"{folder.name}.cut*"))
        return Ending(status != 0, moment, acknowledged, [folder, *cuts])


class _Disk:
    """Only a sync makes a file's bytes, or a folder's names, sure to outlast a power cut."""

    def __init__(self, folder):
        self._folder = folder
        self._durable, self._held = {}, {}
        self.syncs = 0
        for path in (folder, *folder.rglob("*")):
            self.sync(path)

    def sync(self, path):
        content = self._names(path) if path.is_dir() else path.read_bytes()
        is_new = self._durable.get(self._node(path)) != content
        self.syncs += is_new and not path.parent.name.endswith(".draft")
        self._durable[self._node(path)] = content

    def cut(self, into, keeps_change):
        """`keeps_change` says of each name that is not synced whether it got to the disk."""
        folders = filter(Path.is_dir, (self._folder, *self._folder.rglob("*")))
        current = {self._node(path): self._names(path) for path in folders}

        def restore(node, path):
            if not node[1]:
                path.write_bytes(self._durable.get(node, b""))
                return
            path.mkdir()
            old, new = self._durable.get(node, {}), current.get(node, {})
            for name in sorted({*old, *new}):
                if inner := (new if keeps_change() else old).get(name):
                    restore(inner, path / name)

        restore(self._node(self._folder), into)

    def _names(self, folder):
        return {path.name: self._node(path) for path in folder.iterdir()}

    def _node(self, path):
        if (inode := path.stat().st_ino) not in self._held:
            self._held[inode] = os.open(path, os.O_PATH)  # so that no later file gets its number
        return inode, path.is_dir()


class _Victim:
    """A moment is a state of the folder, of what is durable, or of what is acknowledged.

    Changes within a draft make none: nobody reads it until it has its name.
    """

    def __init__(self, folder, kill_at):
        self._folder, self._kill_at, self._disk = folder, kill_at, _Disk(folder)
        self._acknowledged, self._moment, self._state = [], -1, None
        self._turn, self._is_looking = threading.RLock(), False

    def play(self, scenario):
        os.fsync = self._fsync
        sys.addaudithook(self._audit)
        scenario(self._folder, self._acknowledge)
        self._look()
        self._is_looking = True
        self._leave_evidence()

    def _audit(self, event, arguments):
        if event in _CHANGES and (event != "open" or arguments[2] & _WRITING):
            self._look()

    def _fsync(self, descriptor):
        with self._turn:
            self._look()
            self._disk.sync(Path(f"/proc/self/fd/{descriptor}").resolve())
            self._look()

    def _acknowledge(self, what):
        self._acknowledged.append(what)
        self._look()

    def _look(self):
        with self._turn:
            if self._is_looking:
                return
            self._is_looking = True
            names = sorted((root, sorted(a + b)) for root, a, b in os.walk(self._folder))
            names = [name for name in names if not name[0].endswith(("locks", ".draft"))]
            state = names, self._disk.syncs, len(self._acknowledged)
            if state != self._state:
                self._state, self._moment = state, self._moment + 1
                if self._moment == self._kill_at:
                    self._leave_evidence()
                    os.kill(os.getpid(), signal.SIGKILL)
            self._is_looking = False

    def _leave_evidence(self):
        chance = random.Random(self._moment)
        for number, keeps in enumerate(
            [lambda: chance.random() < 0.5, lambda: False, lambda: True]
        ):
            self._disk.cut(self._folder.with_suffix(f".cut{number}"), keeps)
        said = json.dumps([self._moment, self._acknowledged])
        self._folder.with_suffix(".json").write_text(said)


def _main(module):
    scenarios = importlib.import_module(module)
    for line in sys.stdin:
        name, folder, kill_at = json.loads(line)
        if not (child := os.fork()):
            try:
                _Victim(Path(folder), kill_at).play(getattr(scenarios, name))
            except BaseException:  # noqa: BLE001
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _main(sys.argv[1])

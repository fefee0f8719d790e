import os
import signal
import subprocess
import sys
import tempfile

from shadowloop.sandbox.scratch import scratch_folder

KILLED = """
import os
from shadowloop.sandbox.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "notes").mkdir()
    (folder / "notes" / "history").write_text("of a user")
    (folder / "notes").chmod(0o500)
    os.kill(os.getpid(), 9)
"""


def test_the_scratch_of_a_killed_process_is_deleted_and_that_in_use_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as in_use:
        env = os.environ | {"TMPDIR": str(tmp_path)}
        assert subprocess.run([sys.executable, "-c", KILLED], env=env).returncode == -signal.SIGKILL
        assert list(tmp_path.rglob("history"))

        with scratch_folder():
            assert not list(tmp_path.rglob("history"))
        assert in_use.is_dir()
    assert not list(tmp_path.iterdir())

"""An agent in a file of its own: run live in this process, and as a candidate in a worker."""

import importlib.util
import sys
import textwrap

from shadowloop.server.shadowing.backfill import backfill


class RunMode:
    def __init__(self, recording, models, monkeypatch):
        self.recording, self.workspace, self.models = recording, recording.workspace, models
        self._monkeypatch = monkeypatch
        monkeypatch.syspath_prepend(self.workspace.folder)
        monkeypatch.setenv("OPENAI_BASE_URL", models.url)
        monkeypatch.setenv("OPENAI_API_KEY", "live-key")

    def write(self, name, source):
        (self.workspace.folder / f"{name}.py").write_text(textwrap.dedent(source))

    def load(self, name, source):
        """Write the module, and import it here as the live agent."""
        self.write(name, source)
        spec = importlib.util.spec_from_file_location(name, self.workspace.folder / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        self._monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    def configure(self, entry, settings="", agent=""):
        self.workspace.configure(
            f"[agents.support]\n{agent}\n"
            f'[agents.support.candidates.v2]\nentry = "{entry}"\nallow = ["{self.models.root}"]\n'
            f'env = ["OPENAI_BASE_URL", "OPENAI_API_KEY"]\n{settings}'
        )

    def shadow(self, entry, settings="concurrency = 1", agent=""):
        """Shadow what has been recorded so far as the candidate v2, and give the tally."""
        self.recording.store()
        self.configure(entry, settings, agent)
        return backfill(self.workspace.warehouse, "support", "v2")

    def rows(self, query):
        return self.workspace.rows(query)

    def shadow_calls(self, columns="tool, answer"):
        return self.rows(
            f"SELECT {columns} FROM tool_calls JOIN (SELECT run_id, mirrored_run_id FROM runs) AS shadow USING (run_id) "
            "JOIN (SELECT run_id AS mirrored_run_id, started_at FROM runs) USING (mirrored_run_id) ORDER BY started_at, position"
        )

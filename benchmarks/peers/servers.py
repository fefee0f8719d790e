"""Phoenix and MLflow as servers on SQLite, with their telemetry and side jobs off."""

import os
import signal
import sqlite3
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx

from benchmarks.peers.environments import python_with
from tests.support.processes import eventually

_PORT = 6006  # any will do, in a network namespace of its own
_DATABASE = "data/spans.db"


@dataclass(frozen=True)
class Peer:
    name: str
    requirements: Sequence[str]
    command: Sequence[str]
    environment: Mapping[str, str]
    senders: int
    headers: Mapping[str, str] = field(default_factory=dict)

    def install(self) -> Path:
        return python_with(self.name.split(",")[0].lower(), self.requirements)

    @contextmanager
    def serving(self, folder: Path) -> Iterator[str]:
        """Yields its address. It sees none of the user's variables or files."""
        (folder / _DATABASE).parent.mkdir()
        python, log = self.install(), folder / "log"
        environment = {name: text.format(folder=folder) for name, text in self.environment.items()}
        with log.open("w") as output:
            process = subprocess.Popen(
                [python, "-m", *self.command],
                cwd=folder,
                env={"HOME": str(folder), "PATH": f"{python.parent}:{os.defpath}", **environment},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def is_up() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{self.name} did not start:\n{log.read_text()}")
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{_PORT}/", trust_env=False).is_success
            return False

        try:
            eventually(is_up, timeout_s=600, pause_s=0.5)
            yield f"http://127.0.0.1:{_PORT}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def count_spans(folder: Path) -> int:
    """Both name their table `spans`."""
    with closing(sqlite3.connect(f"file:{folder / _DATABASE}?mode=ro", 60, uri=True)) as database:
        return database.execute("SELECT count(*) FROM spans").fetchone()[0]


def compacted_bytes(folder: Path) -> int:
    """The database alone, with no log and no free pages."""
    with closing(sqlite3.connect(folder / _DATABASE, 60)) as database:
        database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
    return (folder / _DATABASE).stat().st_size


PHOENIX = Peer(
    "Phoenix",
    ["arize-phoenix==20.26.1", "opentelemetry-sdk<1.46", "opentelemetry-instrumentation>=0.55b0"],
    ["phoenix.server.main", "serve"],
    {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(_PORT),
        "PHOENIX_WORKING_DIR": "{folder}/work",
        "PHOENIX_SQL_DATABASE_URL": f"sqlite:///{{folder}}/{_DATABASE}",
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
        "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
        "PHOENIX_ENABLE_MCP_SERVER": "false",
    },
    senders=4,
)
_MLFLOW_SERVER = ["mlflow", "server", "--host", "127.0.0.1", "--port", str(_PORT)]
MLFLOW = Peer(
    "MLflow, one worker",
    ["mlflow==3.19.0"],
    [*_MLFLOW_SERVER, "--workers", "1"],
    {
        "MLFLOW_BACKEND_STORE_URI": f"sqlite:///{{folder}}/{_DATABASE}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    },
    senders=1,
    headers={"x-mlflow-experiment-id": "0"},
)
# As it comes, it can use several cores, but its workers take turns at the database.
MLFLOW_BY_DEFAULT = replace(MLFLOW, name="MLflow, four workers", command=_MLFLOW_SERVER, senders=4)
PEERS = {peer.name: peer for peer in (PHOENIX, MLFLOW, MLFLOW_BY_DEFAULT)}

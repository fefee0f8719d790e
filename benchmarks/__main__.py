"""Print each figure of speed, memory and disk beside its target."""

import argparse
import importlib
from pathlib import Path

from benchmarks.figures import HEADING
from tests.support.playback import read_transcripts

# Each is a module whose `measure` takes the transcripts and yields figures.
TARGETS = {
    "sdk": "sdk_overhead",
    "servers": "servers",
    "ingest": "ingest",
    "latency": "latency",
    "queries": "queries",
    "shadows": "shadows",
    "scaling": "scaling",
    "soak": "soak",
}
ON_REQUEST = {"removal": "removal", "cluster": "cluster", "roles": "roles"}


def main() -> None:
    parts = TARGETS | ON_REQUEST
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("transcripts", type=Path, help="with agent, version, case, model and tools")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=parts,
        default=list(TARGETS),
        help=f"default: all but {', '.join(ON_REQUEST)}",
    )
    parser.add_argument("--soak-minutes", type=float, default=20, help="default: 20")
    arguments = parser.parse_args()
    transcripts = read_transcripts(arguments.transcripts)

    print(HEADING)
    verdicts = []
    for name in arguments.only:
        part = importlib.import_module(f"benchmarks.{parts[name]}")
        print(f"{name}: {part.__doc__.splitlines()[0]}", flush=True)
        options = {"minutes": arguments.soak_minutes} if name == "soak" else {}
        for figure in part.measure(transcripts, **options):
            print(figure, flush=True)
            verdicts.append(figure.is_met)
    print(f"{verdicts.count(True)} met, {verdicts.count(False)} missed")


if __name__ == "__main__":
    main()

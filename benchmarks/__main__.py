import argparse
from pathlib import Path

from benchmarks import cluster, disk, ingest, removal, roles, sdk_overhead
from tests.support.playback import read_transcripts

BENCHMARKS = {
    "sdk": sdk_overhead,
    "ingest": ingest,
    "disk": disk,
    "removal": removal,
    "cluster": cluster,
    "roles": roles,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("transcripts", type=Path, help="with agent, version, case, model and tools")
parser.add_argument("--only", choices=BENCHMARKS)
arguments = parser.parse_args()

for name in [arguments.only] if arguments.only else BENCHMARKS:
    print(name)
    for label, value in BENCHMARKS[name].measure(read_transcripts(arguments.transcripts)).items():
        print(f"  {label:<32}{value:>12,.{2 if value < 100 else 0}f}", flush=True)

"""What the content assertions find in a folder of transcripts, and how long they take."""

import argparse
import time
from collections import Counter
from pathlib import Path

from shadowloop.server.config.assertions import AssertionSettings
from shadowloop.server.config.file import load_config
from tests.support.dialogues import findings_of, run_of
from tests.support.planted import plant
from tests.support.playback import read_transcripts

RULES = (
    *("false_success", "unknown_identifier", "lost_fact"),
    *("repeated_write", "personal_data", "bad_arguments"),
)
OUTCOMES = {True: "successful", False: "failed", None: "unlabelled"}
# A promise has to be declared. This one holds in all three shops' policies.
PROMISE = {"of": "refund", "needs": ["get_reservation_details", "get_order_details", "get_bills_*"]}


def timed(work, items):
    started = time.process_time()
    done = [work(item) for item in items]
    return done, (time.process_time() - started) / len(items) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with *.jsonl.gz and shadowloop.toml")
    parser.add_argument("--list", choices=OUTCOMES.values(), action="append", default=[])
    parser.add_argument("--plant", action="store_true", help="also count planted faults caught")
    options = parser.parse_args()
    config = load_config(options.folder / "shadowloop.toml")
    runs, flagged, found, planted = Counter(), Counter(), Counter(), Counter()
    for path in sorted(options.folder.glob("*.jsonl.gz")):
        transcripts = list(read_transcripts(path))
        built, building_ms = timed(run_of, transcripts)
        agent = config.agent(built[0].agent)
        on = agent.model_copy(update={"assertions": AssertionSettings(promise=PROMISE)})
        off = agent.model_copy(
            update={"assertions": AssertionSettings(**dict.fromkeys(RULES, False))}
        )
        _, bare_ms = timed(lambda run, off=off: findings_of(run, off), built)
        findings, first_ms = timed(lambda run, on=on: findings_of(run, on), built)
        print(
            f"{path.name}: {building_ms + bare_ms:.1f} ms of CPU a run without these assertions,"
            f" and {first_ms - bare_ms:.1f} ms more with them"
        )
        planted.update(plant(transcripts, on) if options.plant else ())
        for run, run_findings in zip(built, findings, strict=True):
            outcome = OUTCOMES[run.success]
            runs[outcome] += 1
            found.update((finding.rule, outcome) for finding in run_findings)
            flagged.update({(finding.rule, outcome) for finding in run_findings})
            for finding in run_findings if outcome in options.list else ():
                print(f"  {outcome} {run.case}/{run.trial} step {finding.step}", end=" ")
                print(finding.rule, finding.evidence)

    print("\n| findings (runs) |", " | ".join(f"{n} {name}" for name, n in runs.items()), "|")
    for rule in ("promise", *RULES):
        cells = (f"{found[rule, name]} ({flagged[rule, name]})" for name in runs)
        print(f"| `{rule}` |", " | ".join(cells), "|")
    for fault in dict.fromkeys(fault for fault, _ in planted):
        caught = planted[fault, True]
        print(f"{fault}: caught {caught} of {caught + planted[fault, False]}")


if __name__ == "__main__":
    main()

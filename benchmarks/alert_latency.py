"""Seconds from a runaway's first step until a real Alertmanager has it, with the default rules."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import shadowloop as sl
from tests.support.alertmanager import Alertmanager, run_away
from tests.support.processes import Serve, eventually

STEP_S = 0.25


def seconds_until_notified(
    alertmanager: Alertmanager, agent: str, breaker: sl.Breaker | None
) -> float:
    began = time.monotonic()
    with contextlib.suppress(sl.BreakerTripped):
        run_away(agent, lambda: alertmanager.active(agent=agent), breaker, STEP_S)
    eventually(lambda: alertmanager.active(agent=agent), pause_s=0.05)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runaways", type=int, default=5, help="Of each kind.")
    parser.add_argument("--resolve", action="store_true", help="Also wait until they resolve.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Alertmanager(Path(scratch)) as alertmanager:
        config = Path(scratch) / "shadowloop.toml"
        config.write_text(
            f'[alerts.channels.am]\nkind = "alertmanager"\nurl = "{alertmanager.url}"'
        )
        with Serve(Path(scratch) / "store", "--config", config) as serve:
            sl.configure(endpoint=serve.url)
            for kind, breaker in (("stopped by its breaker", sl.Breaker()), ("still going", None)):
                took_s = [
                    seconds_until_notified(alertmanager, f"{kind} {number}", breaker)
                    for number in range(arguments.runaways)
                ]
                print(f"{kind}: median {statistics.median(took_s):.1f} s, most {max(took_s):.1f} s")
            sl.flush()
            if arguments.resolve:
                ended = time.monotonic()
                eventually(lambda: not alertmanager.active(), timeout_s=900, pause_s=1)
                print(f"resolved {time.monotonic() - ended:.0f} s after the last runaway ended")


if __name__ == "__main__":
    main()

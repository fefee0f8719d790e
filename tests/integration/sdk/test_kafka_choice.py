"""Where `configure` sends spans, as far as that shows without a broker."""

import os
import subprocess
import sys

import pytest

AGENT = """
import sys
import shadowloop as sl

sl.configure({arguments})
print("kafka" in sys.modules, sl.flush(0))
"""
BROKERS = {"SHADOWLOOP_KAFKA_BROKERS": "127.0.0.1:1"}
CHOSEN = {**BROKERS, "SHADOWLOOP_EXPORT": "kafka"}
NO_CA = {"SHADOWLOOP_KAFKA_SECURITY": "ssl", "SHADOWLOOP_KAFKA_CA_FILE": "absent.pem"}


@pytest.mark.parametrize(
    ("arguments", "variables", "printed", "warned"),
    [
        ("", BROKERS, "False True", ""),
        ("", CHOSEN, "True True", ""),
        ("endpoint='http://127.0.0.1:1'", CHOSEN, "False True", ""),
        ("kafka=True", {}, "True False", "exports nothing: SHADOWLOOP_KAFKA_BROKERS is not set"),
        ("kafka='127.0.0.1:1'", NO_CA, "True False", "CA_FILE must be a file of PEM certificates"),
    ],
)
def test_kafka_is_loaded_only_when_chosen_and_wrong_settings_stop_no_agent(
    arguments, variables, printed, warned
):
    done = subprocess.run(
        [sys.executable, "-c", AGENT.format(arguments=arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout.strip()) == (0, printed)
    assert warned in done.stderr and done.stderr.count("\n") == bool(warned)

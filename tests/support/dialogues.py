"""Transcripts straight to runs and their assertions' findings, with no store between."""

import json

from shadowloop.assembly.transcripts import build_transcript_run
from shadowloop.records.facts import Fact
from shadowloop.rules.assertions.dialogue import Dialogue
from shadowloop.rules.own_prices import PriceList


def run_of(transcript):
    envelope = json.dumps({"agent": transcript.get("agent", "shop")}).encode()
    body = json.dumps(transcript).encode()
    fact = Fact("transcript", "0" * 32, "", 0, [body], envelope)
    return build_transcript_run(fact, PriceList({}), keep_prompts=False)


def findings_of(run, agent):
    return Dialogue(agent).check(run).findings

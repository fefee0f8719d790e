"""Transcripts straight to runs and their assertions' findings, with no store between."""

import json

from shadowloop.rules.prices import PriceList
from shadowloop.server.checks.runner import CheckedConversation
from shadowloop.server.facts.fact import Fact
from shadowloop.server.normalize.transcripts import build_transcript_run


def run_of(transcript):
    envelope = json.dumps({"agent": transcript.get("agent", "shop")}).encode()
    body = json.dumps(transcript).encode()
    fact = Fact("transcript", "0" * 32, "", 0, [body], envelope)
    return build_transcript_run(fact, PriceList({}), keep_prompts=False)


def findings_of(run, agent):
    return CheckedConversation(agent).check(run).findings

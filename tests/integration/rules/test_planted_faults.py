from collections import defaultdict
from itertools import islice

from shadowloop.server.config.assertions import AssertionSettings
from shadowloop.server.config.file import load_config
from tests.support.planted import PLANTERS, plant
from tests.support.playback import read_transcripts


def test_faults_planted_in_real_runs_are_caught(data):
    rules = AssertionSettings(promise={"of": "refund", "needs": "get_order_details"})
    agent = load_config(data / "shadowloop.toml").agent("retail")
    transcripts = islice(read_transcripts(data / "retail-gpt-4o.jsonl.gz"), 30)
    caught = defaultdict(list)
    for fault, is_caught in plant(transcripts, agent.model_copy(update={"assertions": rules})):
        caught[fault].append(is_caught)

    assert len(caught) == len(PLANTERS) + 1
    for fault, detections in caught.items():
        assert len(detections) >= 5
        assert sum(detections) >= 0.8 * len(detections), fault

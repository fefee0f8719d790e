"""Small files of every kind that can be imported, each with the values that it must give."""

import json
import os
from pathlib import Path

import pytest

from shadowloop.server.ingest.importer import import_files

_DATA = os.environ.get("SHADOWLOOP_TEST_DATA", Path(__file__).parents[4] / "shared" / "data")
SAMPLES = Path(_DATA).parent / "inputs"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.exists() else {}


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_file_gives_its_values(workspace, name):
    import_files(workspace.store, [SAMPLES / name], config=workspace.warehouse.config)
    rows = workspace.rows(EXPECTED[name]["sql"])
    assert list(map(list, rows)) == list(map(pytest.approx, EXPECTED[name]["rows"]))

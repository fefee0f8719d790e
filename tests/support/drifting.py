"""Conversations for drift to measure: as numbers, and as transcripts."""

import numpy as np

from shadowloop.server.drift.samples import AMOUNTS, Sample
from tests.support.chats import transcript


def sample_of(indicators=(), **amounts):
    """`indicators` has a list of series for each conversation."""
    size = len(indicators) or len(next(iter(amounts.values())))
    columns = np.column_stack([amounts.get(name, np.full(size, np.nan)) for name in AMOUNTS])
    places = {}
    pairs = [
        (row, places.setdefault(value, len(places)))
        for row, own in enumerate(indicators)
        for value in own
    ]
    return Sample.of(
        columns.astype(float), list(places), *np.array(pairs, np.intp).reshape(-1, 2).T
    )


def calling(tool, count, version="v1", **fields):
    return [
        transcript((tool, {}), version=version, case=f"{version}-{tool}-{n}", **fields)
        for n in range(count)
    ]

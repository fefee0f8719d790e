"""How far the tables are behind the facts, whichever processes write the two."""

import time

from shadowloop.assembly.derived import Derived
from shadowloop.store.fact_reader import FactReader


def assembly_lag_s(derived: Derived) -> float:
    """The age of the oldest commit that the tables lack."""
    reader = FactReader(derived.store)
    newest, done = reader.watermarks(), derived.watermarks()
    now_ns = time.time_ns()
    oldest_ns = now_ns
    for writer, last in newest.items():
        if (following := done.get(writer, 0) + 1) <= last:
            for _, facts in reader.new_files(done, {writer: following}):
                if fact := next(facts, None):
                    oldest_ns = min(oldest_ns, fact.received_ns)
    return (now_ns - oldest_ns) / 1e9

"""The pytest plugin. It is loaded wherever shadowloop is installed, so it imports little."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from shadowloop.records.errors import require_server

if TYPE_CHECKING:
    from shadowloop.testing.faults import Faults
    from shadowloop.testing.recording import Recording


@pytest.fixture
def sl_recording(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Recording]:
    """Record the runs, steps, tool calls and findings of the agents that this test calls."""
    require_server("The sl_recording fixture")
    from shadowloop.testing.recording import Recording

    with Recording(tmp_path_factory.mktemp("shadowloop")) as recording:
        yield recording


@pytest.fixture
def sl_faults(sl_recording: Recording) -> Callable[..., Faults]:
    """Inject faults into tools: `with sl_faults(sl.Fault(503, "refund")) as faults:`.

    After the block, `faults.outcome` says how the agent coped.
    """
    from shadowloop.testing.faults import Faults

    return functools.partial(Faults, sl_recording)

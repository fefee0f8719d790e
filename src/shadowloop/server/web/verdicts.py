"""The gate's verdicts for the first page, which must not wait for a large store to be read."""

from collections.abc import Mapping
from functools import partial

from shadowloop.server.analytics.cache import BackgroundRefresh
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.web.cache import is_large
from shadowloop.server.web.rollout_routes import ListedRollout, rollouts

_VERDICTS_SHARE_OF_TIME = 0.05
_PATIENCE_S = 2.0


class Verdicts:
    """Each new span outdates the gate's own cache, so on live traffic a reading is never free."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._paced = BackgroundRefresh(
            partial(rollouts, warehouse), partial(catch_up, warehouse), _VERDICTS_SHARE_OF_TIME
        )

    def latest(self) -> Mapping[tuple[str, str], ListedRollout]:
        """By agent and candidate. Where reading is slow, they are those of the reading before."""
        self._paced.renew()
        if not is_large(self._warehouse):
            self._paced.wait_if_quick(_PATIENCE_S)
        return {(each.agent, each.candidate): each for each in self._paced.value or ()}

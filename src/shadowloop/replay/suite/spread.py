"""Choose cases that hold every kind of traffic, and the common kinds in their true shares."""

from collections.abc import Iterable, Sequence

import numpy as np

from shadowloop.records.ids import derive_id
from shadowloop.records.suites import Manifest, Split
from shadowloop.replay.suite.traffic import Mix, Prospect

_MOST_TRAITS = 300  # the commonest


def split_of(case_id: str, manifest: Manifest) -> Split:
    """By the seed and the case alone, so no later drawing moves a case out of the holdout."""
    lot = int(derive_id(str(manifest.seed), "holdout", case_id)[:13], 16) / 16**13
    return "holdout" if lot < manifest.holdout else "main"


class Spread:
    """Offers the pool's cases, each at most once. Ties go to the earlier one."""

    def __init__(self, pool: Sequence[Prospect], traffic: Mix, covered: Iterable[str]) -> None:
        self._pool = pool
        traits = list(traffic.traits)[:_MOST_TRAITS]
        self._columns = {trait: column for column, trait in enumerate(traits)}
        self._has = np.array([self._row(each.traits) for each in pool], np.float64)
        self._shares = np.array([traffic.share(trait) for trait in traits])
        self._covered = np.array(self._row(covered), np.bool_)
        self._is_open = np.ones(len(pool), np.bool_)

    def offer(self, wanted: int, kept: Sequence[Prospect]) -> list[Prospect]:
        """The next ones, to go with those `kept`. Up to half are there for a trait that lacks."""
        counts = np.zeros(len(self._shares)) + sum(np.array(self._row(p.traits)) for p in kept)
        offered: list[Prospect] = []
        while len(offered) < wanted and self._is_open.any():
            owed = self._shares * (len(kept) + len(offered) + 1) - counts
            # How much nearer each case brings the counts to the shares, in squared distance.
            gain = (self._has @ (2 * owed - 1)).round(6)
            lacking = self._has @ ((counts == 0) & ~self._covered) * self._is_open
            covers = lacking.any() and 2 * len(offered) < wanted
            fitting = lacking == lacking.max() if covers else self._is_open
            place = int(np.where(fitting, gain, -np.inf).argmax())
            self._is_open[place] = False
            counts += self._has[place]
            offered.append(self._pool[place])
        return offered

    def _row(self, traits: Iterable[str]) -> list[bool]:
        present = set(traits)
        return [trait in present for trait in self._columns]

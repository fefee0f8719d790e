"""Public benchmarks' scores, which can rule a candidate out before anything is spent."""

from collections.abc import Iterable, Iterator

from shadowloop.analytics.scores.scoreboard import PublicScore, ScreenedOut
from shadowloop.records.score_settings import ScoreSettings


def screen(settings: ScoreSettings, names: Iterable[str]) -> tuple[list[str], list[ScreenedOut]]:
    """Those kept, and those dropped. A candidate with no score entered is kept."""
    kept, dropped = [], []
    for name in names:
        public = public_scores(settings, name)
        short = [
            f"{each.score:g} on {each.benchmark} is below the minimum of {each.minimum:g}"
            for each in public
            if each.minimum is not None and each.score < each.minimum
        ]
        if short:
            dropped.append(ScreenedOut(name, "; ".join(short), public))
        else:
            kept.append(name)
    return kept, dropped


def unscreened_notes(settings: ScoreSettings, played: Iterable[str]) -> Iterator[str]:
    """A misspelt name in a benchmark's scores would otherwise let a candidate through unseen."""
    for candidate in played:
        for name, benchmark in settings.benchmarks.items():
            if benchmark.minimum is not None and candidate not in benchmark.scores:
                yield f"{candidate} has no score entered for {name}, so it was not screened by it."


def public_scores(settings: ScoreSettings, candidate: str) -> tuple[PublicScore, ...]:
    return tuple(
        PublicScore(name, benchmark.scores[candidate], benchmark.minimum)
        for name, benchmark in settings.benchmarks.items()
        if candidate in benchmark.scores
    )

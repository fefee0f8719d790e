"""The rules on what users meet: failures, errors, refusals, and empty or changed replies.

Most of them count the conversations that have one of the marks in `pipeline/run_marks.py`. Such an
alert fires until later conversations show that the trouble is over.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from shadowloop.records.errors import counted, listed
from shadowloop.server.alerts.alert import Signal, runs_link
from shadowloop.server.alerts.rules.surges import (
    Conversations,
    Surge,
    Threshold,
    evidence_needed,
    find_surge,
    surge_of,
    week_total,
)
from shadowloop.server.alerts.rules.traffic import MIN_USUAL_RUNS, LiveRun, LiveTraffic
from shadowloop.server.config.alerts import (
    CallErrorsRule,
    NewErrorRule,
    QualityRule,
    ReplyLengthRule,
)
from shadowloop.server.pipeline.run_marks import (
    CALLED,
    EMPTY,
    FAILED,
    MODEL,
    RAISED_KIND,
    REFUSAL,
    REPLIED,
    RUN,
    TOOL,
)
from shadowloop.server.stats.labels import USUAL_COVERAGE, are_complaints

_NEW_ERROR_CHANCE = 1e-4
"""How unlikely it must be that an old, rare error has so far struck only the new version."""

_MAX_NAMED = 3


def success_rate(traffic: LiveTraffic, rule: QualityRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if more conversations are labelled a failure than usual."""
    labelled = traffic.labelled
    failures = [run for run in labelled.runs if run.success is False]
    if not failures or not failures[0].is_live:
        return
    if not traffic.runs or traffic.runs[0].active_s < now_s - rule.window_s:
        return
    recent = Conversations.of(labelled.runs, failures)
    needed = evidence_needed(traffic, now_s)
    if are_complaints(labelled.failures, labelled.conversations, labelled.all_conversations):
        if surge := _complaints_surge(traffic, recent.hits(), rule, needed, now_s):
            harm, clues = "was labelled a failure", _clues(surge, traffic.runs)
            signal = _signal("success_rate", traffic, surge, harm, clues, success="false")
            yield replace(signal, value=1 - surge.rate)
        return
    threshold = Threshold.of(rule, labelled.failures, labelled.conversations)
    if rule.above is None and 2 * len(recent.runs) < _span(labelled.runs):
        # Where few conversations have a label, those that failed may get one more often.
        threshold = replace(threshold, limit=None)
    surge = find_surge(recent, threshold, needed, -math.inf, until_recovered=True)
    if surge is None or _awaits_labels(surge, traffic, rule, needed):
        return
    subject = surge.subject(traffic.agent)
    if surge.usual is None:
        harm = f"success is at {1 - surge.rate:.0%} for {subject}"
    else:
        harm = f"success fell from {1 - surge.usual:.0%} to {1 - surge.rate:.0%} for {subject}"
    yield Signal(
        rule="success_rate",
        agent=traffic.agent,
        summary=f"{harm}: {surge.share} failed{_clues(surge, labelled.runs)}",
        value=1 - surge.rate,
        link=runs_link(traffic.agent, surge.started_s, success="false"),
    )


def error_rate(traffic: LiveTraffic, rule: QualityRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if more conversations have a run that ends in an error than usual."""
    if surge := _marked_surge(traffic, rule, now_s, FAILED + RUN):
        clues = _clues(surge, traffic.runs)
        yield _signal("error_rate", traffic, surge, "ended in an error", clues, status="error")


def call_errors(traffic: LiveTraffic, rule: CallErrorsRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal for each tool, and for the model, whose calls fail more often than usual."""
    for mark in sorted(traffic.marked):
        if not mark.startswith(FAILED) or (place := mark.removeprefix(FAILED)) == RUN:
            continue
        tool = None if place == MODEL else place.removeprefix(TOOL)
        if any(fnmatchcase(tool or MODEL, glob) for glob in rule.ignore):
            continue
        if surge := _marked_surge(traffic, rule, now_s, mark, tool and CALLED + tool):
            kinds = [kind for kind, at in _common_errors(surge) if at == place and kind]
            clues = f"; the error is {listed(kinds)}" if kinds else ""
            harm = f"had a failed call of {tool or 'the model'}"
            signal = _signal("call_errors", traffic, surge, harm, clues, tool=tool)
            yield replace(signal, labels={"tool": tool[:200]} if tool else {})


def refusals(traffic: LiveTraffic, rule: QualityRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if more conversations have a reply that refuses than usual."""
    if surge := _marked_surge(traffic, rule, now_s, REFUSAL, REPLIED):
        clues = _clues(surge, traffic.runs, REFUSAL)
        yield _signal("refusals", traffic, surge, "gave a refusal", clues)


def empty_replies(traffic: LiveTraffic, rule: QualityRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if more conversations have an empty reply than usual."""
    if surge := _marked_surge(traffic, rule, now_s, EMPTY, REPLIED):
        # An agent that answers through a tool may always end with nothing to add.
        used_tools = all(any(mark.startswith(CALLED) for mark in run.marks) for run in surge.hits)
        if surge.usual is not None or rule.above is not None or not used_tools:
            clues = _clues(surge, traffic.runs, EMPTY)
            yield _signal("empty_replies", traffic, surge, "gave an empty reply", clues)


def reply_length(traffic: LiveTraffic, rule: ReplyLengthRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if most replies are far shorter, or far longer, than the usual median."""
    # Ids are random, so this picks any turn of each conversation, as the baseline does.
    replies = [run for run in traffic.runs if run.reply_length]
    picked = {run.conversation: run for run in sorted(replies, key=lambda run: run.run_id)}
    runs = [run for run in replies if picked[run.conversation] is run]
    quartiles = traffic.baseline.reply_quartiles
    if quartiles is None:
        runs, first = runs[:-MIN_USUAL_RUNS], runs[-MIN_USUAL_RUNS:]
        if not runs:
            return
        quartiles = np.quantile([run.reply_length or 0 for run in first], (0.25, 0.5, 0.75))
    lower, median, upper = quartiles
    shortest, longest = min(median / rule.times_usual, lower), max(median * rule.times_usual, upper)
    needed, since_s = evidence_needed(traffic, now_s), now_s - rule.window_s
    for change, hits in (
        ("shorter", [run for run in runs if (run.reply_length or 0) < shortest]),
        ("longer", [run for run in runs if (run.reply_length or 0) > longest]),
    ):
        if not hits or not hits[0].is_live:
            continue
        recent = Conversations.of(runs, hits)
        if surge := find_surge(recent, Threshold(0.5), needed, since_s, until_recovered=True):
            length = float(np.median([run.reply_length or 0 for run in surge.hits]))
            yield Signal(
                rule="reply_length",
                agent=traffic.agent,
                summary=(
                    f"{surge.subject(traffic.agent)} gave far {change} replies in {surge.share}: "
                    f"about {length:,.0f} characters, and the usual is {median:,.0f}"
                ),
                value=length,
                link=runs_link(traffic.agent, surge.started_s),
            )
            return


def new_error(traffic: LiveTraffic, rule: NewErrorRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal for each live version that keeps having errors that no earlier one had."""
    began_s = {run.version: run.active_s for run in traffic.runs}
    began_s |= {past.version: past.first_s for past in traffic.baseline.versions}
    if len(began_s) < 2:
        return
    recent = Conversations.of(traffic.runs, ())
    # Runs that arrived together have the same time, but are in order.
    rows = {run.version: row for row, run in enumerate(traffic.runs)}
    order = sorted(began_s, key=lambda version: (began_s[version], -rows.get(version, 0)))
    for version in filter(None, recent.live_versions()):
        earlier = set(order[: order.index(version)])
        if found := _new_errors(traffic, recent, version, earlier, rule, now_s):
            surge = max(found.values(), key=lambda surge: len(surge.hits))
            errors = _describe_errors([_kind_and_place(mark) for mark in found])
            yield Signal(
                rule="new_error",
                agent=traffic.agent,
                labels={"version": version[:200]},
                summary=(
                    f"{surge.subject(traffic.agent)} has a new kind of error in {surge.share}: "
                    f"{errors}, which no earlier version had in the past week"
                ),
                value=surge.rate,
                link=runs_link(traffic.agent, surge.started_s, version=version),
            )


def _new_errors(
    traffic: LiveTraffic,
    recent: Conversations,
    version: str,
    earlier: set[str | None],
    rule: NewErrorRule,
    now_s: float,
) -> dict[str, Surge]:
    """Return the version's conversations with each kind of error that is new, by its mark."""
    pasts = traffic.baseline.versions

    def total(versions: set[str | None]) -> int:
        in_baseline = sum(past.conversations for past in pasts if past.version in versions)
        runs = [run for run in recent.runs if run.version in versions]
        return week_total(traffic, in_baseline, runs)

    own, before = total({version}), total(earlier)
    found = {}
    for mark, runs in sorted(traffic.marked.items()):
        if not mark.startswith(RAISED_KIND) or len(runs) < rule.at_least:
            continue
        is_old = any(run.version in earlier for run in runs) or any(
            mark in past.marks for past in pasts if past.version in earlier
        )
        hits = list({run.conversation: run for run in runs if run.version == version}.values())
        if is_old or len(hits) < rule.at_least:
            continue
        is_current = hits[0].is_live and hits[0].active_s >= now_s - rule.window_s
        in_baseline = sum(past.marks.get(mark, 0) for past in pasts if past.version == version)
        chance = (own / (own + before)) ** week_total(traffic, in_baseline, hits)
        if is_current and chance <= _NEW_ERROR_CHANCE:
            found[mark] = Surge(hits, max(len(recent.of_version(version).runs), len(hits)))
    return found


def _marked_surge(
    traffic: LiveTraffic, rule: QualityRule, now_s: float, mark: str, among: str | None = None
) -> Surge | None:
    """Return a surge of one mark, in the conversations that have the mark `among` or in all."""
    runs = traffic.marked.get(mark)
    if not runs or not runs[0].is_live or runs[0].active_s < now_s - rule.window_s:
        return None
    recent = Conversations.of(traffic.marked[among] if among else traffic.runs, runs)
    past = traffic.baseline
    threshold = Threshold.of(
        rule,
        week_total(traffic, past.count(mark), recent.hits()),
        week_total(traffic, past.count(among) if among else past.conversations, recent.runs),
    )
    needed = evidence_needed(traffic, now_s)
    return find_surge(recent, threshold, needed, now_s - rule.window_s, until_recovered=True)


def _signal(
    name: str, traffic: LiveTraffic, surge: Surge, harm: str, clues: str, **filters: str | None
) -> Signal:
    usual = "" if surge.usual is None else f", up from {surge.usual:.1%}"
    return Signal(
        rule=name,
        agent=traffic.agent,
        summary=f"{surge.subject(traffic.agent)} {harm} in {surge.share}{usual}{clues}",
        value=surge.rate,
        link=runs_link(traffic.agent, surge.started_s, **filters),
    )


def _complaints_surge(
    traffic: LiveTraffic, hits: Sequence[LiveRun], rule: QualityRule, needed: float, now_s: float
) -> Surge | None:
    """Return a surge of failures among all conversations, labelled or not.

    The newest conversations may yet get complaints, so those after the last hit do not count.
    """
    labelled = traffic.labelled
    if max(hits[0].active_s, labelled.complained_s) < now_s - rule.window_s:
        return None
    is_hit = np.zeros(_span(hits), np.bool_)
    is_hit[[run.position - hits[0].position for run in hits]] = True
    until_newest = labelled.all_conversations - hits[0].position + 1
    surge = surge_of(hits, is_hit, Threshold.of(rule, labelled.failures, until_newest), needed)
    live = Conversations.of(traffic.runs, ()).live_versions()
    return surge if surge and surge.commonest_version in live else None


def _span(runs: Sequence[LiveRun]) -> int:
    """Return how many conversations there are from the first of these runs to the last."""
    return runs[-1].position - runs[0].position + 1


def _awaits_labels(surge: Surge, traffic: LiveTraffic, rule: QualityRule, needed: float) -> bool:
    """Return whether the fall may only be that complaints come sooner than praise.

    Where the window has fewer labels than usual, failures must have risen among all conversations.
    """
    labelled, span = traffic.labelled, _span(surge.hits)
    expected = USUAL_COVERAGE * span * labelled.conversations / labelled.all_conversations
    if surge.usual is None or surge.conversations >= expected:
        return False
    among_all = Threshold(None, rule.times_usual, labelled.failures, labelled.all_conversations)
    [evidence] = among_all.over_usual(np.array([len(surge.hits)], float), np.array([span], float))
    return bool(evidence < needed)


def _clues(surge: Surge, runs: Sequence[LiveRun], known: str = "") -> str:
    """Return what sets the hits apart: their errors, their replies, and tools that they lack."""
    clues = []
    if errors := _common_errors(surge):
        clues.append(f"they had {_describe_errors(errors)}")
    counts = Counter(mark for run in surge.hits for mark in run.marks)
    for mark, words in ((REFUSAL, "a refusal"), (EMPTY, "an empty reply")):
        if mark != known and 2 * counts[mark] > len(surge.hits):
            clues.append(f"{counts[mark]:,} got {words}")
    hits = {run.conversation for run in surge.hits}
    others = [run for run in runs if run.conversation not in hits]
    if not errors and min(len(others), len(hits)) >= _MAX_NAMED:
        usual = Counter(mark for run in others for mark in run.marks)
        changes = {
            mark.removeprefix(CALLED): counts[mark] / len(hits) - usual[mark] / len(others)
            for mark in sorted(usual | counts)
            if mark.startswith(CALLED)
        }
        for words, sign in (("stopped", -1), ("started", 1)):
            if tools := [tool for tool, change in changes.items() if sign * change > 0.5]:
                clues.append(f"most {words} calling {listed(tools[:_MAX_NAMED])}")
    return "".join(f"; {clue}" for clue in clues)


def _common_errors(surge: Surge) -> list[tuple[str, str]]:
    """Return the kind and the place of each error that a quarter of the hits have."""
    counts = Counter(
        mark for run in surge.hits for mark in run.marks if mark.startswith(RAISED_KIND)
    )
    return [
        _kind_and_place(mark) for mark, count in counts.most_common() if 4 * count > len(surge.hits)
    ]


def _kind_and_place(mark: str) -> tuple[str, str]:
    kind, _, place = mark.removeprefix(RAISED_KIND).partition(":")
    return kind, place


def _describe_errors(errors: Sequence[tuple[str, str]]) -> str:
    """Return errors in words. One that ended the run is named only where it began."""
    inner = {kind for kind, place in errors if place != RUN}
    places = {RUN: "the run", MODEL: "a model call"}
    named = [
        f"{kind or 'an error'} in {places.get(place) or place.removeprefix(TOOL)}"
        for kind, place in errors
        if place != RUN or kind not in inner
    ]
    rest = [counted(len(named) - _MAX_NAMED, "other kind")] if named[_MAX_NAMED:] else []
    return listed(named[:_MAX_NAMED] + rest)

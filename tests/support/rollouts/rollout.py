"""Record a scenario's traffic with the SDK, try its candidate, and read the gate as it goes."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import shadowloop as sl
from shadowloop.server.gate.assessment import Assessment
from shadowloop.server.gate.decision import decide
from shadowloop.server.gate.query import assess
from shadowloop.server.gate.results import GateResult, GateTarget
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.judges.stored import judge_stored
from shadowloop.server.web import review_routes
from tests.support.chats import says, usage, user
from tests.support.model_server import ModelServer, Raw
from tests.support.recording import Recording
from tests.support.rollouts import shop
from tests.support.rollouts.models import (
    INSTRUCTIONS,
    Player,
    Step,
    Traffic,
    blind_choice,
    right,
    truthful_judge,
)

LIVE_MODEL, NEW_MODEL, JUDGE_MODEL = "gpt-4o", "gpt-4o-mini", "gpt-4.1"
_READ_EVERY = 10
_NAMES = {"agent": "support", "candidate": "mini"}
_IDLE_S = 3600  # The gate is read as it would be once the conversations have ended.


@dataclass(frozen=True)
class Scenario:
    name: str
    right_verdicts: str
    """Such as "reject" or "hold or reject". Before the end, a hold is never wrong."""
    candidate: Callable = right
    names: str = ""
    """What the verdict's summary must mention."""
    sizes: tuple[int, ...] = (20, 40, 100, 200, 400)
    """The traffic grows to each size in turn, until there is a verdict other than hold."""
    reference: Callable = right
    traffic: Traffic = field(default_factory=Traffic)
    mode: str = "step"
    """Or "run", or "trials"."""
    judge: Callable = truthful_judge
    is_judge_configured: bool = False
    agent_keys: str = ""
    model: str = NEW_MODEL
    serves_reference: bool = True
    reviews: int = 0
    """The most blind reviews that are given, once the traffic has reached its last size."""
    reference_trials: int = 2
    outcomes: tuple[Callable, Callable] | None = None
    """For trials, whether the reference and the candidate succeed in a conversation."""
    retired: Callable | None = None
    """The model of a version that had the traffic up to the first size, before a deploy."""
    delays_s: tuple[float, float] = (0, 0)
    """How long the endpoint takes for the reference's model, and for the candidate."""
    rate_limited_s: float = 0


@dataclass(frozen=True)
class Outcome:
    scenario: Scenario
    readings: list[GateResult]

    @property
    def result(self):
        """The reading that a team would act on. Where reviews are given, it waits for them."""
        return self.readings[-1] if self.scenario.reviews else first_verdict(self.readings)

    @property
    def fault(self):
        """What is wrong with the verdicts, or None."""
        scenario, allowed = self.scenario, self.scenario.right_verdicts.split(" or ")
        for reading in [self.result] if scenario.reviews else self.readings:
            if reading.verdict not in ("hold", *allowed):
                return f"{reading.verdict} after {reading.conversations.settled} conversations"
        if self.result.verdict not in allowed:
            return f"still a hold after {self.result.conversations.settled} conversations"
        return None if scenario.names in self.result.summary else f"{scenario.names} is not named"


def first_verdict(readings):
    """Return the first reading that is no hold, or else the last."""
    return next((reading for reading in readings if reading.verdict != "hold"), readings[-1])


def roll_out(scenario, workspace):
    with _started(scenario, workspace) as rollout:
        readings = []
        if scenario.retired:
            rollout.grow_to(scenario.sizes[0], scenario.retired, "9f2c41a")
        for size in scenario.sizes[bool(scenario.retired) :]:
            rollout.grow_to(size, scenario.reference, "3be07d5" if scenario.retired else "v1")
            seen = readings[-1].conversations.settled if readings else 0
            readings += readings_so_far(workspace.warehouse, GateTarget(**_NAMES), after=seen)
            if not scenario.reviews and any(reading.verdict != "hold" for reading in readings):
                break
        readings += rollout.review(scenario.reviews)
    return Outcome(scenario, readings)


def readings_so_far(warehouse, target, *, after=0):
    """Return the gate's result as it stood after every ten conversations, and as it stands now."""
    result, assessment = assess(warehouse, target, time.time() + _IDLE_S)
    if assessment is None:
        return [result]
    evidence, rows = assessment.evidence, assessment.settled
    sizes = range(after + _READ_EVERY, len(rows), _READ_EVERY)
    earlier = (replace(evidence, conversations=rows.first(size)) for size in sizes)
    return [
        *(decide(Assessment(limits, assessment.limits, assessment.now_s)) for limits in earlier),
        result,
    ]


@contextmanager
def _started(scenario, workspace):
    with (
        ModelServer(keeps_alive=True) as server,
        Recording(workspace) as recording,
        patch.dict(os.environ, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="test-key"),
    ):
        server.answer = _Endpoint(scenario)
        shutil.copy(shop.__file__, workspace.folder)
        workspace.configure(_configuration(scenario, server))
        yield _Rollout(scenario, recording)


class ReviewBatch:
    """Takes the place of the routes' committer, since assembly after each review is slow."""

    def __init__(self):
        self.facts = []

    def submit(self, facts):
        self.facts += facts
        done = Future()
        done.set_result(None)
        return done


class _Rollout:
    def __init__(self, scenario, recording):
        self._scenario, self._recording, self._size = scenario, recording, 0

    def grow_to(self, size, model, version):
        """Record further conversations, and give them to the candidate."""
        scenario, conversations = self._scenario, range(self._size, size)
        self._size = size
        if scenario.mode == "trials":
            theirs, ours = scenario.outcomes or (None, None)
            for trial in range(scenario.reference_trials):
                self._record(conversations, version, LIVE_MODEL, model, trial, theirs)
            self._record(conversations, "mini", scenario.model, scenario.candidate, 0, ours)
        else:
            self._record(conversations, version, LIVE_MODEL, model)
        warehouse = self._recording.store().warehouse
        if scenario.mode != "trials":
            backfill(warehouse, *_NAMES.values())
        elif scenario.is_judge_configured:
            judge_stored(warehouse, "support")

    def review(self, most):
        """Review from the blind queue, and yield the gate's result after every ten reviews.

        It stops early only at the right verdict, so that reviews can overturn another.
        """
        workspace = self._recording.workspace
        warehouse = workspace.warehouse
        for _ in range(most // _READ_EVERY):
            batch, ticket = ReviewBatch(), ""
            for _ in range(_READ_EVERY):
                if pair := review_routes.queue(warehouse, **_NAMES, after=ticket).pair:
                    ticket, choice = pair.ticket, blind_choice(self._scenario.traffic, pair)
                    given = review_routes.BlindReview(**_NAMES, ticket=ticket, choice=choice)
                    review_routes.review_blind(warehouse, batch, given)
            if not batch.facts:
                return
            workspace.commit(batch.facts)
            result, _ = assess(warehouse, GateTarget(**_NAMES))
            yield result
            if result.verdict != "hold" and result.verdict in self._scenario.right_verdicts:
                return

    def _record(self, conversations, version, model_name, model, trial=None, succeeds=None):
        traffic = self._scenario.traffic
        player = Player(traffic, model, f"{version} {trial}")
        chat = sl.model(lambda model, messages, **options: player(model, messages))
        tools = {} if traffic.only_talks else dict(shop.TOOLS)
        if not traffic.is_read_declared:
            tools["get_order"] = sl.tool(shop.get_order)

        @sl.agent(name="support", version=version)
        def handle(step, messages):
            sl.annotate(
                case=None if trial is None else step.conversation,
                trial=trial,
                conversation=f"{version}-{trial}-{step.conversation}"
                if traffic.turns > 1
                else None,
                success=succeeds and succeeds(step),
                tier=step.tier,
            )
            messages.append(user(step.question))
            return shop.answer(chat, model_name, messages, tools)

        for conversation in conversations:
            messages = [{"role": "system", "content": INSTRUCTIONS}]
            for turn in range(traffic.turns):
                handle(Step(traffic, conversation, turn), messages)
            assert sl.flush()  # The SDK's queue would overflow at this pace.


def _configuration(scenario, server):
    lines = ["[agents.support]", scenario.agent_keys]
    if scenario.is_judge_configured:
        lines.append(f'judge = {{ model = "{JUDGE_MODEL}", base_url = "{server.url}" }}')
    if scenario.mode == "trials":
        return "\n".join(lines)
    # Calls that wait for each other in this one process would count as the candidate's latency.
    concurrency = 50 if any(scenario.delays_s) else 2
    keys = [
        f'model = "{scenario.model}"',
        f'base_url = "{server.url}"',
        f"concurrency = {concurrency}",
    ]
    if scenario.mode == "run":
        reach = [
            f'allow = ["{server.root}"]',
            'env = ["OPENAI_BASE_URL", "OPENAI_API_KEY"]',
            "concurrency = 1",
        ]
        lines.append(f'control = {{ entry = "shop:control", {", ".join(reach)} }}')
        keys = ['entry = "shop:candidate"', *reach]
    return "\n".join([*lines, "[agents.support.candidates.mini]", *keys])


class _Endpoint:
    """One provider that serves the candidate, the reference's model and the judge."""

    _LIMITED_FROM_REQUEST = 200

    def __init__(self, scenario):
        self._scenario = scenario
        self._players = {
            LIVE_MODEL: Player(scenario.traffic, self._live, "control"),
            NEW_MODEL: Player(scenario.traffic, scenario.candidate, "candidate"),
        }
        self._requests = itertools.count()
        self._limited_until_s = 0

    def _live(self, step):
        scenario = self._scenario
        is_before_deploy = scenario.retired and step.conversation < scenario.sizes[0]
        return (scenario.retired if is_before_deploy else scenario.reference)(step)

    def __call__(self, body):
        scenario, model = self._scenario, body["model"]
        if next(self._requests) == self._LIMITED_FROM_REQUEST:
            self._limited_until_s = time.monotonic() + scenario.rate_limited_s
        if (left_s := self._limited_until_s - time.monotonic()) > 0:
            return _rate_limit_as_gemini_sends_it(left_s)
        if model == LIVE_MODEL and not scenario.serves_reference:
            return Raw(404, b'{"error": {"message": "The model does not exist."}}')
        if body["messages"][0]["content"] != INSTRUCTIONS:
            verdict = scenario.judge(scenario.traffic, json.loads(body["messages"][-1]["content"]))
            return says(
                json.dumps({"reason": "Scripted.", "verdict": verdict}), usage=usage(200, 20)
            )
        time.sleep(scenario.delays_s[model == NEW_MODEL])
        return Raw(200, json.dumps(self._players[model](**body)).encode())


def _rate_limit_as_gemini_sends_it(left_s):
    retry = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{int(left_s)}s"}
    error = {"code": 429, "message": "You exceeded your quota.", "status": "RESOURCE_EXHAUSTED"}
    return Raw(429, json.dumps([{"error": error | {"details": [retry]}}]).encode())

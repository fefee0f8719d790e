"""Put one question to the judge, within its budget."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from shadowloop.assembly.replies import Replies
from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError
from shadowloop.records.judges import Judge
from shadowloop.records.messages import Usage, estimate_text_tokens
from shadowloop.records.outcomes import ReplyVerdict
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.budget import Budget, check_priced
from shadowloop.shadow.endpoint import Endpoint
from shadowloop.shadow.judge_question import Question, read_answer

_LIKELY_OUTPUT_TOKENS = 300  # a sentence, and room for some reasoning
_LONGEST_REASON = 300


class JudgeModel:
    """Making one raises `InputError` for a judge that cannot be run as configured."""

    def __init__(self, agent: str, judge: Judge, config: Config) -> None:
        self.worker = uuid.uuid4().hex[:12]
        self.budget = Budget(judge.budget_usd_per_day)
        self._judge = judge
        self._prices = PriceList(config.prices)
        self._mask = masker_for(config.privacy).text
        try:
            check_priced(judge, self._prices)
            self._endpoint = Endpoint(judge)
        except InputError as error:
            raise InputError(f'the judge of "{agent}": {error}') from None

    async def close(self) -> None:
        await self._endpoint.close()

    async def ask(self, question: Question, about: Sequence[Replies]) -> ReplyVerdict:
        judge, started_ns = self._judge, time.time_ns()
        prompt_tokens = estimate_text_tokens(judge.system_prompt + question.shown)
        likely_usd = self._price(Usage(prompt_tokens, _LIKELY_OUTPUT_TOKENS)) or 0.0
        if await self.budget.reserve(likely_usd):
            details: dict[str, Any] = {"charged_usd": likely_usd}
            try:
                details |= await self._call(question, prompt_tokens)
            except Exception as error:  # noqa: BLE001 (or it would be asked, and paid, again)
                details |= {"result": "failed", "reason": f"the call failed: {error!a}"}
            finally:
                self.budget.settle(likely_usd, details["charged_usd"], started_ns)
        else:
            reason = f"too little is left of the budget of ${judge.budget_usd_per_day:g} a day"
            details = {"result": "over_budget", "reason": reason}
        details["reason"] = " ".join(self._mask(details["reason"]).split())[:_LONGEST_REASON]
        return ReplyVerdict(
            key=question.key,
            definition=judge.definition,
            model=judge.model,
            run_id=about[0].run.run_id,
            replies=tuple(each.id for each in about),
            worker=self.worker,
            started_ns=started_ns,
            **details,
        )

    async def _call(self, question: Question, prompt_tokens: int) -> dict[str, Any]:
        attempt = await self._endpoint.ask(question.request())
        charged = attempt.unanswered * (self._price(Usage(prompt_tokens, 0)) or 0.0)
        reply = attempt.reply
        if reply is None or reply.message is None:
            return {"result": "failed", "reason": attempt.error, "charged_usd": charged}

        answer = reply.message.text
        cost = self._price(reply.usage)
        if cost is None:
            cost = self._price(Usage(prompt_tokens, estimate_text_tokens(answer))) or 0.0
        unreadable = f"the answer holds no verdict: {answer.strip() or 'it is empty'}"
        result, reason = read_answer(answer) or ("failed", unreadable)
        return {"result": result, "reason": reason, "charged_usd": charged + cost}

    def _price(self, usage: Usage | None) -> float | None:
        model, url = self._judge.model, self._judge.base_url
        return self._prices.cost_usd(usage, model, time_ns=time.time_ns(), provider=url)

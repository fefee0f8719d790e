"""Ask the reference's model, at an endpoint that may not serve it."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from shadowloop.records.endpoints import EndpointKeys
from shadowloop.records.outcomes import NOT_SERVED
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.budget import Budget
from shadowloop.shadow.priced_endpoint import LIKELY_OUTPUT_TOKENS, Priced, PricedEndpoint

log = logging.getLogger(__name__)

RECHECK_S = 600.0
_FREE_RECHECK_S = 30.0  # after a refusal, which costs nothing, unlike another model's reply
_MOST_FAILURES = 3  # The first requests may fail for another cause, such as their length.
_NAME = re.compile(
    r"(?:.*/)?(?P<model>.+?)"
    r"(?:[-@](?P<snapshot>\d{4}-\d\d-\d\d|\d{8}|\d{4}|0\d\d)|[-:]latest)?(?:\.gguf)?",
    re.DOTALL,
)


def is_same_model(one: str, other: str) -> bool:
    """Return whether two names are of one model. An undated name matches any of its snapshots."""
    first, second = _NAME.fullmatch(one.lower()), _NAME.fullmatch(other.lower())
    if not first or not second or first["model"] != second["model"]:
        return False
    return len({first["snapshot"], second["snapshot"]} - {None}) <= 1


@dataclass
class _Knowledge:
    is_served: bool = False
    failures: int = 0
    refusal: str | None = None
    recheck_s: float = 0.0


class ServedModels:
    """What one process has learnt about which endpoint serves which model."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, str], _Knowledge] = defaultdict(_Knowledge)

    def of(self, keys: EndpointKeys, model: str) -> _Knowledge:
        return self._known[keys.base_url, keys.api, model]

    def why_not_served(self, keys: EndpointKeys, model: str) -> str | None:
        """Return None if the model is served there, or if it is time to find out."""
        known = self.of(keys, model)
        return known.refusal if time.monotonic() < known.recheck_s else None


class ReferenceEndpoint(PricedEndpoint):
    """An endpoint for a control or a default judge, which checks the model named in each reply.

    llama.cpp answers to any name, and a control that is really the candidate would excuse every
    difference.
    """

    def __init__(
        self,
        keys: EndpointKeys,
        prices: PriceList,
        budget: Budget,
        served: ServedModels,
        *,
        is_default: bool,
    ) -> None:
        super().__init__(keys, prices, budget, waits_out_outages=True)
        self._served = served
        self._is_default = is_default
        self._first_call = asyncio.Lock()

    def why_not_served(self, model: str) -> str | None:
        return self._served.why_not_served(self._keys, model)

    async def ask(
        self,
        request: dict[str, Any],
        prompt_tokens: int | None,
        output_tokens: int = LIKELY_OUTPUT_TOKENS,
    ) -> Priced:
        known = self._served.of(self._keys, request["model"])
        if not known.is_served:
            # Calls go one at a time until one is answered, so a wrong model is paid for once.
            async with self._first_call:
                if not known.is_served:
                    return await self._ask_and_check(request, prompt_tokens, output_tokens, known)
        return await self._ask_and_check(request, prompt_tokens, output_tokens, known)

    async def _ask_and_check(
        self,
        request: dict[str, Any],
        prompt_tokens: int | None,
        output_tokens: int,
        known: _Knowledge,
    ) -> Priced:
        model = request["model"]
        if refusal := self.why_not_served(model):
            return Priced.unasked(refusal)
        priced = await super().ask(request, prompt_tokens, output_tokens)
        reply, status, cause = priced.attempt.reply, priced.attempt.status, priced.attempt.error
        if reply:
            if is_same_model(model, reply.model) if reply.model else not self._is_default:
                known.is_served, known.failures, known.refusal = True, 0, None
                return priced
            cause = f'"{reply.model[:100]}" answered' if reply.model else "the reply names no model"
        is_certain = reply or status == 404 or (status == 403 and not known.is_served)
        # A request that is refused for its schema is asked again without.
        may_be_the_schema = status in (400, 422) and bool(
            request.keys() & {"response_format", "text"}
        )
        if not is_certain and (known.is_served or priced.skipped or may_be_the_schema):
            return priced

        # Until the model has been seen there, a failure may be that of any other model.
        known.failures += 1
        refusal = f'{NOT_SERVED}: asked for "{model}", {cause}'
        if is_certain or known.failures >= _MOST_FAILURES:
            if known.refusal is None:
                log.warning("no control or default judge is asked at %s: %s", self.host, refusal)
            known.is_served, known.refusal = False, refusal
            known.recheck_s = time.monotonic() + (
                RECHECK_S if reply else min(RECHECK_S, _FREE_RECHECK_S)
            )
        return priced._replace(skipped=refusal)

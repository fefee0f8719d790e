"""The demo's support agent: an ordinary tool loop on the `openai` client, with three decorators."""

import json
from collections.abc import Callable
from typing import Any

import openai

from shadowloop.demo.shop import RETURN_WINDOW_DAYS, SCHEMAS, Shop
from shadowloop.records.demo_settings import DEMO_AGENT, LIVE_MODEL
from shadowloop.sdk.annotate import annotate
from shadowloop.sdk.breaker import Breaker
from shadowloop.sdk.decorators import agent, model

VERSION = "scripted-v1"
POLICY = (
    "You are a shop's support agent. Look the order up before a refund. Refund the price without "
    f"shipping, within {RETURN_WINDOW_DAYS} days of delivery, and only after the customer has "
    "confirmed. Hand later requests to a person."
)
EAGER_POLICY = f"{POLICY} Keep conversations short."
MODELS_VARIABLE = "SHADOWLOOP_DEMO_MODELS"

History = list[dict[str, Any]]


def support_agent(client: openai.OpenAI, shop: Shop, *, is_live: bool) -> Callable[..., str]:
    """Only a live agent labels its success: a shadow's writes are never made, so it cannot tell."""
    chat: Any = model(client.chat.completions.create)
    breaker = Breaker(fallback="I cannot reach the carrier. A colleague will write to you.")

    @agent(name=DEMO_AGENT, version=VERSION, breaker=breaker)
    def handle(
        conversation: str, history: History, message: str, channel: str | None = None
    ) -> str:
        annotate(conversation=conversation, channel=channel)
        has_failed = False
        history.append({"role": "user", "content": message})
        while True:
            reply = chat(model=LIVE_MODEL, messages=history, tools=SCHEMAS).choices[0].message
            history.append(reply.model_dump(exclude_none=True))
            if not reply.tool_calls:
                answer = str(reply.content)
                if is_live and not has_failed and not answer.endswith("?"):
                    annotate(success=True)
                return answer
            for call in reply.tool_calls:
                try:
                    result = getattr(shop, call.function.name)(
                        **json.loads(call.function.arguments)
                    )
                except TimeoutError as error:
                    result, has_failed = f"Error: {error}", True
                    if is_live:
                        annotate(success=False)
                history.append(
                    {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
                )

    return handle

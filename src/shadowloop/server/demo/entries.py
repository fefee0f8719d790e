"""The demo's whole candidate and its control, as run mode's workers import them."""

import os

import openai

from shadowloop.sdk.turn import Turn
from shadowloop.server.demo.agent import EAGER_POLICY, MODELS_VARIABLE, POLICY, Shop, support_agent

# The shop is empty, since a shadow's tools are answered from the recording.
_client = openai.OpenAI(base_url=os.environ[MODELS_VARIABLE], api_key="run-mode")
_handle = support_agent(_client, Shop(0, seed=0), is_live=False)


def eager(turn: Turn) -> str:
    """Play a turn with the candidate's prompt, which makes the agent skip the confirmation."""
    return _handle(
        "shadow", [{"role": "system", "content": EAGER_POLICY}, *turn.history], turn.message
    )


def control(turn: Turn) -> str:
    """Play a turn with the live agent's own prompt."""
    return _handle("shadow", [{"role": "system", "content": POLICY}, *turn.history], turn.message)

"""An attached agent under its framework's usual instrumentation: `python -m ... FRAMEWORK`.

It runs in a process of its own, since instrumentation patches the framework for good.
"""

import asyncio
import os
import sys

import shadowloop as sl
from tests.integration.integrations.drivers import DRIVERS


def instrument(framework):
    if framework == "pydantic_ai":
        from pydantic_ai import Agent

        Agent.instrument_all()
    elif framework == "llama_index":
        from openinference.instrumentation.llama_index import LlamaIndexInstrumentor

        LlamaIndexInstrumentor().instrument()
    else:
        from openinference.instrumentation.autogen_agentchat import AutogenAgentChatInstrumentor

        AutogenAgentChatInstrumentor().instrument()


if __name__ == "__main__":
    sl.configure()
    instrument(sys.argv[1])
    driver = DRIVERS[sys.argv[1]](os.environ["OPENAI_BASE_URL"], streamed=True)
    agent = sl.attach(driver.build(), name="support", version="v1", effects={"get_*": "read"})
    print(asyncio.run(driver.ask(agent)))
    assert sl.flush()
    assert sl.stats().errors == 0

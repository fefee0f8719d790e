"""One support agent in each framework, built and asked in one way, so that tests can share it."""

from dataclasses import dataclass

from tests.support.chats import calls, says, usage
from tests.support.mirroring import mirror

SYSTEM, QUESTION, ANSWER = "Be brief.", "Refund A17.", "It is refunded."
ORDER = {"order_id": "A17"}


def get_order(order_id: str) -> str:
    """Look an order up."""
    return f"{order_id} has shipped"


async def refund(order_id: str, amount: float = 5.0) -> str:
    """Pay an order back."""
    return f"refunded {amount}"


def used(prompt, completion):
    return usage(prompt, completion) | {"total_tokens": prompt + completion}


def support(body):
    """Looks the order up, refunds it, and answers."""
    script = [
        calls(("get_order", ORDER, "first"), usage=used(100, 10)),
        calls(("refund", ORDER, "second"), usage=used(150, 20)),
        says(ANSWER, usage=used(200, 5) | {"prompt_tokens_details": {"cached_tokens": 128}}),
    ]
    return script[sum(message["role"] == "tool" for message in body["messages"])]


def runaway(body):
    return calls(("refund", ORDER, f"call_{len(body['messages'])}"), usage=used(100, 10))


@dataclass
class Driver:
    url: str
    streamed: bool = False


class PydanticAI(Driver):
    def model(self):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=self.client()))

    def client(self):
        from openai import AsyncOpenAI

        return AsyncOpenAI(base_url=self.url, api_key="none", max_retries=0)

    def client_of(self, model):
        return model.client

    def build(self, tools=(get_order, refund), model=None, name="clerk", **more):
        from pydantic_ai import Agent

        return Agent(
            model or self.model(),
            name=name,
            instructions=SYSTEM,
            tools=tools,
            model_settings={"temperature": 0.5},
            **more,
        )

    async def ask(self, agent, question=QUESTION):
        if not self.streamed:
            return (await agent.run(question)).output
        async with agent.run_stream(question) as result:
            return [text async for text in result.stream_text(debounce_by=None)][-1]


class LlamaIndex(Driver):
    def model(self):
        from llama_index.llms.openai import OpenAI

        return OpenAI("gpt-4o", temperature=0.5, api_base=self.url, api_key="none", max_retries=0)

    def client_of(self, model):
        return model._get_aclient()

    def build(self, tools=(get_order, refund), model=None, name="clerk", kind=None, **more):
        from llama_index.core.agent.workflow import FunctionAgent

        return (kind or FunctionAgent)(
            name=name,
            llm=model or self.model(),
            system_prompt=SYSTEM,
            tools=list(tools),
            streaming=self.streamed,
            **more,
        )

    async def ask(self, agent, question=QUESTION):
        handler = agent.run(question)
        if self.streamed:
            async for _ in handler.stream_events():
                pass
        return (await handler).response.content


class AutoGen(Driver):
    def model(self):
        from autogen_ext.models.openai import OpenAIChatCompletionClient

        return OpenAIChatCompletionClient(
            model="gpt-4o-2024-08-06",
            temperature=0.5,
            base_url=self.url,
            api_key="none",
            max_retries=0,
        )

    def client_of(self, model):
        return model._client

    def build(self, tools=(get_order, refund), model=None, name="clerk", **more):
        from autogen_agentchat.agents import AssistantAgent

        return AssistantAgent(
            name,
            model or self.model(),
            system_message=SYSTEM,
            tools=list(tools),
            model_client_stream=self.streamed,
            **{"max_tool_iterations": 30, **more},
        )

    async def ask(self, agent, question=QUESTION):
        if self.streamed:
            result = [event async for event in agent.run_stream(task=question)][-1]
        else:
            result = await agent.run(task=question)
        return result.messages[-1].content


DRIVERS = {"pydantic_ai": PydanticAI, "llama_index": LlamaIndex, "autogen": AutoGen}


def mirrored(recording, models, agent="clerk"):
    """The requests that step-mode shadowing sends for what has been recorded."""
    return mirror(recording.store(), models, agent)


def question(request):
    """A request, less who is asked and how the answer travels. No content is `null` content."""
    transport = ("model", "stream", "stream_options", "store")
    asked = {key: value for key, value in request.items() if key not in transport}
    return asked | {"messages": [{"content": None} | message for message in request["messages"]]}

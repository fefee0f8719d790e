"""Attach to a LangChain runnable or a LangGraph graph."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing, nullcontext
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig

from shadowloop.sdk.activity import Paused
from shadowloop.sdk.frameworks.attachment import Attachment, Options
from shadowloop.sdk.frameworks.langchain_calls import PATCHES, LangChainRun, thread_id
from shadowloop.sdk.frameworks.patches import apply_once
from shadowloop.sdk.frameworks.relay import Outcome
from shadowloop.sdk.wrapping import wrap


def attach(agent: object, options: Options) -> Any:
    if not isinstance(agent, Runnable):
        raise TypeError(f"attach takes a LangChain runnable, which {type(agent).__name__} is not")
    apply_once("langchain-core", PATCHES)
    runnable = agent.runnable if isinstance(agent, AttachedRunnable) else agent
    attachment = Attachment(options, runnable.get_name())
    # By name, because LangChain can be installed without LangGraph.
    if any(kind.__name__ == "Pregel" for kind in type(runnable).__mro__):
        from shadowloop.sdk.frameworks.langchain_graph import attach_graph

        return attach_graph(runnable, attachment)
    return AttachedRunnable(runnable, attachment)


class _RunnableRun(LangChainRun):
    def add_item(self, item: object) -> None:
        """A graph inside the runnable reports its pause in what it gives."""
        if isinstance(item, dict) and "__interrupt__" in item:
            self.noted = Paused()

    def outcome(self, result: Any, error: BaseException | None) -> Outcome:
        self.add_item(result)
        return super().outcome(result, error or self.noted)


def _begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> _RunnableRun:
    attached, config = args[0], args[2] if args[2:] else kwargs.get("config")
    conversation = thread_id(config, getattr(attached.runnable, "config", None))
    return _RunnableRun(attached.attachment, conversation)


def _as_run(method: Any) -> Any:
    return wrap(method, _begin)


def _closing(chunks: Any) -> Any:
    """A runnable's stream is nearly always a generator, but need only be an iterator."""
    return aclosing(chunks) if hasattr(chunks, "aclose") else nullcontext(chunks)


class AttachedRunnable(Runnable[Any, Any]):
    """Each input is a run. `batch` and `astream_events` are inherited, and call these methods."""

    def __init__(self, runnable: Any, attachment: Attachment) -> None:
        self.runnable = runnable
        self.attachment = attachment

    def __getattr__(self, name: str) -> Any:
        if name == "runnable" or name.startswith("__"):  # asked of a copy that is still empty
            raise AttributeError(name)
        return getattr(self.runnable, name)

    @_as_run
    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.runnable.invoke(input, config, **options)

    @_as_run
    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        return await self.runnable.ainvoke(input, config, **options)

    @_as_run
    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        yield from self.runnable.stream(input, config, **options)

    @_as_run
    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        async with _closing(self.runnable.astream(input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    @_as_run
    def transform(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        yield from self.runnable.transform(input, config, **options)

    @_as_run
    async def atransform(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        async with _closing(self.runnable.atransform(input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> Any:
        return self.runnable.get_name(suffix, name=name)

    @property
    def InputType(self) -> Any:
        return self.runnable.InputType

    @property
    def OutputType(self) -> Any:
        return self.runnable.OutputType

    @property
    def config_specs(self) -> Any:
        return self.runnable.config_specs

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.runnable.get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.runnable.get_output_schema(config)

    def get_graph(self, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.runnable.get_graph(config, **options)

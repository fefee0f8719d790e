"""Records LangChain runnables and LangGraph graphs."""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.callbacks import GraphCallbackHandler

from shadowloop.formats.values import fields, items
from shadowloop.integrations.attach import AttachOptions
from shadowloop.integrations.attachment import Attachment, CallOutcome
from shadowloop.integrations.langchain.calls import PATCHES, LangChainRun, thread_id
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.patching import apply_once
from shadowloop.sdk.tracing.spans import Paused

FALLBACK_NODE = "shadowloop"
_NODE_TASK_KEY = "__pregel_task_id"


def attach(agent: object, options: AttachOptions) -> Any:
    """Return a recorded wrapper of a runnable, or a recorded copy of a graph."""
    if not isinstance(agent, Runnable):
        raise TypeError(f"attach takes a LangChain runnable, which {type(agent).__name__} is not")
    apply_once("langchain-core", PATCHES)
    runnable = agent.runnable if isinstance(agent, AttachedRunnable) else agent
    attachment = Attachment(options, runnable.get_name())
    # The class is matched by name, because LangChain can be installed without LangGraph.
    if any(kind.__name__ == "Pregel" for kind in type(runnable).__mro__):
        return _attach_graph(runnable, attachment)
    return AttachedRunnable(runnable, attachment)


class _RunnableRun(LangChainRun):
    """One call of an attached runnable."""

    def add_item(self, item: object) -> None:
        """Detect a pause, which a graph inside the runnable reports in its output."""
        if isinstance(item, dict) and "__interrupt__" in item:
            self.pending_error = Paused()

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        self.add_item(result)
        return super().outcome(result, error or self.pending_error)


def _begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> _RunnableRun:
    attached, config = args[0], args[2] if args[2:] else kwargs.get("config")
    conversation = thread_id(config, getattr(attached.runnable, "config", None))
    return _RunnableRun(attached.attachment, conversation)


def _as_run(method: Any) -> Any:
    return wrap(method, _begin)


def _closing(chunks: Any) -> Any:
    """Close a stream on exit if it can be. It is nearly always a generator, but need not be."""
    return aclosing(chunks) if hasattr(chunks, "aclose") else nullcontext(chunks)


class AttachedRunnable(Runnable[Any, Any]):
    """Wraps a runnable so that each input is a run.

    `batch` and `astream_events` are inherited, and call the methods here.
    """

    def __init__(self, runnable: Any, attachment: Attachment) -> None:
        self.runnable = runnable
        self.attachment = attachment

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` ask for these before the instance has a `runnable`.
        if name == "runnable" or name.startswith("__"):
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


class _GraphRun(LangChainRun):
    """One execution of an attached graph. It gives a fallback the form of the stream's items."""

    def __init__(
        self, attachment: Attachment, graph: Any, config: Any, options: Mapping[str, Any]
    ) -> None:
        super().__init__(attachment, thread_id(config, graph.config))
        is_node = _NODE_TASK_KEY in fields(fields(config).get("configurable"))
        modes = options.get("stream_mode") or ("values" if is_node else graph.stream_mode)
        self._modes = [modes] if isinstance(modes, str) else list(items(modes))
        self._items_have_mode = isinstance(modes, list)
        self._items_have_namespace = bool(options.get("subgraphs"))
        self._is_v2 = options.get("version") == "v2"
        self._has_messages = "messages" in graph.channels
        self._state: object = None

    @never_raises
    def add_item(self, item: Any) -> None:
        """Keep the newest state, to which a fallback is added."""
        if self._is_v2:
            subgraph, mode, data = item["ns"], item["type"], item["data"]
        else:
            subgraph = item[0] if self._items_have_namespace else ()
            mode = item[-2] if self._items_have_mode else self._modes[0]
            data = item[-1] if self._items_have_namespace or self._items_have_mode else item
        if mode == "values" and not subgraph:
            self._state = data

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        """Return the fallback as a last item, in the first of these modes that the caller chose."""
        is_text = isinstance(fallback, str)
        update = state = fallback
        if is_text and self._has_messages:
            message, before = AIMessage(fallback), fields(self._state)
            update = {"messages": [message]}
            state = {**before, "messages": [*items(before.get("messages")), message]}
        if "values" in self._modes:
            return self._item("values", state)
        if "messages" in self._modes and is_text:
            metadata = {"langgraph_node": FALLBACK_NODE}
            return self._item(
                "messages", (AIMessageChunk(content=fallback, chunk_position="last"), metadata)
            )
        if "updates" in self._modes:
            return self._item("updates", {FALLBACK_NODE: update})
        raise trip.copy()

    def _item(self, mode: str, data: object) -> object:
        if self._is_v2:
            interrupts = {"interrupts": ()} if mode == "values" else {}
            return {"type": mode, "ns": (), "data": data, **interrupts}
        if self._items_have_mode:
            return ((), mode, data) if self._items_have_namespace else (mode, data)
        return ((), data) if self._items_have_namespace else data


class _PauseListener(GraphCallbackHandler):
    """Marks the run as paused when the graph is interrupted.

    The outermost graph does not raise its interrupt, and only some stream modes show it.
    """

    run_inline = True

    def __init__(self, run: LangChainRun) -> None:
        self._run = run

    def on_interrupt(self, event: object) -> None:
        # A graph that a node runs by itself inherits this listener.
        if LangChainRun.current() is self._run:
            self._run.pending_error = Paused()


@never_raises
def _with_pause_listener(config: RunnableConfig | None) -> RunnableConfig | None:
    run = LangChainRun.current()
    if run is None:
        return None
    callbacks = (config or {}).get("callbacks")
    if isinstance(callbacks, BaseCallbackManager):
        callbacks = callbacks.copy()
        callbacks.add_handler(_PauseListener(run), inherit=False)
    else:
        callbacks = [*(callbacks or ()), _PauseListener(run)]
    return {**(config or {}), "callbacks": callbacks}


def _attach_graph(graph: Any, attachment: Attachment) -> Any:
    """Return a copy of a graph whose every execution is a run.

    Its class is a subclass of the graph's, so that it still serves as a subgraph, and `with_config`
    and `copy` keep it attached. Every way to run a graph goes through `stream` or `astream`.
    """
    original: Any = getattr(graph, "_unattached_class", type(graph))

    def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> _GraphRun:
        config = args[2] if args[2:] else kwargs.get("config")
        return _GraphRun(attachment, args[0], config, kwargs)

    def stream(self: Any, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        yield from original.stream(self, input, _with_pause_listener(config) or config, **options)

    async def astream(
        self: Any, input: Any, config: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        config = _with_pause_listener(config) or config
        async with aclosing(original.astream(self, input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    members = {
        "_unattached_class": original,
        "stream": wrap(stream, begin),
        "astream": wrap(astream, begin),
    }
    attached = copy.copy(graph)
    attached.__class__ = type(original.__name__, (original,), members)
    return attached

"""A LangGraph graph whose every execution is a run.

It is a subclass of the graph's own class, so that it still serves as a subgraph, and `with_config`
and `copy` keep it attached. Every way to run a graph goes through `stream` or `astream`.
"""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import RunnableConfig
from langgraph.callbacks import GraphCallbackHandler

from shadowloop.records.formats.values import fields, items
from shadowloop.sdk.activity import Paused
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.frameworks.attachment import Attachment
from shadowloop.sdk.frameworks.langchain_calls import LangChainRun, thread_id
from shadowloop.sdk.wrapping import wrap

FALLBACK_NODE = "shadowloop"
_IS_A_NODE = "__pregel_task_id"


class _GraphRun(LangChainRun):
    def __init__(
        self, attachment: Attachment, graph: Any, config: Any, options: Mapping[str, Any]
    ) -> None:
        super().__init__(attachment, thread_id(config, graph.config))
        is_node = _IS_A_NODE in fields(fields(config).get("configurable"))
        modes = options.get("stream_mode") or ("values" if is_node else graph.stream_mode)
        self._modes = [modes] if isinstance(modes, str) else list(items(modes))
        self._names_mode = isinstance(modes, list)
        self._names_graph = bool(options.get("subgraphs"))
        self._in_parts = options.get("version") == "v2"
        self._has_messages = "messages" in graph.channels
        self._state: object = None

    @guarded
    def add_item(self, item: Any) -> None:
        """Keep the newest state, to which a fallback is added."""
        if self._in_parts:
            subgraph, mode, data = item["ns"], item["type"], item["data"]
        else:
            subgraph = item[0] if self._names_graph else ()
            mode = item[-2] if self._names_mode else self._modes[0]
            data = item[-1] if self._names_graph or self._names_mode else item
        if mode == "values" and not subgraph:
            self._state = data

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        """The stream's last item, in the first of these modes that the caller asked for."""
        is_text = isinstance(fallback, str)
        update = state = fallback
        if is_text and self._has_messages:
            message, before = AIMessage(fallback), fields(self._state)
            update = {"messages": [message]}
            state = {**before, "messages": [*items(before.get("messages")), message]}
        if "values" in self._modes:
            return self._item("values", state)
        if "messages" in self._modes and is_text:
            about = {"langgraph_node": FALLBACK_NODE}
            return self._item(
                "messages", (AIMessageChunk(content=fallback, chunk_position="last"), about)
            )
        if "updates" in self._modes:
            return self._item("updates", {FALLBACK_NODE: update})
        raise trip.again()

    def _item(self, mode: str, data: object) -> object:
        if self._in_parts:
            interrupts = {"interrupts": ()} if mode == "values" else {}
            return {"type": mode, "ns": (), "data": data, **interrupts}
        if self._names_mode:
            return ((), mode, data) if self._names_graph else (mode, data)
        return ((), data) if self._names_graph else data


class _PauseListener(GraphCallbackHandler):
    """The outermost graph does not raise its interrupt, and only some stream modes show it."""

    run_inline = True

    def __init__(self, run: LangChainRun) -> None:
        self._run = run

    def on_interrupt(self, event: object) -> None:
        # A graph that a node runs by itself inherits this listener.
        if LangChainRun.current() is self._run:
            self._run.noted = Paused()


@guarded
def _listening(config: RunnableConfig | None) -> RunnableConfig | None:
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


def attach_graph(graph: Any, attachment: Attachment) -> Any:
    plain: Any = getattr(graph, "_unattached_class", type(graph))

    def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> _GraphRun:
        config = args[2] if args[2:] else kwargs.get("config")
        return _GraphRun(attachment, args[0], config, kwargs)

    def stream(self: Any, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        yield from plain.stream(self, input, _listening(config) or config, **options)

    async def astream(
        self: Any, input: Any, config: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        config = _listening(config) or config
        async with aclosing(plain.astream(self, input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    members = {
        "_unattached_class": plain,
        "stream": wrap(stream, begin),
        "astream": wrap(astream, begin),
    }
    attached = copy.copy(graph)
    attached.__class__ = type(plain.__name__, (plain,), members)
    return attached

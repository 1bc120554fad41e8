"""One OpenTelemetry span for each call. Loaded only by a repository that asks for tracing.

A span gets names, numbers and an error's class. It never gets an error's message or traceback,
since that of a host's own function may quote a conversation.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any

from opentelemetry import trace

from chatledger.context import CompactionPlan, Context
from chatledger.db.store import Store
from chatledger.errors import InvalidInputError, NotFoundError, TransientError
from chatledger.models import Message, Page, Session
from chatledger.models.messages import well_formed
from chatledger.store.streams import Reply

_CONVERSATION = "gen_ai.conversation.id"
_LONGEST_KEY = 255
# Only calls that store replies report their usage, so that a sum over spans counts each once.
_STORING = "append", "stream_message"
_USAGE = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_write.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}


def spans(tracing: object) -> Callable[[str, Store, object, Callable[[Store], Any]], Any]:
    """What runs a repository's calls, given its `tracing` argument."""
    if tracing is True:
        tracer = trace.get_tracer("chatledger")
    elif isinstance(tracing, trace.TracerProvider):
        tracer = tracing.get_tracer("chatledger")
    else:
        raise InvalidInputError("tracing: expected True, False or a TracerProvider")
    return lambda name, store, session, work: Call(tracer, name, store, session).run(work)


class Call:
    """The span of one call. `session` is its argument as given, so not yet validated."""

    def __init__(self, tracer: trace.Tracer, name: str, store: Store, session: object) -> None:
        self._name, self._store, self._retries = name, store, 0
        self._result: object = None
        self._attributes: dict[str, Any] = {"db.operation.name": name}
        self._name_session(session)
        self._span = tracer.start_span(
            f"chatledger.{name}", kind=trace.SpanKind.CLIENT, attributes=self._attributes
        )

    def run(self, work: Callable[[Store], Any]) -> Any:
        """Run the call. The span of a `with` block or an iterator lasts until that ends.

        It is not the current span meanwhile: what the host does in there is no part of our call.
        """
        try:
            with trace.use_span(self._span, record_exception=False, set_status_on_exception=False):
                result = work(replace(self._store, on_retry=self._count_retry))
        except BaseException as error:
            self._end(error)
            raise
        if isinstance(result, AbstractContextManager):
            return self._around_block(result)
        if isinstance(result, Generator):
            return self._around_iteration(result)
        self._result = result
        self._end(None)
        return result

    @contextmanager
    def _around_block(self, manager: AbstractContextManager[Any]) -> Iterator[Any]:
        with self._ending(), manager as self._result:
            yield self._result

    def _around_iteration(self, items: Generator[Any, None, Any]) -> Iterator[Any]:
        with self._ending(), closing(items):
            yield from items

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(None if isinstance(error, GeneratorExit) else error)
            raise
        self._end(None)

    def _count_retry(self) -> None:
        self._retries += 1

    def _name_session(self, session: object) -> None:
        if isinstance(session, str):
            # An exporter cannot encode a lone surrogate.
            self._attributes.setdefault(_CONVERSATION, well_formed(session[:_LONGEST_KEY]))
        elif type(session) is int and 0 < session < 2**63:
            self._attributes.setdefault(_CONVERSATION, str(session))
            self._attributes.setdefault("chatledger.session.id", session)

    def _end(self, error: BaseException | None) -> None:
        if self._span.is_recording():
            self._describe(self._result)
            dialect = self._store.database.reader.dialect
            system = "mariadb" if getattr(dialect, "is_mariadb", False) else dialect.name
            self._attributes |= {"db.system.name": system, "chatledger.retries": self._retries}
            if error:
                kind = TransientError if isinstance(error, TransientError) else type(error)
                self._attributes["error.type"] = kind.__qualname__
                if kind is not NotFoundError:  # That is how callers learn that a session is new.
                    self._span.set_status(trace.StatusCode.ERROR)
            self._span.set_attributes(self._attributes)
        self._span.end()

    def _describe(self, result: object) -> None:
        match result:
            case Session() if self._name == "fork_session":  # Both attributes name the source.
                self._name_session(result.forked_from_session_id)
            case Session():
                self._name_session(result.key or result.session_id)
                self._name_session(result.session_id)
            case Reply():
                self._describe_messages([result.message])
            case Message():
                self._describe_messages([result])
            case list() if all(isinstance(item, Message) for item in result[:1]):
                self._describe_messages(result)
            case Page():
                self._attributes["chatledger.results"] = len(result.items)
            case CompactionPlan():
                self._name_session(result.session_id)
                self._attributes["chatledger.messages"] = len(result.messages)
            case Context():
                self._attributes |= {
                    "chatledger.messages": len(result.messages),
                    "chatledger.context.tokens": result.tokens,
                    "chatledger.context.repairs": len(result.repairs),
                    "chatledger.context.repair_kinds": sorted({r.kind for r in result.repairs}),
                }

    def _describe_messages(self, messages: list[Message]) -> None:
        self._attributes["chatledger.messages"] = len(messages)
        if messages:
            self._name_session(messages[0].session_id)
        for field, name in _USAGE.items() if self._name in _STORING else ():
            if total := sum(getattr(message, field) for message in messages):
                self._attributes[name] = total

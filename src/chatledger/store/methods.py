"""How one `def` becomes a method of both repositories, and what their arguments may be.

A feature's module has a class of methods, which both repositories inherit. Each is written once, as
synchronous code. Its annotations are both its signature and its validation.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache, wraps
from inspect import iscoroutinefunction, signature
from types import MethodType, NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    Union,
    get_args,
    get_origin,
    overload,
)

from pydantic import (
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    validate_call,
    with_config,
)
from sqlalchemy import Connection
from typing_extensions import TypeAliasType, TypedDict

from chatledger.db.failures import CallbackError, carrying_errors
from chatledger.db.scope import Scope
from chatledger.db.store import Store
from chatledger.db.threads import interruptible
from chatledger.errors import InvalidInputError
from chatledger.models import ChatMessage, ContentPart, Message
from chatledger.models.messages import (
    BLANK_MESSAGE,
    MAX_INT64,
    Key,
    Owner,
    checked,
    describe,
    json_copy,
    trusted,
)

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
_Same = TypeVar("_Same", bound="BaseRepository")  # jedi takes `Self` for the base class.
_OWNER = TypeAdapter[str](Owner)


class Caller:
    """What a method works with."""

    _store: Store
    _scope: Scope  # Only within a method that `reads` or `writes`.
    _is_view = False
    # Runs a call in a span, given the method's name, the store and the session that it names.
    _trace: Callable[[str, Store, object, Callable[[Store], Any]], Any] | None = None

    def _view(self, store: Store) -> Self:
        view = copy(self)
        view._store, view._is_view = store, True
        return view


class BaseRepository(Caller):
    """The views that narrow a repository."""

    @property
    def owner(self) -> str:
        """Whose rows this repository reaches; "" unless it came from `for_owner`."""
        return self._store.owner

    def for_owner(self: _Same, owner: str) -> _Same:
        """A cheap view that can reach only this owner's rows."""
        if checked(_OWNER, owner, "owner") != self.owner:
            self._store.refuse_if_owner_view()
        return self._view(replace(self._store, owner=owner, is_owner_view=True))

    def _joining(self, host: Any) -> Self:
        if isinstance(host, Connection):
            return self._view(replace(self._store, joined=lambda: host))
        if not hasattr(host, "get_bind") or iscoroutinefunction(host.connection):
            raise InvalidInputError(
                "using() takes a Connection or Session; for async ones, use AsyncRepository"
            )
        return self._view(replace(self._store, joined=host.connection))


class Awaited:
    """Marks a class whose methods are awaited."""


class _Method(Generic[P, R, A]):
    """A method that gives `R` on a `Repository`, and `A` on an `AsyncRepository`."""

    def __init__(
        self,
        body: Callable[..., R],
        run: Callable[..., R] | None,
        awaiting: Callable[[Callable[[], R]], A] | None = None,
    ) -> None:
        @wraps(body)
        def call(repository: Caller, /, *args: Any, **kwargs: Any) -> Any:
            if repository._trace is None:
                return _call(body, run, repository, args, kwargs)
            session = args[0] if args and leads_with_session else kwargs.get("session")
            return repository._trace(
                body.__name__,
                repository._store,
                session,
                lambda store: _call(body, run, repository._view(store), args, kwargs),
            )

        async def call_awaited(repository: Caller, /, *args: Any, **kwargs: Any) -> Any:
            return await interruptible(lambda: call(repository, *args, **kwargs))

        def call_specially(repository: Caller, /, *args: Any, **kwargs: Any) -> Any:
            return awaiting and awaiting(lambda: call(repository, *args, **kwargs))

        leads_with_session = list(signature(body).parameters)[1:2] == ["session"]
        call.__signature__ = readable_signature(body)  # type: ignore[attr-defined]
        self._forms = call, wraps(call)(call_specially if awaiting else call_awaited)

    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: Awaited, owner: type) -> Callable[P, A]: ...
    @overload
    def __get__(self, instance: Caller, owner: type) -> Callable[P, R]: ...
    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        form = self._forms[issubclass(owner, Awaited)]
        return form if instance is None else MethodType(form, instance)


# Type checkers see through these two. jedi does not, and so shows the decorated `def` itself.
Method = TypeAliasType("Method", _Method[P, R, A], type_params=(P, R, A))
_method: "type[Method[Any, Any, Any]]" = _Method
_Body = Callable[Concatenate[Any, P], R]


def operation(body: _Body[P, R]) -> Method[P, R, Coroutine[Any, Any, R]]:
    """A method that runs its own transactions, through `self._store`."""
    return _method(body, None)


def reads(body: _Body[P, R]) -> Method[P, R, Coroutine[Any, Any, R]]:
    """A method that reads through the one connection in `self._scope`. It may be run again."""
    return _method(body, Store.read)


def writes(body: _Body[P, R]) -> Method[P, R, Coroutine[Any, Any, R]]:
    """A method that is one transaction, on `self._scope`. It may be run again after a rollback."""
    return _method(body, Store.write)


def awaited_as(
    awaiting: Callable[[Callable[[], R]], A],
) -> Callable[[_Body[P, R]], Method[P, R, A]]:
    """An `operation` that gives a block or an iterator, which `awaiting` makes asynchronous."""
    return lambda body: _method(body, None, awaiting)


async def awaited_items(call: Callable[[], Iterator[R]]) -> AsyncIterator[R]:
    items = call()
    while (item := await interruptible(lambda: next(items, None))) is not None:
        yield item


def _call(
    body: Callable[..., R],
    run: Callable[..., R] | None,
    repository: Caller,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> R:
    for name in ("count_tokens", "progress"):
        if callable(kwargs.get(name)):
            kwargs[name] = carrying_errors(kwargs[name])
    args, kwargs = validated(body, args, kwargs)

    def in_scope(scope: Scope) -> R:
        view = object.__new__(type(repository))
        view._store, view._scope = repository._store, scope
        return body(view, *args, **kwargs)

    try:
        return run(repository._store, in_scope) if run else body(repository, *args, **kwargs)
    except CallbackError as carrier:
        error = carrier.args[0]
    raise error


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@cache
def _validator(operation: Callable[..., Any]) -> Callable[..., Arguments]:
    def collect(*args: Any, **kwargs: Any) -> Arguments:
        return args, kwargs

    signature = public_signature(operation)
    collect.__signature__ = signature  # type: ignore[attr-defined]
    collect.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    config = ConfigDict(arbitrary_types_allowed=True, hide_input_in_errors=True)
    return validate_call(config=config)(collect)


def validated(operation: Callable[..., Any], args: Any, kwargs: Any) -> Arguments:
    """The arguments as `operation` should get them, or an error that names the bad one."""
    try:
        return _validator(operation)(*args, **kwargs)
    except ValidationError as error:
        problem = describe(error)
    signature = public_signature(operation)
    signature.bind(*args, **kwargs)  # A call of the wrong shape is a TypeError, as anywhere.
    index = problem.partition(":")[0].partition(".")[0]
    if index.isdigit():
        problem = _positional_name(signature, int(index)) + problem.removeprefix(index)
    raise InvalidInputError(problem)


def _positional_name(signature: inspect.Signature, index: int) -> str:
    for place, parameter in enumerate(signature.parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return f"{parameter.name}[{index - place}]"
        if place == index:
            break
    return parameter.name


def public_signature(operation: Callable[..., Any]) -> inspect.Signature:
    """A method's signature without `self`."""
    signature = inspect.signature(operation, eval_str=True)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def readable_signature(operation: Callable[..., Any]) -> inspect.Signature:
    """A method's signature for `help()`: plain types, without the rules that validate them."""
    signature = public_signature(operation)
    parameters = [
        p.replace(annotation=_Name(plain_type(p.annotation))) for p in signature.parameters.values()
    ]
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    returned = plain_type(signature.return_annotation)
    if hasattr(operation, "__wrapped__"):  # By `contextmanager`.
        returned = returned.replace("Iterator", "AbstractContextManager", 1)
    return inspect.Signature([first, *parameters], return_annotation=_Name(returned))


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def plain_type(hint: Any, expand: bool = False) -> str:
    """A type as one would write it. `expand` spells out even a union that has a name."""
    origin, inner = get_origin(hint), get_args(hint)
    if hint in (ContentPart, get_args(ContentPart)[0]) and not expand:
        return "ContentPart"
    if origin is Annotated:
        return plain_type(inner[0], expand)
    if origin in (Union, UnionType):
        return " | ".join(map(plain_type, inner))
    if isinstance(hint, list):
        return f"[{', '.join(map(plain_type, hint))}]"
    if origin:
        return (
            f"{origin.__name__}[{', '.join(map(repr if origin is Literal else plain_type, inner))}]"
        )
    return "None" if hint in (None, NoneType) else getattr(hint, "__name__", "...")


Id = Annotated[int, Field(strict=True, ge=1, le=MAX_INT64)]
PageSize = Annotated[int, Field(strict=True, ge=1, le=10_000)]

_ID, _KEY = TypeAdapter[int](Id), TypeAdapter[str](Key)


def _session_ref(value: object) -> int | str:
    return checked(_KEY, value, "key") if isinstance(value, str) else checked(_ID, value, "id")


@cache
def _chat_fields() -> Callable[[object], dict[str, Any]]:
    """Validates a `ChatMessage`'s fields as a dict, in half the time of building the model anew."""
    types = {name: field.rebuild_annotation() for name, field in ChatMessage.model_fields.items()}
    fields = with_config(extra="forbid")(TypedDict("Fields", types))  # type: ignore[operator]
    return TypeAdapter(fields).validator.validate_python


def _draft(value: object) -> Message:
    # A fresh, validated copy: the caller's object may have been changed since it was built.
    if isinstance(value, ChatMessage):
        fields = BLANK_MESSAGE | _chat_fields()(value.__dict__)
        if usage := fields.pop("usage"):
            fields |= usage.__dict__
        fields["metadata"] = {}
        return trusted(Message, fields)
    if isinstance(value, Message):
        draft = Message.model_validate(value)
        vars(draft).update(line=0, run_id=0, variants=())  # These say where it was read from.
        return draft
    raise ValueError(f"expected a ChatMessage or a Message, not {type(value).__name__}")


def _summary_draft(value: object) -> Message:
    return Message(role="system", content=value) if isinstance(value, str) else _draft(value)


def _state_value(value: object) -> object:
    return value if isinstance(value, bytes) else json_copy(value)


SessionRef = Annotated[int | str, PlainValidator(_session_ref)]
# A method receives either of these as a `Message` of its own, which it may fill in.
Draft = Annotated[ChatMessage | Message, PlainValidator(_draft)]
SummaryDraft = Annotated[ChatMessage | Message | str, PlainValidator(_summary_draft)]

StateValue = Annotated[Any, PlainValidator(_state_value)]


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _milliseconds(moment: object) -> int:
    if isinstance(moment, datetime) and moment.tzinfo:
        return (moment - _EPOCH) // timedelta(milliseconds=1)
    if type(moment) is int and 0 <= moment <= MAX_INT64:
        return moment
    raise ValueError("expected a datetime with a time zone, or Unix milliseconds")


Moment = Annotated[int | datetime, PlainValidator(_milliseconds)]


Progress = Callable[[int, int | None], object]

"""Which result answers which call. Every layer asks here, so that all give the same answer."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from chatledger.models import ToolCall
from chatledger.models.messages import AnyMessage


@dataclass(slots=True)
class Pair:
    """A call, at `place` among those of the message at index `caller`, and its result's index.

    A result that says its tool is still running may be followed by `later` ones. The first
    `is_apart` if something else was said between its round and it.
    """

    call: ToolCall
    caller: int
    place: int
    result: int | None = None
    later: Sequence[int] = ()
    is_apart: bool = False


@dataclass(slots=True)
class _Round:
    """The calls of consecutive assistant messages, and by index the results that are left."""

    pairs: list[Pair] = field(default_factory=list)
    results: dict[int, AnyMessage] = field(default_factory=dict)


def pair_calls(messages: Sequence[AnyMessage]) -> list[Pair]:
    """Every call of the assistant, in order, each with at most one first result.

    A result belongs to the latest round that used its id or, if it has none, that made any call.
    Where the id leaves a choice, the tool's name decides, and then the order.
    """
    rounds: list[_Round] = []
    askers: dict[str, _Round] = {}
    previous_role, current, apart = "", None, set()
    later = _later_results(messages)
    followers = {index for indexes in later.values() for index in indexes}
    for index, message in enumerate(messages):
        if message.role == "assistant":
            if previous_role != "assistant":
                rounds.append(current := _Round())
            for place, call in enumerate(message.tool_calls):
                rounds[-1].pairs.append(Pair(call, index, place))
                askers[call.id] = askers[""] = rounds[-1]
        elif message.role != "tool":
            current = None
        elif askers and index not in followers:
            latest = askers[""]
            by_name = message.lacks_call_id and any(
                p.call.name == message.name for p in latest.pairs
            )
            asker = latest if by_name else askers.get(message.tool_call_id, latest)
            asker.results[index] = message
            if asker is not current:
                apart.add(index)
        previous_role = message.role
    pairs = [pair for asker in rounds if asker.pairs for pair in _paired(asker)]
    for pair in pairs if later or apart else ():
        pair.later, pair.is_apart = later.get(pair.result, ()), pair.result in apart
    return pairs


def _later_results(messages: Sequence[AnyMessage]) -> dict[int | None, list[int]]:
    """By the index of each first result of a running tool, those of the results that follow it."""
    later: dict[int | None, list[int]] = {}
    running: dict[str, list[int]] = {}
    for index, message in enumerate(messages):
        if message.role != "tool":
            for call in message.tool_calls if running else ():
                running.pop(call.id, None)  # From here on, the id means the newer call.
        elif message.tool_call_id in running:
            running[message.tool_call_id].append(index)
            if not message.is_running:
                del running[message.tool_call_id]
        elif message.is_running:
            running[message.tool_call_id] = later[index] = []
    return later


def by_result(pairs: Iterable[Pair]) -> dict[int, Pair]:
    answered = ((pair, pair.result) for pair in pairs if pair.result is not None)
    return {index: pair for pair, first in answered for index in (first, *pair.later)}


def answered_calls(messages: Sequence[AnyMessage]) -> dict[int, Pair]:
    """The pairs that have a result, by the index of each of their results."""
    return by_result(pair_calls(messages))


def parts_a_round(ahead: Sequence[AnyMessage], kept: Sequence[AnyMessage]) -> bool:
    """Whether a result in `kept` answers a call in `ahead`."""
    answered = answered_calls([*ahead, *kept])
    return any(pair.caller < len(ahead) <= result for result, pair in answered.items())


# What a call and a result may have in common, the surest first.
_LIKENESSES: list[tuple[Callable[[ToolCall], Hashable], Callable[[AnyMessage], Hashable]]] = [
    (lambda call: (call.id, call.name), lambda result: (result.tool_call_id, result.name)),
    (lambda call: call.id, lambda result: result.tool_call_id),
    (lambda call: call.name, lambda result: result.lacks_call_id and result.name),
    (lambda call: "", lambda result: result.tool_call_id),
]


def _paired(asker: _Round) -> list[Pair]:
    if len(asker.pairs) == len(asker.results) == 1:  # The usual round, which leaves no choice.
        [pair], [(index, result)] = asker.pairs, asker.results.items()
        if pair.call.id == result.tool_call_id:
            pair.result = index
            return asker.pairs
    for of_call, of_result in _LIKENESSES:
        if asker.results:
            _match(asker, of_call, of_result)
    return asker.pairs


def _match(
    asker: _Round,
    of_call: Callable[[ToolCall], Hashable],
    of_result: Callable[[AnyMessage], Hashable],
) -> None:
    """Pair, in order, the open calls and the results that are alike."""
    alike: dict[Hashable, tuple[list[Pair], list[int]]] = defaultdict(lambda: ([], []))
    for pair in asker.pairs:
        if pair.result is None:
            alike[of_call(pair.call)][0].append(pair)
    for index, result in asker.results.items():
        alike[of_result(result)][1].append(index)
    for pairs, results in alike.values():
        # With too few results, the calls were made again after a crash: the retry was answered.
        retry = pairs[-len(results)].caller if 0 < len(results) < len(pairs) else 0
        for pair, index in zip((p for p in pairs if p.caller >= retry), results, strict=False):
            pair.result = index
            del asker.results[index]

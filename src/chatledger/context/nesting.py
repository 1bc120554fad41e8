"""Where in a transcript its sub-agents belong. Every view asks here, so that all show one tree."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from operator import itemgetter

from chatledger.models import Message, Run, ToolCall


@dataclass(frozen=True)
class SubAgent:
    """A child run, the call that began it if that is known, and its messages and own sub-agents."""

    run: Run
    call: ToolCall | None
    items: list["Message | SubAgent"]


def with_sub_agents(
    messages: Sequence[Message], runs: Iterable[Run], read: Callable[[Run], Sequence[Message]]
) -> list[Message | SubAgent]:
    """The messages, with each of their sub-agents behind the message whose call began it.

    `runs` are the session's, and `read` gives a run's messages, as `list_messages(run=…)` does. A
    sub-agent that names no call stands where it began.
    """
    tree = _Tree(read, {message.message_id for message in messages})
    for run in sorted(runs, key=lambda run: run.run_id):
        tree.children[run.parent_id].append(run)
    writers = {message.run_id for message in messages}
    since = min((m.created_at for m in messages if not m.is_summary), default=0)
    for root in tree.children.pop(0, []):
        if root.run_id in tree.children and (root.run_id in writers or root.started_at >= since):
            tree.roots[root.run_id] = own = read(root)
            if not own:  # It has no place yet, but its sub-agents do.
                writers.add(root.run_id)
    return tree.nest(messages, writers)


@dataclass
class _Tree:
    read: Callable[[Run], Sequence[Message]]
    shown: set[int]
    children: dict[int, list[Run]] = field(default_factory=lambda: defaultdict(list))
    roots: dict[int, Sequence[Message]] = field(default_factory=dict)  # All that they wrote.

    def nest(self, thread: Sequence[Message], parents: set[int]) -> list[Message | SubAgent]:
        behind: dict[int, list[tuple[float, SubAgent]]] = defaultdict(list)
        for run in [run for parent in sorted(parents) for run in self.children.pop(parent, ())]:
            written, own = self.read(run), self.roots.get(run.parent_id, ())
            if (count := _ahead(own, run, written)) and own[count - 1].message_id not in self.shown:
                continue  # It began on another page, or in another variant.
            # A graph may have brought some of its messages into the conversation.
            items = self.nest([message for message in written if message.aside], {run.run_id})
            start = _ahead(thread, run, written)
            if found := _caller(thread, start, run):
                index, place = found
                behind[index].append((place, SubAgent(run, thread[index].tool_calls[place], items)))
            elif items or own or run.parent_id not in self.roots:  # Else all of it was deleted.
                behind[start - 1].append((inf, SubAgent(run, None, items)))
        nested: list[Message | SubAgent] = []
        for index in range(-1, len(thread)):
            nested += [thread[index]] if index >= 0 else []
            nested += (agent for _, agent in sorted(behind.get(index, ()), key=itemgetter(0)))
        return nested


def _ahead(thread: Sequence[Message], run: Run, written: Sequence[Message]) -> int:
    """How many messages of the thread were there before the run's first."""
    if written:
        return bisect_left(thread, written[0].position, key=lambda message: message.position)
    earlier = (n for n, m in enumerate(thread, 1) if m.created_at <= run.started_at)
    return max(earlier, default=0)


def _caller(thread: Sequence[Message], start: int, run: Run) -> tuple[int, int] | None:
    """The index of the message with the run's call, and the call's place in it.

    Ids may repeat, so it is the nearest. A framework may save it only after the sub-agent's work.
    """
    for index in chain(reversed(range(start)), range(start, len(thread))) if run.call_id else ():
        message = thread[index]
        if message.run_id == run.parent_id or (not message.run_id and index == start - 1):
            for place, call in enumerate(message.tool_calls):
                if call.id == run.call_id:
                    return index, place
    return None

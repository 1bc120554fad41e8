"""Where in a transcript its sub-agents belong. Every view asks here, so that all show one tree."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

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
    children: dict[int, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.run_id):
        children[run.parent_id].append(run)
    roots, shown = children.pop(0, []), {message.run_id for message in messages}
    since = min((m.created_at for m in messages if not m.is_summary), default=0)
    # A run that has written nothing yet has no place, but its sub-agents do.
    others = [r for r in roots if r.run_id in children and r.run_id not in shown]
    silent = {r.run_id for r in others if r.started_at >= since and not read(r)}

    def nest(thread: Sequence[Message], parents: set[int]) -> list[Message | SubAgent]:
        callers: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, message in enumerate(thread):
            for place, call in enumerate(message.tool_calls):
                callers[call.id].append((index, place))
        behind: dict[int, list[tuple[float, SubAgent]]] = defaultdict(list)
        for parent in sorted(parents | {message.run_id for message in thread}):
            for run in children.pop(parent, ()):
                written = read(run)
                # A graph may have brought some of them into the conversation.
                items = nest([message for message in written if message.aside], {run.run_id})
                if not items and parent in silent:
                    continue
                start = _start(thread, run, written)
                named = [
                    (index, place)
                    for index, place in (callers[run.call_id] if run.call_id else ())
                    if thread[index].run_id == parent
                    or (not thread[index].run_id and index < start)
                ]
                # Ids may repeat, and a framework may save the call only after its sub-agent's work.
                if found := [at for at in named if at[0] < start][-1:] or named[:1]:
                    [(index, place)] = found
                    call = thread[index].tool_calls[place]
                    behind[index].append((place, SubAgent(run, call, items)))
                else:
                    behind[start - 1].append((float("inf"), SubAgent(run, None, items)))
        nested: list[Message | SubAgent] = []
        for index in range(-1, len(thread)):
            nested += thread[index : index + 1] if index >= 0 else ()
            nested += (agent for _, agent in sorted(behind[index], key=lambda placed: placed[0]))
        return nested

    return nest(messages, silent)


def _start(thread: Sequence[Message], run: Run, written: Sequence[Message]) -> int:
    """How many messages of the thread were there before the run's first."""
    if written:
        return bisect_left(thread, written[0].position, key=lambda message: message.position)
    earlier = (n for n, m in enumerate(thread, 1) if m.created_at <= run.started_at)
    return max(earlier, default=0)

"""A session as a person reads it.

Every line of stored text stands behind a gutter, so none can pass for a message's heading. On a
terminal, lines are wrapped and long machine output is shortened; a pipe gets everything.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from rich.text import Text

from chatledger import (
    AudioPart,
    ContentPart,
    FilePart,
    ImagePart,
    ImageUrlPart,
    Message,
    OpaquePart,
    ReasoningPart,
    Run,
    Session,
    SubAgent,
    TextPart,
    ToolCall,
    UsageTotal,
)
from chatledger.cli.output import clipped, count, dollars, dotted, line, local_time, out, safe, say
from chatledger.integrations.kit import answered_calls

_COLOURS = {"user": "green", "assistant": "blue", "tool": "yellow"}
_WIDEST = 110
_SHORT_LINES = 8
# Wrapped code and lists keep their shape.
_HANGING = re.compile(r" {0,16}(?:[-*] |[0-9]{1,3}\. )?")


Items = Sequence[Message | SubAgent]


def print_transcript(
    session: Session, items: Items, usage: Sequence[UsageTotal], *, full: bool
) -> None:
    _print_header(session, usage)
    _print_items(items, 0, full or not out.is_terminal)
    if not items:
        say(line("No messages.", "dim"))


def print_open_runs(
    runs: Sequence[Run], written_by: Callable[[Run], Sequence[Message]], *, full: bool
) -> None:
    """What the session waits for, and how its latest run stands unless it ended well."""
    waiting = [run for run in runs if run.status == "waiting"]
    latest = [run for run in runs if not run.parent_id][-1:]
    blocks = []
    for run in waiting:
        calls = {call.id: call for message in written_by(run) for call in message.tool_calls}
        for call_id in run.waiting_for:
            call = _call(calls[call_id]) if call_id in calls else ""
            blocks.append((dotted(call_id, run.name, call), "yellow", False))
    if waiting:
        title = f"waits for approval of {count(len(blocks), 'call')}"
        _print_rule(title if blocks else "waits to be resumed", "bold yellow")
    elif latest and latest[0].status != "complete":
        _print_rule(f"the latest run: {latest[0].status}", "yellow")
        blocks.append((latest[0].error, "red", False))
    _print_blocks(blocks, 0, "yellow", "", full or not out.is_terminal)


def _print_items(items: Items, depth: int, full: bool) -> None:
    messages = [item for item in items if isinstance(item, Message)]
    hint = "" if any(m.compacted_at for m in messages) else " (--include-compacted shows them)"
    tools = {messages[n].message_id: pair.call.name for n, pair in answered_calls(messages).items()}
    day = ""
    for item in items:
        if isinstance(item, SubAgent):
            _print_sub_agent(item, depth, full)
            continue
        if item.is_summary:  # It is newer than what follows it, so it starts no day.
            _print_rule(f"earlier messages were compacted{hint}", "magenta")
        elif not depth and day != (day := local_time(item.created_at, "%A %d %B %Y") or day):
            _print_rule(day, "dim")
        say(_indent(depth)[: 2 * depth - 1])
        _print_message(item, tools.get(item.message_id), depth, full)


def _print_sub_agent(agent: SubAgent, depth: int, full: bool) -> None:
    run = agent.run
    began = f"for {agent.call.name} {run.call_id}" if agent.call else ""
    heading = dotted(f"╭ sub-agent {clipped(run.name, 80)}".rstrip(), clipped(began, 120))
    say(_indent(depth)[: 2 * depth - 1])
    say(_indent(depth) + line(heading, "cyan"))
    _print_items(agent.items, depth + 1, full)
    say(_indent(depth) + line(dotted(f"╰ {run.status}", clipped(run.error, 200)), "cyan"))


def _indent(depth: int) -> Text:
    return Text() + line("┊ " * depth, "cyan")


def _width(depth: int = 0) -> int:
    return max(30, min(out.width, _WIDEST) - 2 * depth)


def _print_header(session: Session, usage: Sequence[UsageTotal]) -> None:
    say(line(clipped(session.title, 200) or session.key or "Untitled", "bold"))
    key = session.key and f"key {session.key}"
    origin = session.forked_from_session_id
    facts = f"session {session.session_id}", key, f"fork of {origin}" if origin else ""
    say(line(dotted(*facts), "dim"))
    if spent := dotted(session.model, *map(_tokens, usage)):
        say(line(spent, "dim"))


def _print_rule(title: str, style: str) -> None:
    say()
    say(line(f"── {title} ".ljust(_width(), "─"), style))


def _print_message(message: Message, tool: str | None, depth: int, full: bool) -> None:
    colour = "red" if message.is_error else _COLOURS.get(message.role, "magenta")
    faded = "dim" if message.compacted_at or message.deleted_at else ""
    who = "summary" if message.is_summary else message.role
    heading = Text(style=faded) + line(f"● {who}", f"bold {colour}")
    if name := message.name or tool or message.tool_call_id:
        heading += line(f" {clipped(name, 80)}", colour)
    if message.variants:
        heading += line(
            f"  {message.variants.index(message.message_id) + 1} of {len(message.variants)}", "cyan"
        )
    if flags := _flags(message):
        heading += line(f"  {flags}", "red")
    time = local_time(message.created_at, "%Y-%m-%d %H:%M" if message.is_summary else "%H:%M")
    place = line(dotted(time, f"#{message.message_id}"), "dim")
    gap = " " * max(2, _width(depth) - heading.cell_len - place.cell_len)
    say(_indent(depth) + heading + gap + place)
    _print_blocks(_blocks(message), depth, colour, faded, full)


def _print_blocks(
    blocks: Iterable[tuple[str, str, bool]], depth: int, colour: str, faded: str, full: bool
) -> None:
    rows: list[Text] = []
    for text, style, is_prose in blocks:
        rows += (_rows if full or is_prose else _first_rows)(text, style, _width(depth))
    gutter = _indent(depth) + line("│ ", colour)
    if rows:
        say(Text("\n", faded).join(gutter + row for row in rows))


def _flags(message: Message) -> str:
    return dotted(
        "failed" if message.is_error else "",
        "" if message.status == "complete" else message.status,
        {"length": "cut off", "filtered": "filtered"}.get(message.finish_reason),
        "compacted" if message.compacted_at else "",
        "deleted" if message.deleted_at else "",
    )


def _blocks(message: Message) -> Iterator[tuple[str, str, bool]]:
    """The message's pieces in order: text, style, and whether it is never to be shortened."""
    is_prose = message.role != "tool"
    if message.reasoning:
        yield f"Thinking: {message.reasoning.strip()}", "dim italic", False
    if not any(isinstance(part, TextPart) for part in message.parts):
        yield message.content, "", is_prose
    for part in message.parts:
        if isinstance(part, TextPart):
            yield part.text, "", is_prose
        elif label := _label(part):
            yield f"[{label}]", "cyan", False
    for call in message.tool_calls:
        yield _call(call), "yellow", False
        if call.approval:
            stage = "approved" if call.approval == "released" else call.approval
            yield f"[{dotted('approval', stage, call.approval_reason)}]", "cyan", False
    for source in dict.fromkeys((source.title, source.url) for source in message.sources):
        yield f"[{dotted('source', *source)}]", "cyan", False
    if message.error:
        yield f"Error: {message.error}", "red", False
    yield dotted(message.model, _tokens(message)), "dim", True


def _call(call: ToolCall) -> str:
    return f"→ {call.name}({call.arguments})"


def _label(part: ContentPart) -> str:
    match part:
        case ImageUrlPart():
            return dotted("image", clipped(part.url, 200))
        case ImagePart():
            return dotted("image", part.mime_type, _size(part.data))
        case AudioPart():
            return dotted("audio", part.mime_type, clipped(part.url, 200), _size(part.data))
        case FilePart():
            name = part.filename or clipped(part.url, 200) or part.file_id
            return dotted("file", name, part.mime_type, _size(part.data))
        case OpaquePart():
            return dotted(f"{part.provider} block", clipped(str(part.data.get("type", "")), 80))
        case ReasoningPart(text=""):
            return "hidden reasoning"
    return ""


def _size(base64: str) -> str:
    return f"{-(-len(base64) * 3 // 4000):,} kB" if base64 else ""


def _tokens(counts: Message | UsageTotal) -> str:
    sides = [
        f"{number:,} {side}" + (f" ({share:,} {kind})" if share else "")
        for number, side, share, kind in (
            (counts.prompt_tokens, "in", counts.cached_tokens, "cached"),
            (counts.completion_tokens, "out", counts.reasoning_tokens, "reasoning"),
        )
        if number
    ]
    tokens = f"tokens: {', '.join(sides) or format(counts.total_tokens, ',')}"
    cost = "" if counts.cost is None else dollars(counts.cost)
    if cost and isinstance(counts, UsageTotal) and counts.unpriced:
        cost += f" and {counts.unpriced:,} unpriced"
    return dotted(tokens if counts.total_tokens else "", cost)


def _rows(text: str, style: str, width: int) -> Iterator[Text]:
    for row in safe(text).strip("\n").splitlines():
        if not out.is_terminal:
            yield Text(row, style)
            continue
        lead = hanging[0] if (hanging := _HANGING.match(row)) else ""
        room = width - 2 - len(lead)
        for piece in Text(row[len(lead) :]).wrap(out, room, overflow="fold", tab_size=4):
            yield Text((lead + piece.plain).rstrip(), style)
            lead = " " * len(lead)


def _first_rows(text: str, style: str, width: int) -> list[Text]:
    # Wrapping megabytes to show a few lines would be slow.
    enough = _WIDEST * _SHORT_LINES * 2
    rows = list(islice(_rows(text[:enough], style, width), _SHORT_LINES + 2))
    if len(rows) <= _SHORT_LINES + 1 and len(text) <= enough:
        return rows
    more = f"… {count(len(text), 'character')} in all (--full shows them)"
    return [*rows[:_SHORT_LINES], line(more, "dim")]

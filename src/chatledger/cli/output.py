"""All that reaches the terminal. Text passes `safe` first, so it stays text."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal

from pydantic_core import to_jsonable_python
from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from chatledger import Session

# C0 but for tab and newline, DEL, C1, line and paragraph separators, and bidi controls.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_PASSWORD = re.compile(r"(\w:/+[^:/\s]*:).*(?=@)|((?:password|passwd|pwd)=)[^\s&]+", re.I | re.S)
_ASCII_SIGNS = str.maketrans("│─·●…→←╭┊╰", "|--*~><+:+")
_UNBOUNDED = 100_000
# The library's errors name the argument that would help.
_OPTIONS = {
    "all_owners": "--all-owners",
    "attachment_bytes": "--attachment-bytes",
    "attachments=False": "--no-attachments",
    "branches": "--branches",
    "for_owner": "--owner",
    "format": "--format",
    "keys": "CHATLEDGER_KEYS",
    "max_bytes": "--conversation-bytes",
    "conversation_bytes": "--conversation-bytes",
    "depth": "--depth",
    "max_messages": "--max-messages",
    "owner_prefix": "--owner-prefix",
    "unpacked_bytes": "--unpacked-bytes",
    "variants": "--variants",
    "variants=False": "--no-variants",
}

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def safe(text: str) -> str:
    """`text` with controls, and whatever the terminal cannot encode, spelled out as escapes."""
    text = _CONTROLS.sub(_escape, text.replace("\r\n", "\n"))
    if not out.encoding.startswith("utf"):
        text = text.translate(_ASCII_SIGNS)
    return text.encode(out.encoding, "backslashreplace").decode(out.encoding)


def _escape(control: re.Match[str]) -> str:
    code = ord(control[0])
    return f"\\x{code:02x}" if code < 0x20 else f"\\u{code:04x}"  # JSON stays JSON.


def line(text: str, style: str = "") -> Text:
    """`text`, safe and on one line."""
    return Text(safe(text).replace("\n", "\\n").replace("\t", "\\t"), style)


def say(text: str | Text = "") -> None:
    out.print(line(text) if isinstance(text, str) else text, soft_wrap=True)


def note(text: str) -> None:
    err.print(line(text, "dim"), soft_wrap=True)


def complain(problem: str, kind: str = "error") -> None:
    label = line(f"{kind}:", "bold red" if kind == "error" else "bold yellow")
    for argument, option in _OPTIONS.items():
        problem = problem.replace(f"`{argument}`", option)
    err.print(label, line(without_passwords(problem)), soft_wrap=True)


def without_passwords(text: str) -> str:
    """A URL given in the wrong place is quoted back as a command, a session or a file."""
    return _PASSWORD.sub(r"\1\2***", text)


def print_json(value: object) -> None:
    # Escaped to ASCII, so that it is harmless on a terminal and valid in any encoding.
    print(json.dumps(value, indent=2, default=to_jsonable_python))


def print_table(columns: Mapping[str, Column], rows: Iterable[Sequence[str | Text]]) -> None:
    for header, column in columns.items():
        column.header = header
    table = Table(*columns.values(), box=None, pad_edge=False, header_style="bold")
    for row in rows:
        cells = [line(cell) if isinstance(cell, str) else cell for cell in row]
        for cell in cells:
            cell.no_wrap = True  # So a column that may shrink is cut short, and a row is a line.
        table.add_row(*cells)
    options = out.options if out.is_terminal else out.options.update_width(_UNBOUNDED)
    for segments in out.render_lines(table, options, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        say(text)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """A callback that draws a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    columns = (
        progress.RenderableColumn(line(label)),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=err, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dotted(*facts: str | None) -> str:
    return " · ".join(fact for fact in facts if fact)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def excerpt(text: str) -> str:
    return clipped(" ".join(text[:1000].split()), 80)


def dollars(cost: Decimal) -> str:
    """Exactly, with at least the cents."""
    whole, _, fraction = f"{cost:,f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def local_time(milliseconds: int, form: str = "%Y-%m-%d %H:%M") -> str:
    if milliseconds <= 1:  # A History File gave no time.
        return ""
    try:
        return datetime.fromtimestamp(milliseconds / 1000).strftime(form)
    except (ValueError, OverflowError, OSError):  # Callers may store any 64-bit time.
        return f"{milliseconds} ms"


def named(session: Session) -> str:
    return f"session {session.session_id}" + (f" ({session.key})" if session.key else "")


def named_owner(owner: str) -> str:
    return f"owner {owner}" if owner else "the default owner"

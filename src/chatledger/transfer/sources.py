"""The files that callers name, and the JSON documents in them, each as a stream of UTF-8.

A source is a path or a binary file: one document, a folder, or a ZIP. A data export also holds
attachments, and Claude's may come as several ZIPs with a manifest. Errors quote no text.
"""

import base64
import codecs
import io
import json
import math
import os
import re
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import IO, Annotated, Any, NamedTuple, cast

from pydantic import PlainValidator

from chatledger.errors import (
    ChatLedgerError,
    FormatError,
    InvalidInputError,
    LimitError,
    StorageError,
)
from chatledger.formats.shared.media import ANY_IMAGE, guess_type, inline, true_type
from chatledger.formats.shared.wire import child, dicts, filled, string
from chatledger.models import ContentPart, FilePart, ImagePart
from chatledger.transfer.conversations import (
    MAX_MESSAGES,
    Conversation,
    ImportLimits,
    Refused,
    check_values,
    until_fault,
)

HEAD_BYTES = 2**18
CUT_SHORT = "it ends in the middle of its JSON; it may be truncated"
NOT_JSON = "not valid JSON"

_SUFFIXES = ".json", ".jsonl", ".ndjson", ".zip"
_CONVERSATIONS = re.compile(r"conversations([-_ ]?\(?\d+\)?)?\.jsonl?", re.IGNORECASE)
# OpenAI's privacy portal wraps ChatGPT's export in another ZIP.
_WRAPPED = re.compile(r"conversations.*\.zip", re.IGNORECASE)
# A ZIP that has no conversations, or the folder that it was unpacked to.
_OTHER_DATA = re.compile(
    r"(light_metadata|projects|memories|design_chats|frames|feedback)-\d{3}( ?\(\d+\))?(\.zip)?"
)
_DAMAGED = "the ZIP is truncated or damaged"
_ZIP_FAULTS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError

# ChatGPT starts a file's name with its id. Claude's ids are UUIDs.
_ID = re.compile(r"(?:^|/)(file[-_][a-z0-9]+)|([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.I)


def _path_or_binary_file(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        if b"\0" in os.fsencode(value):
            raise ValueError("a path cannot hold NUL")
        return Path(os.fsdecode(value))
    # Wrappers, such as a temporary file's, show only by their encoding that they hold text.
    is_text = isinstance(value, io.TextIOBase) or isinstance(getattr(value, "encoding", None), str)
    if is_text or not (hasattr(value, "read") or hasattr(value, "write")):
        raise ValueError("expected a path, or a file opened in binary mode")
    if getattr(value, "closed", False):
        raise ValueError("the file is closed")
    return value


# An operation receives a `Path` or the file.
File = Annotated[str | os.PathLike[str] | IO[bytes], PlainValidator(_path_or_binary_file)]


def name_of(file: File) -> str:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fspath(name) if name and isinstance(name, str | os.PathLike) else "the file"


def is_at(file: File, path: str) -> bool:
    """Whether this is the file at `path`, by any name or link, or would become it."""
    with suppress(OSError):
        if isinstance(file, Path):
            return os.path.realpath(file) == os.path.realpath(path) or file.samefile(path)
        if isinstance(getattr(file, "raw", file), io.FileIO):
            return os.path.samestat(os.fstat(cast("IO[bytes]", file).fileno()), Path(path).stat())
    return False


@contextmanager
def reading(source: File) -> Iterator[IO[bytes]]:
    with _reported("read", source):
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                yield file
        else:
            yield _able_to("read", source)


def chunks_of(file: IO[bytes], size: int) -> Iterator[bytes]:
    """A caller's file may unpack or download as it is read, and so fail in ways of its own."""
    with _reported("read", file, Exception):
        yield from iter(partial(file.read, size), b"")


@contextmanager
def writing(target: File) -> Iterator[IO[bytes]]:
    """A file to write. At a path it is private (0600), and replaces the old one only when whole."""
    with _reported("write", target):
        if not isinstance(target, str | os.PathLike):
            yield _able_to("write", target)
        elif Path(target).is_char_device() or Path(target).is_fifo():
            with Path(target).open("wb") as device:
                yield device
        else:
            with _replacing(Path(os.path.realpath(target))) as file:
                yield file


def write_all(file: IO[bytes], pieces: Iterable[bytes]) -> None:
    """Write many small pieces in few calls, since a caller's file may have no buffer."""
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= 2**16:
            file.write(bytes(held))
            held.clear()
    file.write(bytes(held))


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".chatledger-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _able_to(verb: str, file: IO[bytes]) -> IO[bytes]:
    if not hasattr(file, verb):
        raise InvalidInputError(f"expected a file that is open to {verb}")
    return file


@contextmanager
def _reported(verb: str, file: File, kind: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"{name_of(file)}: cannot {verb} it: {cause}") from error


def parse(data: bytes | bytearray, name: str = "", most_messages: int = MAX_MESSAGES) -> Any:
    """The JSON value in `data`. An error begins with the file's `name`, if given."""
    kind: type[ChatLedgerError] = FormatError
    try:
        check_values(data, most_messages)
        # Given the bytes, `json` would let halves of surrogate pairs through.
        return _DECODER.decode(data.decode(json.detect_encoding(data)))
    except json.JSONDecodeError as error:
        problem = _syntax_problem(error)
    except UnicodeDecodeError as error:
        problem = _text_problem(error)
    except RecursionError:
        kind, problem = LimitError, "the JSON is nested too deep to read"
    except ChatLedgerError as error:
        kind, problem = type(error), str(error)
    except ValueError:
        problem = "a number has too many digits"
    # Raised out here so that the error holds no reference to the file's text.
    raise kind(f"{name}: {problem}" if name else problem)


def _text_problem(error: UnicodeDecodeError) -> str:
    if error.reason in ("unexpected end of data", "truncated data"):
        return CUT_SHORT
    return (
        f"expected UTF-8, UTF-16 or UTF-32, but byte {error.start} is not {error.encoding.upper()}"
    )


def _syntax_problem(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the file is empty"
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return CUT_SHORT
    line = f"line {error.lineno}, " if "\n" in error.doc else ""
    return f"{NOT_JSON}: {error.msg.removesuffix(' at')} at {line}column {error.colno}"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise FormatError("expected finite numbers; JSON cannot hold NaN or infinity")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise FormatError(f"an object has the field {name[:40]!r} twice; expected it once")
    return fields


_DECODER = json.JSONDecoder(
    parse_constant=_finite, parse_float=_finite, object_pairs_hook=_without_repeats
)


def _sort_out(files: list[Path], top: Path) -> tuple[list[Path], list[Path]]:
    """Of these files below `top` and those that a manifest lists: which to read, and the rest."""
    to_read = dict.fromkeys(files)
    other: dict[Path, None] = {}
    for manifest in files:
        for path, has_chats in _listed_in(manifest).items():
            other[manifest] = None
            # A browser may have renamed a ZIP or unpacked it. A missing one will be reported.
            copies = [f for f in files if str(f).startswith(str(path.with_suffix("")))]
            if has_chats:
                to_read |= dict.fromkeys(copies or [path])
            else:
                other |= dict.fromkeys(copies)
    other |= {f: None for f in to_read if any(map(_OTHER_DATA.fullmatch, f.relative_to(top).parts))}
    return [file for file in to_read if file not in other], [*other]


def _listed_in(file: Path) -> dict[Path, bool]:
    """The ZIPs that a manifest names beside itself, and whether each may hold conversations."""
    manifest = None
    if file.match("*manifest*.json"):
        with suppress(ChatLedgerError), reading(file) as opened:
            manifest = parse(opened.read(2**20))
    entries = dicts(manifest.get("data_files")) if isinstance(manifest, dict) else []
    return {
        file.with_name(name): entry.get("category") in (None, "conversations")
        for entry in entries
        if (name := PureWindowsPath(string(entry, "filename")).name).endswith(".zip")
        if name.isprintable()
    }


class HeldFile(NamedTuple):
    path: str
    size: int
    read: Callable[[], bytes]


class Attachments:
    """The files of one export. They are listed only when a message first names one."""

    def __init__(self, list_files: Callable[[], Iterable[HeldFile]], most_bytes: int) -> None:
        self._list_files, self._most_bytes = list_files, most_bytes

    def fill(self, conversation: Conversation, size: int) -> None:
        """Put the bytes into the parts that only name a file, where the export has it.

        `size` is that of the conversation's JSON, all of which might be in one message.
        """
        lines = conversation, *conversation.forks
        every = chain((message for _, message in conversation.tree), *(c.messages for c in lines))
        messages = {id(message): message for message in every if message.parts}.values()
        wanted = [
            (message.parts, index, part, file)
            for message in messages
            for index, part in enumerate(message.parts)
            if isinstance(part, FilePart) and not part.data and (file := self._find(part))
        ]
        sizes: Counter[int] = Counter()
        for parts, *_, file in wanted:
            sizes[id(parts)] += file.size
        # Writing a message takes several times its size.
        if sizes and max(sizes.total(), 4 * (size + max(sizes.values()))) > self._most_bytes:
            raise LimitError(
                f"its attachments pass the limit of {self._most_bytes} bytes, of which one message"
                " may take a quarter; raise `attachment_bytes`, or give `attachments=False`"
            )
        for parts, index, part, file in wanted:
            parts[index] = _with_data(part, file)

    def _find(self, part: FilePart) -> HeldFile | None:
        found = self._by_id.get(part.file_id.rpartition("/")[2])
        # Many of Claude's files have nothing but a name.
        return found or (self._by_name.get(part.filename) if part.provider == "claude" else None)

    @cached_property
    def _files(self) -> list[HeldFile]:
        return [file for file in self._list_files() if file.size and "__MACOSX/" not in file.path]

    @cached_property
    def _by_id(self) -> dict[str, HeldFile]:
        return {ours or uuid: file for file in self._files for ours, uuid in _ID.findall(file.path)}

    @cached_property
    def _by_name(self) -> dict[str, HeldFile]:
        """Not a name that two files have, nor JSON, in which the export keeps the account."""
        named = [(file.path.rpartition("/")[2], file) for file in self._files]
        uses = Counter(name for name, _ in named)
        return {name: f for name, f in named if uses[name] == 1 and not name.endswith(".json")}


def _with_data(part: FilePart, file: HeldFile) -> ContentPart:
    data, noted = base64.b64encode(file.read()).decode(), child(part.extras, part.provider)
    names = part.filename, file.path, f".{string(noted, 'format')}"
    guessed = next(filter(None, map(guess_type, names)), part.mime_type)
    mime_type = guessed if part.mime_type in ("", ANY_IMAGE) else part.mime_type
    held = inline(data, mime_type or "application/octet-stream")
    if isinstance(held, FilePart):
        return part.model_copy(update={"data": data, "mime_type": held.mime_type})
    if isinstance(held, ImagePart):
        held.mime_type = true_type(held)
    held.extras = {part.provider: noted | filled(file_id=part.file_id, filename=part.filename)}
    return held


@dataclass
class Document:
    """`head` is the start of `chunks`, by which to tell what they hold."""

    name: str
    head: bytes
    chunks: Iterator[bytes]
    attachments: Attachments | None = None

    @property
    def is_all_in_head(self) -> bool:
        return len(self.head) < HEAD_BYTES


class Source:
    """The `files` to read, and how many of their bytes are `done`, of a `total` if known."""

    def __init__(self, source: File, limits: ImportLimits) -> None:
        self._limits = limits
        self.files: list[File] = [source]
        self.passed_over: list[Path] = []
        self.done = 0
        self._unpacked = 0
        self._beside: dict[str, Attachments] = {}
        if isinstance(source, Path) and os.path.isdir(source):  # noqa: PTH112 (never raises)
            self._list(source)
        elif isinstance(source, Path):
            # Claude Code keeps the transcripts of a session's sub-agents beside it.
            is_jsonl = source.suffix == ".jsonl"
            beside = source.with_suffix("").glob("subagents/**/agent-*.json*") if is_jsonl else ()
            self._take([source, *sorted(beside)], source.parent)
        sizes = [_size(file) for file in self.files]
        self.total = None if None in sizes else sum(filter(None, sizes))

    def _list(self, folder: Path) -> None:
        found = sorted(
            path
            for path in folder.rglob("*")
            if path.suffix.lower() in _SUFFIXES and path.is_file()
            if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        )
        if not found:
            raise FormatError(f"{folder}: the folder has no {', '.join(_SUFFIXES)} file")
        # An unpacked export also holds the account's details, and files that its user uploaded.
        exports = {path.parent for path in found if _CONVERSATIONS.fullmatch(path.name)}
        to_read: list[Path] = []
        for path in found:
            is_read = _CONVERSATIONS.fullmatch(path.name) or exports.isdisjoint(path.parents)
            (to_read if is_read else self.passed_over).append(path)
        self._take(to_read, folder)
        most = self._limits.attachment_bytes
        held = {export: Attachments(partial(_in_folder, export), most) for export in exports}
        self._beside = {str(path): held[path.parent] for path in to_read if path.parent in held}

    def _take(self, paths: list[Path], top: Path) -> None:
        to_read, others = _sort_out(paths, top)
        # A sub-agent's transcript comes after the one with the call that began it.
        self.files = [*sorted(to_read, key=lambda path: "subagents" in path.parts)]
        self.passed_over += others

    def documents(self) -> Iterator[Document | Refused]:
        for file in self.files:
            self._unpacked = 0
            yield from until_fault(name_of(file), self._in_file(file))

    def _in_file(self, file: File) -> Iterator[Document | Refused]:
        name = name_of(file)
        with reading(file) as opened:
            head, chunks = _peek(self._counted(chunks_of(opened, HEAD_BYTES)))
            if not head.startswith(b"PK"):
                yield _document(name, chunks, self._beside.get(name))
                return
            self.done -= len(head)
            if _size(opened) is None:
                with self._seekable(chunks) as copy:
                    yield from self._in_zip(copy, name)
            else:
                yield from self._in_zip(opened, name)

    def _in_zip(
        self, file: IO[bytes], name: str, wrapped: bool = False
    ) -> Iterator[Document | Refused]:
        try:
            archive = zipfile.ZipFile(file)
        except _ZIP_FAULTS:
            raise FormatError(_DAMAGED) from None
        with archive:
            members = _named(archive, _CONVERSATIONS)
            if not members and not wrapped:
                members = _named(archive, _WRAPPED)
            if not members:
                raise FormatError("the ZIP has no conversations.json; for other files, unpack it")
            # zipfile reads no more of a member than the size that it declares.
            self._unpacked += sum(member.file_size for member in members)
            self._check_size(self._unpacked)
            held = Attachments(partial(self._held_in, archive), self._limits.attachment_bytes)
            for member in members:
                place = f"{name}/{ascii(member.filename)[1:-1]}"
                yield from until_fault(place, self._in_member(archive, member, place, held))

    def _in_member(
        self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, held: Attachments
    ) -> Iterator[Document | Refused]:
        chunks = _unpacked(archive, member)
        if member.filename.lower().endswith(".zip"):
            with self._seekable(chunks) as copy:
                yield from self._in_zip(copy, name, wrapped=True)
        else:
            share = member.compress_size / max(member.file_size, 1)
            yield _document(name, self._counted(chunks, share), held)

    def _held_in(self, archive: zipfile.ZipFile) -> Iterator[HeldFile]:
        def read(member: zipfile.ZipInfo) -> bytes:
            self._unpacked += member.file_size
            self._check_size(self._unpacked)
            try:
                return b"".join(_unpacked(archive, member))
            except FormatError as fault:
                raise FormatError(f"the attachment {member.filename!a}: {fault}") from None

        for member in archive.infolist():
            path = member.filename.replace("\\", "/")
            yield HeldFile(path, member.file_size, partial(read, member))

    @contextmanager
    def _seekable(self, chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
        """A temporary copy, since a ZIP's table of contents is at its end."""
        with tempfile.TemporaryFile() as copy:
            for chunk in chunks:
                copy.write(chunk)
                self._check_size(copy.tell())
            yield copy

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.unpacked_bytes):
            raise LimitError(f"unpacks to more than {limit} bytes; raise `unpacked_bytes`")

    def _counted(self, chunks: Iterable[bytes], share: float = 1) -> Iterator[bytes]:
        for chunk in chunks:
            self.done += int(len(chunk) * share)
            yield chunk


def _in_folder(folder: Path) -> Iterator[HeldFile]:
    """No links are followed: a conversation must not be able to ask for a file from elsewhere."""

    def read(path: Path) -> bytes:
        with reading(path) as file:
            return file.read()

    for path in folder.rglob("*"):
        if not path.is_symlink():
            yield HeldFile(
                path.relative_to(folder).as_posix(), _size(path) or 0, partial(read, path)
            )


def _size(file: File) -> int | None:
    """The bytes that are left to read, if they can be known."""
    try:
        if isinstance(file, str | os.PathLike):
            return Path(file).stat().st_size if Path(file).is_file() else None
        start = file.tell()
        end = file.seek(0, os.SEEK_END)
        return end - file.seek(start)
    except Exception:  # Seeking unpacks a packed file; if that is damaged, reading will say so.
        return None


def _named(archive: zipfile.ZipFile, pattern: re.Pattern[str]) -> list[zipfile.ZipInfo]:
    members = sorted(archive.infolist(), key=lambda member: member.filename)
    return [m for m in members if pattern.fullmatch(re.split(r"[/\\]", m.filename)[-1])]


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    # zipfile unpacks the other methods without a bound on memory.
    if member.flag_bits & 1 or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
        raise FormatError("it is encrypted, or not packed with deflate; unpack it first")
    try:
        with archive.open(member) as file:
            yield from iter(partial(file.read, HEAD_BYTES), b"")
    except (*_ZIP_FAULTS, OSError):
        raise FormatError(_DAMAGED) from None


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = bytearray()
    while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    return bytes(head), chain([bytes(head)], chunks)


def _document(name: str, chunks: Iterator[bytes], attachments: Attachments | None) -> Document:
    head, chunks = _peek(chunks)
    if (encoding := json.detect_encoding(head)) == "utf-8-sig":
        chunks = chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)
    elif encoding != "utf-8":
        chunks = _as_utf8(chunks, encoding)
    return Document(name, *_peek(chunks), attachments)


def _as_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Half of a surrogate pair stays damaged, so that only its own conversation is refused."""
    try:
        for text in codecs.iterdecode(chunks, encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise FormatError(f"its {encoding.upper()} text is truncated or damaged") from None

"""A transcript to read. Whatever a message holds is shown as text, never rendered as markup.

Exporting many sessions, one at a time.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from chatledger.db.store import Store
from chatledger.errors import InvalidInputError, NotFoundError, StorageError
from chatledger.models import ContentPart, Message, ReasoningPart, Session, TextPart
from chatledger.store.methods import BaseRepository, Progress, SessionRef, operation
from chatledger.store.sessions import oldest_first, read_session
from chatledger.transfer.backups import Writer, has_state, messages_to_export
from chatledger.transfer.conversations import digest, format_named
from chatledger.transfer.data_sets import PROVIDERS, as_line, encode_request
from chatledger.transfer.history import write_history
from chatledger.transfer.sources import File, write_all, writing

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKUP = re.compile(r"[\\`*\[\]<>&#|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_YEAR_10000 = 253_402_300_800_000


def to_markdown(session: Session, messages: Iterable[Message]) -> Iterator[bytes]:
    title = session.title or session.key or f"Session {session.session_id}"
    for block in chain([f"# {_inline(title)}"], chain.from_iterable(map(_message, messages))):
        yield f"{block}\n\n".encode()


def _message(message: Message) -> Iterator[str]:
    facts = [
        message.role.capitalize(),
        message.name,
        message.model,
        _time(message.created_at),
        "summary" * message.is_summary,
        "archived" * bool(message.compacted_at),
        "error" * message.is_error,
        "unfinished" * (message.status != "complete"),
    ]
    yield "## " + " · ".join(_inline(fact) for fact in facts if fact)
    if message.reasoning:
        yield from ("Reasoning:", _fenced(message.reasoning))
    if message.text:
        yield _fenced(message.text)
    for part in message.parts:
        if not isinstance(part, TextPart | ReasoningPart):
            yield f"Attached: {_inline(_describe(part))}"
    for call in message.tool_calls:
        yield from (f"Calls {_inline(call.name)}:", _fenced(call.arguments))


def _describe(part: ContentPart) -> str:
    fields = vars(part)
    names = [
        fields.get(name, "") for name in ("filename", "url", "file_id", "mime_type", "provider")
    ]
    name = next((name for name in names if name and not name.startswith("data:")), "")
    return f"{part.type.removesuffix('_url')} {name}"


def _time(milliseconds: int) -> str:
    if not 1 < milliseconds < _YEAR_10000:
        return ""
    return f"{datetime.fromtimestamp(milliseconds // 1000, UTC):%Y-%m-%d %H:%M} UTC"


def _inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _CONTROL.sub("\ufffd", " ".join(text.split())))


def _fenced(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`{3,}", text)), default=2) + 1)
    shown = _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))
    return f"{fence}text\n{shown}\n{fence}"


FORMATS = (*PROVIDERS, "markdown", "history", "chatledger")

_Chosen = list[tuple[Store, list[int]]]


class ExportMethods(BaseRepository):
    @operation
    def export_file(
        self,
        target: File,
        *,
        format: str,
        sessions: Sequence[SessionRef] | None = None,
        include_compacted: bool = False,
        skip_truncated: bool = False,
        all_owners: bool = False,
        encrypt: bool = True,
        progress: Progress | None = None,
    ) -> int:
        """Write these `sessions`, or all of them, oldest first, and return how many were written.

        `target` is a path or a binary file; for "history", a folder. A backup ("chatledger") always
        holds compacted and deleted rows, variants and state. If the repository has keys, a backup
        is encrypted unless `encrypt` is false; no other format is. `skip_truncated` leaves out of
        JSONL the replies that ran into a token limit. `progress` gets the sessions done, and their
        total.
        """
        store = self._store
        name = format_named(format, FORMATS)
        if skip_truncated and name not in PROVIDERS:
            raise InvalidInputError("`skip_truncated` is for the JSONL of a provider's format")
        chosen = _choose(store, sessions, all_owners, include_deleted=name == "chatledger")
        if name == "history":
            if not isinstance(target, Path):
                raise InvalidInputError("target: history files need the path of a folder")
            store.blocking(_make_folder, target)
            write = partial(_write_history, target, include_compacted, all_owners)
            return _each(chosen, write, progress)
        with _opened(store, target) as file:
            if name != "chatledger":
                write = partial(_write, file, name, include_compacted, skip_truncated)
                return _each(chosen, write, progress)
            with_state = [o for o, _ in chosen if sessions is None and o.read(has_state)]
            owners = {o.owner for o, ids in chosen if ids} | {o.owner for o in with_state}
            writer = Writer(store, file, len(owners), encrypt)
            for owner in with_state:
                writer.add_owner_state(owner)
            written = _each(chosen, writer.add_session, progress)
            writer.close()
            return written


def _choose(
    store: Store, sessions: Sequence[int | str] | None, all_owners: bool, include_deleted: bool
) -> _Chosen:
    if sessions is None:
        owners = store.each_owner(all_owners)
        return [(owner, owner.read(oldest_first, include_deleted)) for owner in owners]
    if all_owners:
        raise InvalidInputError("`sessions` names one owner's sessions; omit `all_owners`")
    found = (store.read(read_session, name, include_deleted=include_deleted) for name in sessions)
    return [(store, list(dict.fromkeys(session.session_id for session in found)))]


def _each(chosen: _Chosen, write: Callable[[Store, int], bool], progress: Progress | None) -> int:
    total, done, written = sum(len(ids) for _, ids in chosen), 0, 0
    for owner, ids in chosen:
        for session_id in ids:
            with suppress(NotFoundError):  # Deleted since it was listed.
                written += write(owner, session_id)
            done += 1
            if progress:
                progress(done, total)
    return written


@contextmanager
def _opened(store: Store, target: File) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        yield store.blocking(stack.enter_context, writing(target))
        store.blocking(stack.close)


def _write(
    file: IO[bytes], name: str, archived: bool, skip_truncated: bool, store: Store, session_id: int
) -> bool:
    session = store.read(read_session, session_id)
    messages = store.read(messages_to_export, session_id, archived, media=name != "markdown")

    def write() -> bool:
        if name == "markdown":
            pieces = to_markdown(session, messages)
        elif request := encode_request(session, [*_originals(messages)], name, skip_truncated):
            pieces = as_line(request)
        else:
            return False
        write_all(file, pieces)
        return True

    return store.blocking(write)


def _originals(messages: list[Message]) -> Iterator[Message]:
    """A summary goes only if what it stands for is here: an imported one may be all there is."""
    follows_archived = False
    for message in messages:
        if not (message.is_summary and follows_archived):
            yield message
        follows_archived |= bool(message.compacted_at)


def _write_history(
    folder: Path, archived: bool, apart: bool, store: Store, session_id: int
) -> bool:
    if apart:  # Owners may share ids, and their names are no safer in a path than titles.
        folder /= f"owner-{digest(store.owner)[:16]}"
        store.blocking(_make_folder, folder)
    write_history(store, session_id, folder / f"{session_id}.json", False, archived)
    return True


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error

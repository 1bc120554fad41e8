"""Exporting sessions, one at a time: as JSONL, Markdown, History Files or a backup."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from chatledger.context import SubAgent, with_sub_agents
from chatledger.db.schema import runs
from chatledger.db.scope import Scope, in_session, now_ms
from chatledger.db.store import Store
from chatledger.errors import InvalidInputError, NotFoundError, StorageError, TransientError
from chatledger.models import ContentPart, Message, ReasoningPart, Run, Session, TextPart
from chatledger.models.messages import MediaPart
from chatledger.store.conditions import ON_LINE, UNARCHIVED, VISIBLE, of_session
from chatledger.store.ledger import ledger_owners
from chatledger.store.media import with_media
from chatledger.store.messages import read_page
from chatledger.store.methods import BaseRepository, Progress, SessionRef, operation
from chatledger.store.rows import pages
from chatledger.store.runs import select_runs, to_run, written_by
from chatledger.store.sessions import find_session, oldest_first, read_session, require_whose
from chatledger.transfer.backups import Writer, has_state
from chatledger.transfer.conversations import digest, format_named
from chatledger.transfer.data_sets import PROVIDERS, as_line, encode_request
from chatledger.transfer.history_format import HistoryFile, encode, holding_sub_agents, spelled
from chatledger.transfer.sources import File, is_at, name_of, write_all, writing

FORMATS = (*PROVIDERS, "markdown", "history", "chatledger")

_MOST_PURSUITS = 100  # How often an export follows a session from owner to owner.

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKUP = re.compile(r"[\\`*\[\]<>&#|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_YEAR_10000 = 253_402_300_800_000


class ExportMethods(BaseRepository):
    @operation
    def export_history(
        self,
        session: SessionRef,
        target: File | None = None,
        *,
        plain: bool = False,
        include_compacted: bool = True,
    ) -> HistoryFile:
        """The session's current line as a History File, also written to `target` if given.

        A file at a path gets mode 0600, and replaces the old one atomically.

        `plain` writes every documented field of version 1 and no other, with unique ids and a true
        `messageCount`. It has the visible text of each prompt and its final answer. A prompt
        without an answer is left out, since the format documents no turn without a `response`.

        Without `include_compacted`, the messages that a summary stands for are left out.
        """
        return _write_history(self._store, session, target, plain, include_compacted)

    @operation
    def export_file(
        self,
        target: File,
        *,
        format: str,
        sessions: Sequence[SessionRef] | None = None,
        include_compacted: bool = True,
        skip_truncated: bool = False,
        all_owners: bool = False,
        encrypt: bool = True,
        progress: Progress | None = None,
    ) -> int:
        """Write these `sessions`, or all of them, oldest first, and return how many were written.

        `target` is a path or a binary file; for "history", a folder. Where the database has other
        owners than "", call this on an owner's view or give `all_owners`. Without
        `include_compacted`, summaries take the place of the messages that they stand for.

        Markdown and History Files hold each sub-agent behind the call that began it. JSONL, being
        what the model was sent, has only that call and its result.

        A backup ("chatledger") always holds compacted and deleted rows, variants, runs, spend and
        state. With keys, a backup is encrypted unless `encrypt` is false; no other format is.
        `skip_truncated` leaves out of JSONL the replies that ran into a token limit. `progress`
        gets the sessions done, and their total.
        """
        store, name = self._store, format_named(format, FORMATS)
        is_backup = name == "chatledger"
        if skip_truncated and name not in PROVIDERS:
            raise InvalidInputError("`skip_truncated` is for the JSONL of a provider's format")
        if all_owners:
            store.refuse_if_owner_view()
        list_all = partial(store.read, oldest_first, all_owners, is_backup)
        if sessions is None:
            require_whose(store, all_owners)
            if is_backup and not (all_owners or store.is_owner_view):
                _refuse_other_spenders(store)
            with_state = [*filter(has_state, store.each_owner(all_owners))] if is_backup else []
            listed = list_all()
        elif all_owners:
            raise InvalidInputError("`sessions` names one owner's sessions; omit `all_owners`")
        else:
            found = (store.read(read_session, s, include_deleted=is_backup) for s in sessions)
            with_state, listed = [], [*{(s.owner, s.session_id, s.created_at): 0 for s in found}]
        write_each = partial(_write_each, store, listed, list_all, progress)
        if name == "history":
            if not isinstance(target, Path):
                raise InvalidInputError("target: history files need the path of a folder")
            store.blocking(_make_folder, target)
            return write_each(partial(_write_into, target, include_compacted, all_owners))
        with _opened(store, target) as file:
            if not is_backup:
                return write_each(partial(_write, file, name, include_compacted, skip_truncated))
            owners = {owner for owner, *_ in listed} | {other.owner for other in with_state}
            named = None if sessions is None else [session_id for _, session_id, _ in listed]
            writer = Writer(store, file, owners, encrypt, all_owners, named)
            for owner in with_state:
                writer.add_owner_state(owner)
            written = write_each(writer.add_session)
            writer.close()
            store.blocking(_refuse_emptying, target, file, written + len(with_state))
            return written


def _refuse_emptying(target: File, backup: IO[bytes], saved: int) -> None:
    """A mistyped owner or database must not replace a good backup with an empty one."""
    if saved or not isinstance(target, Path):
        return
    if target.is_file() and target.stat().st_size > backup.tell():
        raise InvalidInputError(
            f"there is no session to back up, so {name_of(target)} was not replaced;"
            " check the owner and the database, or remove the file"
        )


def _refuse_other_spenders(store: Store) -> None:
    if store.read(ledger_owners, all_owners=True) - {""}:  # Their sessions may all be purged.
        raise InvalidInputError(
            "other owners have spend here; say whose data is meant, by `all_owners` or `for_owner`"
        )


def _write_each(
    store: Store,
    listed: list[tuple[Any, ...]],
    list_all: Callable[[], list[tuple[Any, ...]]],
    progress: Progress | None,
    write: Callable[[Store, int], bool],
) -> int:
    """Write each session once. One that is gone when its turn comes may have another owner now."""
    total, written = len(listed), 0
    done: set[tuple[str, int]] = set()
    for pursuit in range(_MOST_PURSUITS):
        gone = set()
        for number, (owner, session_id, created_at) in enumerate(listed, 1):
            try:
                written += write(replace(store, owner=owner), session_id)
                done.add((owner, session_id))
            except NotFoundError:
                gone.add((session_id, created_at))
            if progress and not pursuit:
                progress(number, total)
        if not gone:
            return written
        listed = [found for found in list_all() if found[1:] in gone and found[:2] not in done]
    raise TransientError("a session kept moving between owners; export again")


@contextmanager
def _opened(store: Store, target: File) -> Iterator[IO[bytes]]:
    if store.database.dialect.single_writer and store.read(_is_the_database, target):
        raise InvalidInputError(f"{name_of(target)} is the database itself")
    with ExitStack() as stack:
        yield store.blocking(stack.enter_context, writing(target))
        store.blocking(stack.close)


def _is_the_database(scope: Scope, target: File) -> bool:
    """SQLite says which files it has open, however the host's engine came by them."""
    attached = scope.connection.exec_driver_sql("PRAGMA database_list").all()
    endings = "", "-wal", "-shm", "-journal"
    return any(is_at(target, row.file + end) for row in attached if row.file for end in endings)


def _messages(scope: Scope, session_id: int, archived: bool, media: bool) -> list[Message]:
    """The current line, a page at a time. Without `media`, parts have no `data`."""
    version = find_session(scope, session_id).version
    which = of_session(session_id), VISIBLE, ON_LINE if archived else UNARCHIVED
    messages: list[Message] = []
    for page in pages(scope, *which, locked=False, load_media=media):
        messages += (message if media else _words(scope, message) for message, _ in page)
    if find_session(scope, session_id).version == version:
        return messages
    messages.clear()  # The pages may be of different moments, which one listing is not.
    return with_media(scope, read_page(scope, session_id, None if archived else False))


def _nested(
    scope: Scope, session_id: int, messages: list[Message], media: bool
) -> list[Message | SubAgent]:
    rows = {r.run_id: r for r in select_runs(scope, in_session(runs, session_id), locked=False)}
    if not any(row.parent_id for row in rows.values()):
        return [*messages]

    def read(run: Run) -> list[Message]:
        every = pages(scope, written_by(rows[run.run_id]), VISIBLE, locked=False, load_media=media)
        return [m if media else _words(scope, m) for page in every for m, _ in page]

    return with_sub_agents(messages, [to_run(scope, row) for row in rows.values()], read)


def _words(scope: Scope, message: Message) -> Message:
    if message.role == "tool":  # Base64 within its text may be kept by reference too.
        [message] = with_media(scope, [message])
    for part in message.parts:
        if isinstance(part, MediaPart):
            part.data = ""
    return message


def _write(
    file: IO[bytes], name: str, archived: bool, skip_truncated: bool, store: Store, session_id: int
) -> bool:
    session = store.read(read_session, session_id)
    messages = store.read(_messages, session_id, archived, media=name != "markdown")
    items = store.read(_nested, session_id, messages, False) if name == "markdown" else []

    def write() -> bool:
        if name == "markdown":
            pieces = _markdown(session, items)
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
    store: Store, session: int | str, target: File | None, plain: bool, archived: bool
) -> HistoryFile:
    stored = store.read(read_session, session)
    messages = store.read(_messages, stored.session_id, archived, media=not plain)
    if not plain:
        items = store.read(_nested, stored.session_id, messages, True)
        messages = store.blocking(holding_sub_agents, items)
    document = store.blocking(encode, stored, messages, created=now_ms() // 1000, plain=plain)
    if target is not None:
        with _opened(store, target) as file:
            store.blocking(write_all, file, map(str.encode, spelled(document)))
    return document


def _write_into(folder: Path, archived: bool, apart: bool, store: Store, session_id: int) -> bool:
    if apart:  # Owners may share ids, and their names are no safer in a path than titles.
        folder /= f"owner-{digest(store.owner)[:16]}"
        store.blocking(_make_folder, folder)
    _write_history(store, session_id, folder / f"{session_id}.json", False, archived)
    return True


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error


def _markdown(session: Session, items: Iterable[Message | SubAgent]) -> Iterator[bytes]:
    """A transcript to read. Whatever a message holds is shown as text, never as markup."""
    title = session.title or session.key or f"Session {session.session_id}"
    for block in chain([f"# {_inline(title)}"], chain.from_iterable(map(_item, items))):
        yield f"{block}\n\n".encode()


def _item(item: Message | SubAgent) -> Iterator[str]:
    """A sub-agent is a quotation. Why it failed is not for whoever gets an export."""
    if isinstance(item, Message):
        yield from _blocks(item)
        return
    began = f"for {item.call.name} {item.call.id}" if item.call else ""
    facts = "Sub-agent", item.run.name, began, item.run.status
    heading = "**" + " · ".join(filter(None, map(_inline, facts))) + "**"
    text = "\n\n".join(chain([heading], chain.from_iterable(map(_item, item.items))))
    yield "> " + text.replace("\n", "\n> ")


def _blocks(message: Message) -> Iterator[str]:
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
    for url, title in dict.fromkeys((source.url, source.title) for source in message.sources):
        yield f"Source: {_inline(f'{title} {url}')}"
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

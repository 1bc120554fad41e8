"""The bytes of media: what they are called, and their way to and from the table or object store.

Media that is kept once for each owner, and the messages that use it.

A row of `media` is the lock for its bytes. Whoever adds a use holds it until the commit, and
whoever would delete the bytes takes it before looking for uses. So no reference outlives its bytes.

Serving media that is kept by reference, moving it there, and collecting what nothing uses.
"""

import hashlib
import uuid
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import exists, select

from chatledger.db.failures import RetryableError
from chatledger.db.keys import OVERHEAD, required
from chatledger.db.objects import ObjectName, Objects, is_spelled_out
from chatledger.db.schema import media, media_chunks, media_uses, messages
from chatledger.db.scope import Scope, in_session, owned
from chatledger.db.store import Store
from chatledger.errors import (
    ChatLedgerWarning,
    EncryptionError,
    InvalidInputError,
    LimitError,
    NotFoundError,
    StorageError,
    TransientError,
)
from chatledger.models import Message
from chatledger.models.media import attach, detach, references, spell, with_sizes
from chatledger.models.messages import MEDIA_ID, NOTE, Text, has_references
from chatledger.store.methods import BaseRepository, reads
from chatledger.store.sessions import current_read

CHUNK_BYTES = 1024 * 1024  # Escaped, it still fits any MariaDB or MySQL packet.
_chunks = media_chunks.c


class Blob(NamedTuple):
    """A row of `media`."""

    media_id: str
    size: int
    token: str
    in_table: bool
    key_id: str

    @property
    def stored_size(self) -> int:
        return self.size + OVERHEAD * bool(self.key_id)


def media_id_of(scope: Scope, data: bytes) -> str:
    """The same bytes have another id under each owner."""
    if keyring := scope.settings.keyring:
        return keyring.digest(scope.owner, "media", data).hex()
    digest = hashlib.sha256(scope.owner.encode() + b"\0")
    digest.update(data)
    return digest.hexdigest()


def write_bytes(scope: Scope, blob: Blob, data: bytes) -> None:
    if blob.key_id:
        data = required(scope.settings.keyring).seal(scope.owner, _purpose(blob), data, blob.key_id)
    if not blob.in_table:
        _objects(scope).put(_name(scope, blob), data)
        return
    for seq, start in enumerate(range(0, len(data), CHUNK_BYTES)):
        chunk = data[start : start + CHUNK_BYTES]
        values = {"owner": scope.owner, "media_id": blob.media_id, "seq": seq, "data": chunk}
        scope.connection.execute(media_chunks.insert(), values, execution_options=scope.options)


def read_bytes(scope: Scope, blob: Blob, *, locked: bool) -> bytes | None:
    """None if they are not there, or not whole."""
    if blob.in_table:
        query = select(_chunks.data).where(owned(media_chunks), _chunks.media_id == blob.media_id)
        data = b"".join(scope.scalars(current_read(scope, query.order_by(_chunks.seq), locked)))
    else:
        data = _objects(scope).get(_name(scope, blob)) or b""
    if len(data) != blob.stored_size:
        return None
    return (
        required(scope.settings.keyring).open(scope.owner, _purpose(blob), data)
        if blob.key_id
        else data
    )


def _purpose(blob: Blob) -> str:
    """With the id in it, whoever can write to the store cannot pass one object off as another."""
    return f"media {blob.media_id}"


def is_lost(scope: Scope, blob: Blob) -> bool:
    """Whether the object was deleted behind our back, or cut short, as by a power cut."""
    return not blob.in_table and _objects(scope).size(_name(scope, blob)) != blob.stored_size


def delete_bytes(scope: Scope, blob: Blob) -> None:
    """An object outlives the transaction, since a rollback would bring its references back.

    It is left for `purge` if the transaction is the host's, or this repository has no store.
    """
    if blob.in_table:
        scope.execute(
            media_chunks.delete().where(owned(media_chunks), _chunks.media_id == blob.media_id)
        )
    elif objects := scope.settings.objects:
        scope.after_commit.append(lambda: _delete_object(objects, _name(scope, blob)))


def _delete_object(objects: Objects, name: ObjectName) -> None:
    try:
        objects.delete(name)
    except StorageError as error:
        warnings.warn(f"unused media is left for `purge`: {error}", ChatLedgerWarning, stacklevel=1)


def _name(scope: Scope, blob: Blob) -> ObjectName:
    return ObjectName(scope.owner, blob.media_id, blob.token)


def _objects(scope: Scope) -> Objects:
    if scope.settings.objects is None:
        raise StorageError(
            "this media is in an object store; name it in `media=` or CHATLEDGER_MEDIA,"
            " or read with load_media=False"
        )
    return scope.settings.objects


_c, _u = media.c, media_uses.c
_BLOBS = select(*_c[Blob._fields]).where(owned(media)).order_by(_c.media_id)
_LOOKUP_SIZE = 1000


def with_media(scope: Scope, found: Iterable[Message], *, locked: bool = False) -> list[Message]:
    """The messages with their media. Only one that has references costs a statement."""
    found = list(found)
    hollow = [
        n
        for n, m in enumerate(found)
        if (m.parts or m.tool_calls or m.extras) and has_references(m)
    ]
    if not hollow:
        return found
    blobs = _find(scope, {r.media_id for i in hollow for r in references(found[i])}, locked=locked)

    @cache
    def spelled(media_id: str, spelling: int) -> str:
        data = _read(scope, blobs[media_id], locked) if media_id in blobs else None
        if data is None:
            raise RetryableError("a message's media was deleted while the message was being read")
        return spell(data, spelling)

    for index in hollow:
        message = found[index]
        try:
            found[index] = attach(message, spelled)
        except StorageError as error:  # After a backup or a search, nobody could tell which it was.
            where = f"message {message.message_id} of session {message.session_id}"
            error.args = (f"{where} of {scope.owner!r}: {error}",)
            raise
    return found


def with_media_if_readable(scope: Scope, message: Message) -> Message:
    """A locked message with its media, or as it is if that is lost, damaged or in another store."""
    try:
        return with_media(scope, [message], locked=True)[0]
    except TransientError:
        raise
    except (StorageError, EncryptionError):
        return message


def read_media(scope: Scope, media_id: str) -> bytes:
    for blob in _find(scope, [media_id]).values():
        if (data := _read(scope, blob, locked=False)) is not None:
            return data
    raise _no_such_media()


def _read(scope: Scope, blob: Blob, locked: bool) -> bytes | None:
    """None if the media has been deleted since `blob` was read."""
    while (data := read_bytes(scope, blob, locked=locked)) is None:
        latest = _find(scope, [blob.media_id], locked=locked).get(blob.media_id)
        if latest is None:
            return None
        if latest == blob:
            place = "database" if blob.in_table else "object store"
            raise StorageError(f"media {blob.media_id} is missing from the {place}, or cut short")
        blob = latest
    return data


def _find(scope: Scope, ids: Collection[str], *, locked: bool = False) -> dict[str, Blob]:
    wanted, found = sorted(ids), {}
    for start in range(0, len(wanted), _LOOKUP_SIZE):
        query = _BLOBS.where(_c.media_id.in_(wanted[start : start + _LOOKUP_SIZE]))
        for row in scope.execute(current_read(scope, query, locked)):
            found[row.media_id] = Blob(*row)
    return found


def _no_such_media() -> NotFoundError:
    return NotFoundError("this owner has no media with that media_id")


def _lock(scope: Scope, media_id: str) -> Blob | None:
    # A real write, so that a transaction with an older snapshot fails rather than miss a use.
    this = owned(media), _c.media_id == media_id
    if scope.execute(media.update().where(*this).values(size=_c.size)).rowcount:
        return _find(scope, [media_id], locked=True)[media_id]
    return None


def _lock_or_add(scope: Scope, blob: Blob) -> Blob:
    """The locked row with this id, which is `blob` if there was none. Waits for a rival."""
    if held := _lock(scope, blob.media_id):
        return held
    values = {"owner": scope.owner, **blob._asdict()}
    scope.execute(scope.dialect.upsert(media, "media_id").values(values))
    return _find(scope, [blob.media_id], locked=True)[blob.media_id]


def _new_blob(scope: Scope, media_id: str, size: int) -> Blob:
    keyring, in_table = scope.settings.keyring, scope.settings.objects is None
    return Blob(media_id, size, uuid.uuid4().hex, in_table, keyring.ids[0] if keyring else "")


def store_media(scope: Scope, stored: Sequence[Message], *, move: bool) -> list[Message]:
    """Record the media that numbered messages use, and return them as their rows hold them.

    With `move`, their large media is taken out first.
    """
    held: dict[str, int] = {}

    def keep(data: bytes) -> str:
        new = _new_blob(scope, media_id_of(scope, data), len(data))
        if new.media_id not in held:
            blob = _lock_or_add(scope, new)
            if blob == new or is_lost(scope, blob):
                write_bytes(scope, blob, data)
        held[new.media_id] = new.size
        return new.media_id

    rows, uses = [], []
    for message in stored:
        if has_references(message):
            hold_media(scope, message, held)
            vars(message).update(vars(with_sizes(message, held)))
        rows.append(detach(message, keep) if move else message)
        if has_references(rows[-1]):
            user = {name: vars(message)[name] for name in ("owner", "session_id", "message_id")}
            uses += [{**user, "media_id": i} for i in {r.media_id for r in references(rows[-1])}]
    if uses:
        statement = scope.dialect.upsert(media_uses)
        scope.connection.execute(statement, uses, execution_options=scope.options)
    return rows


def hold_media(scope: Scope, message: Message, held: dict[str, int]) -> None:
    """Lock the media that a message names, and refuse one that could not be read back."""
    named = [found.media_id for found in references(message)]
    for media_id in sorted(set(named) - held.keys()):
        if not (blob := _lock(scope, media_id)):
            raise _no_such_media()
        held[media_id] = blob.size
    attach(message, lambda *_: "")
    if any(found.size != held[found.media_id] for found in references(with_sizes(message, held))):
        raise InvalidInputError(f"{NOTE}: a size is wrong; leave this entry as it was read")
    if sum(held[media_id] for media_id in named) > (most := scope.settings.max_append_bytes):
        raise LimitError(
            f"a message names more than {most} bytes of media; raise `max_append_bytes` to allow it"
        )


def release_media(
    scope: Scope, session_id: int, message_ids: Sequence[int], kept: Collection[str] = ()
) -> None:
    """End these messages' uses of all but the `kept` media, and delete what nothing else uses."""
    ended = in_session(media_uses, session_id), _u.message_id.in_(message_ids)
    used = set(scope.scalars(current_read(scope, select(_u.media_id).where(*ended))))
    # The locks come first: on MariaDB, looking for uses waits for those that a rival has ended.
    blobs = [_lock(scope, media_id) for media_id in sorted(used.difference(kept))]
    scope.execute(media_uses.delete().where(*ended, _u.media_id.not_in(kept)))
    for blob in filter(None, blobs):
        uses = select(_u.message_id).where(owned(media_uses), _u.media_id == blob.media_id)
        if not scope.execute(current_read(scope, uses.limit(1))).first():
            _delete_row(scope, blob)
            delete_bytes(scope, blob)


def _delete_row(scope: Scope, blob: Blob) -> None:
    scope.execute(media.delete().where(owned(media), _c.media_id == blob.media_id))


def release_strays(scope: Scope) -> bool:
    """Release some of the media of messages that were deleted by other SQL. False if none is."""
    its_message = in_session(messages, _u.session_id), messages.c.message_id == _u.message_id
    gone = ~exists().where(*its_message, messages.c.owner == _u.owner)
    query = select(_u.session_id, _u.message_id).where(owned(media_uses), gone).distinct()
    strays = scope.execute(query.limit(100)).all()
    for session_id, message_id in strays:
        release_media(scope, session_id, [message_id])
    return bool(strays)


def unknown_objects(scope: Scope, names: Sequence[ObjectName]) -> list[ObjectName]:
    """Those that no committed row names."""
    tokens = {blob.token for blob in _find(scope, {name.media_id for name in names}).values()}
    return [name for name in names if name.token not in tokens]


def is_abandoned(scope: Scope, name: ObjectName) -> bool:
    """Whether no row will ever name this object.

    An upload follows the write of its row, so taking that row's lock waits for the uploader's
    commit or rollback. No clock is trusted.
    """
    probe = _new_blob(scope, name.media_id, 0)
    if (held := _lock_or_add(scope, probe)) == probe:
        _delete_row(scope, probe)
    return held.token != name.token


def move_out_of_table(scope: Scope) -> bool:
    """Move one medium from the table to the object store. False if there is none."""
    for media_id in scope.scalars(select(_c.media_id).where(owned(media), _c.in_table).limit(1)):
        old = _lock(scope, media_id)
        if old and old.in_table and (data := _read(scope, old, locked=True)):
            new = _new_blob(scope, media_id, old.size)._replace(key_id=old.key_id)
            this = owned(media), _c.media_id == media_id
            scope.execute(media.update().where(*this).values(token=new.token, in_table=False))
            write_bytes(scope, new, data)
            delete_bytes(scope, old)
        return True
    return False


class MediaMethods(BaseRepository):
    @reads
    def get_media(self, media_id: Text) -> bytes:
        """The bytes of a part that was read with `load_media=False`, if they are this owner's."""
        return read_media(self._scope, media_id if MEDIA_ID.fullmatch(media_id) else "")


def collect_media(store: Store, all_owners: bool = False) -> None:
    """Delete what a kill, a rollback or another program left. Without `media=`, does nothing."""
    settings = store.database.settings
    if not settings.moves_media:
        return
    # In a host's transaction, a rollback could yet bring a reference back.
    objects = None if store.joined else settings.objects
    for owner in store.each_owner(all_owners):
        while owner.write(release_strays):
            pass
        if objects and not (all_owners and is_spelled_out(owner.owner)):
            _collect_objects(store, objects, owner.owner)
    if objects and all_owners:  # Owners that have no session left are among these.
        _collect_objects(store, objects, None)


def _collect_objects(store: Store, objects: Objects, whose: str | None) -> None:
    for name, listed in groupby(objects.listed(whose), attrgetter("owner")):
        owner = replace(store, owner=name)
        while batch := list(islice(listed, 1000)):
            for unknown in owner.read(unknown_objects, batch):
                if owner.write(is_abandoned, unknown):
                    objects.delete(unknown)

"""Media that is kept once for each owner: reading it, keeping it, and deleting what is unused.

A row of `media` is the lock for its bytes. Whoever adds a use holds it until the commit, and
whoever would delete the bytes takes it before looking for uses. So no reference outlives its bytes.
These locks are taken in the order of their ids, after the session's.

An object is deleted only after the commit that deleted its row, since a rollback would bring the
references back, and only if it is this database's own (see `claims`).

Until a message takes it, an upload has a use of its own, in no session, with its time for an id.
"""

import hashlib
import uuid
import warnings
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import groupby, islice
from math import inf
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import exists, func, select

from chatledger.db.failures import RetryableError
from chatledger.db.keys import OVERHEAD, required
from chatledger.db.objects import ObjectName, Objects, folder_of, owner_of
from chatledger.db.schema import media, media_chunks, media_uses, messages
from chatledger.db.scope import Detour, Scope, in_chunks, in_session, now_ms, owned, sealer_of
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
from chatledger.models import ContentPart, Message
from chatledger.models.media import SHORTEST, attach, detach, references, spell, with_sizes
from chatledger.models.messages import MEDIA_ID, NOTE, MediaPart, has_references
from chatledger.store.claims import Claims, add_claims, mark_of, read_claims
from chatledger.store.conditions import Condition, of_session
from chatledger.store.methods import BaseRepository, operation
from chatledger.store.sessions import current_read

CHUNK_BYTES = 1024 * 1024  # Escaped, it still fits any MariaDB or MySQL packet.
UPLOAD_LIFE_MS = 24 * 3600 * 1000
_LOOKUP_SIZE = 1000
_c, _u, _chunks = media.c, media_uses.c, media_chunks.c
_UPLOADS = in_session(media_uses, 0)


class MediaMethods(BaseRepository):
    @operation
    def claim_media(self, *, dry_run: bool = False) -> int:
        """Confirm that no other database uses the object store, so this one may delete from it.

        A database deletes only the objects that it uploaded. This makes all that are now in the
        store its own, as after a move to another host, and returns how many were not. It deletes
        nothing, but the next `purge` deletes those that this database does not use.
        """
        store = self._store
        store.refuse_if_owner_view()
        if not (objects := store.database.settings.objects):
            raise InvalidInputError("name the object store, with `media=` or CHATLEDGER_MEDIA")
        claims, marks, count = store.read(read_claims), set(), 0
        for name in objects.listed(None):
            marks.add(mark_of(name.token))
            count += not claims.cover(name.token)
        if marks and not dry_run:
            store.write(add_claims, claims, marks)
        return count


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

    @property
    def purpose(self) -> str:
        """Sealed with this, one object cannot be passed off as another."""
        return f"media {self.media_id}"

    def name(self, owner: str) -> ObjectName:
        return ObjectName(folder_of(owner), self.media_id, self.token)


_BLOBS = select(*_c[Blob._fields]).where(owned(media)).order_by(_c.media_id)


def _find(scope: Scope, ids: Collection[str], *, locked: bool = False) -> dict[str, Blob]:
    query = current_read(scope, _BLOBS, locked)
    found = (scope.execute(query.where(_c.media_id.in_(some))) for some in in_chunks(sorted(ids)))
    return {row.media_id: Blob(*row) for rows in found for row in rows}


def _no_such_media() -> NotFoundError:
    return NotFoundError("this owner has no media with that media_id")


def _objects(scope: Scope) -> Objects:
    if scope.settings.objects is None:
        raise StorageError(
            "this media is in an object store; name it in `media=` or CHATLEDGER_MEDIA,"
            " or read with load_media=False"
        )
    return scope.settings.objects


# Reading


def read_media(scope: Scope, media_id: str) -> bytes:
    for blob in _to_read(scope, [media_id] if MEDIA_ID.fullmatch(media_id) else []).values():
        if (data := _read(scope, blob, locked=False)) is not None:
            return data
    raise _no_such_media()


def find_user(scope: Scope, media_id: str) -> tuple[int, int, str]:
    """The session and id of a message that uses this media, or 0 and its upload's MIME type."""
    query = select(*_u["session_id", "message_id", "mime_type"]).where(owned(media_uses))
    for use in scope.execute(query.where(_u.media_id == media_id).limit(1)):
        return use.session_id, use.message_id, sealer_of(scope).read_text(use.mime_type or "")
    return 0, 0, ""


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
    blobs = _to_read(scope, {r.media_id for i in hollow for r in references(found[i])}, locked)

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


def _to_read(scope: Scope, ids: Collection[str], locked: bool = False) -> dict[str, Blob]:
    """These rows. An operation's first downloads are made by a detour, and any others in place."""
    blobs, objects = _find(scope, ids, locked=locked), scope.settings.objects
    if objects and scope.fetched == {} and (far := [b for b in blobs.values() if not b.in_table]):
        raise Detour(partial(_download, objects, scope.owner, far))
    return blobs


def _download(objects: Objects, owner: str, blobs: Sequence[Blob]) -> dict[Blob, object]:
    """A failure is kept for the operation, which may go on without the bytes."""
    try:
        return {blob: objects.get(blob.name(owner), blob.stored_size) for blob in blobs}
    except StorageError as error:
        return dict.fromkeys(blobs, error)


def _read(scope: Scope, blob: Blob, locked: bool) -> bytes | None:
    """None if the media has been deleted since `blob` was read."""
    while (data := _read_bytes(scope, blob, locked)) is None:
        latest = _find(scope, [blob.media_id], locked=locked).get(blob.media_id)
        if latest is None:
            return None
        if latest == blob:
            place = "database" if blob.in_table else "object store that `media=` names"
            raise StorageError(f"media {blob.media_id} is missing from the {place}, or cut short")
        blob = latest
    return data


def _read_bytes(scope: Scope, blob: Blob, locked: bool) -> bytes | None:
    """None if they are not there, or not whole."""
    if blob.in_table:
        query = select(_chunks.data).where(owned(media_chunks), _chunks.media_id == blob.media_id)
        data = b"".join(scope.scalars(current_read(scope, query.order_by(_chunks.seq), locked)))
    elif not scope.fetched or blob not in scope.fetched:
        data = _objects(scope).get(blob.name(scope.owner), blob.stored_size) or b""
    elif isinstance(data := scope.fetched[blob] or b"", StorageError):
        raise type(data)(*data.args)
    if len(data) != blob.stored_size:
        return None
    if not blob.key_id:
        return data
    return required(scope.settings.keyring).open(scope.owner, blob.purpose, data)


# Keeping


def store_media(
    scope: Scope,
    stored: Sequence[Message],
    *,
    move: bool,
    also: Collection[str] = (),
    uploads: Sequence[Collection[int]] = (),
) -> list[Message]:
    """Record the media that numbered messages use, and return them as their rows hold them.

    With `move`, their large media is taken out first. So are, of any size, the parts whose indexes
    `uploads` gives for each message. The media in `also` is locked along with it.
    """
    given: dict[str, bytes] = {}

    def keep(data: bytes) -> str:
        given[media_id := _media_id(scope, data)] = data
        return media_id

    rows = [detach(message, keep) for message in stored] if move else list(stored)
    for n, indexes in enumerate(uploads):
        parts = [_named(p, keep) if i in indexes else p for i, p in enumerate(rows[n].parts)]
        rows[n] = rows[n].model_copy(update={"parts": parts})
    used = {n: {r.media_id for r in references(m)} for n, m in enumerate(rows) if has_references(m)}
    claims = _claims_to_upload(scope) if given else None
    sizes = {}
    for media_id in sorted(set(also).union(*used.values())):
        if media_id in given:
            _keep(scope, claims, media_id, given[media_id])
            sizes[media_id] = len(given[media_id])
        elif blob := _lock(scope, media_id):
            sizes[media_id] = blob.size
    uses = []
    for index, media_ids in used.items():
        if has_references(message := stored[index]):
            _check_references(scope, message, sizes)
            vars(message).update(vars(with_sizes(message, sizes)))
            rows[index] = with_sizes(rows[index], sizes)
        user = {name: vars(message)[name] for name in ("owner", "session_id", "message_id")}
        uses += [{**user, "media_id": media_id} for media_id in media_ids]
    if uses:
        scope.execute_each(scope.dialect.upsert(media_uses), uses)
    # From now on an upload goes with its message. A copy or an edit of an older one leaves it be.
    if taken := {i for n, ids in used.items() if not rows[n].inherited for i in ids} - set(also):
        _end_uploads(scope, taken)
    return rows


def _named(part: ContentPart, keep: Callable[[bytes], str]) -> ContentPart:
    """The part with a `media_id` for its `data`, if that gives the very same text back."""
    text = part.data if isinstance(part, MediaPart) else ""
    with suppress(ValueError):
        if text and spell(data := b64decode(text), 0) == text:
            return part.model_copy(update={"data": "", "media_id": keep(data), "size": len(data)})
    return part


def uploads_in(scope: Scope, message: Message) -> list[int]:
    """The indexes of the parts that have a `media_id`, and would get none if given as base64."""
    least = SHORTEST if scope.settings.moves_media else inf
    return [
        index
        for index, part in enumerate(message.parts)
        if isinstance(part, MediaPart) and part.media_id and part.size * 4 // 3 < least
    ]


def keep_upload(scope: Scope, data: bytes, mime_type: str) -> str:
    _keep(scope, _claims_to_upload(scope), media_id := _media_id(scope, data), data)
    _end_uploads(scope, [media_id])
    use = {"owner": scope.owner, "session_id": 0, "message_id": now_ms(), "media_id": media_id}
    scope.execute(
        scope.dialect.upsert(media_uses), **use, mime_type=sealer_of(scope).write_text(mime_type)
    )
    return media_id


def _end_uploads(scope: Scope, ids: Collection[str]) -> None:
    """Of locked media. Looking first spares MariaDB a lock on the gap that all uploads share."""
    waiting = select(_u.message_id, _u.media_id).where(_UPLOADS)
    for since, media_id in scope.execute(waiting.where(_u.media_id.in_(ids))).all():
        this = _UPLOADS, _u.message_id == since, _u.media_id == media_id
        scope.execute(media_uses.delete().where(*this))


def reseal_uploads(store: Store, key_id: str) -> int:
    """Bring the uploads that wait to the first key. They keep their ids, which a page may hold."""
    waiting = store.read(Scope.scalars, select(_u.media_id).where(_UPLOADS))
    return sum(store.write(_reseal_upload, media_id, key_id) for media_id in waiting)


def _reseal_upload(scope: Scope, media_id: str, key_id: str) -> bool:
    old, sealer, this = _lock(scope, media_id), sealer_of(scope), _u.media_id == media_id
    stated = scope.scalars(current_read(scope, select(_u.mime_type).where(_UPLOADS, this)))
    if not (old and stated) or old.key_id == key_id:
        return False
    data = _read(scope, old, locked=True) or b""
    _delete_chunks(scope, old)
    claims = None if old.in_table else read_claims(scope)
    _write_again(scope, old._replace(key_id=key_id), claims, data)
    delete_later(scope, [old])
    mime_type = sealer.write_text(sealer.read_text(stated[0]))
    scope.execute(media_uses.update().where(_UPLOADS, this).values(mime_type=mime_type))
    return True


def _claims_to_upload(scope: Scope) -> Claims | None:
    """None if media goes to the table."""
    if not (objects := scope.settings.objects):
        return None
    if objects.is_down and scope.fetched == {}:
        raise Detour(partial(_wait_for_answer, objects))
    return read_claims(scope)


def _wait_for_answer(objects: Objects) -> dict[str, bool]:
    """An upload must hold its locks. So during an outage, only the first waits with them."""
    try:
        objects.size(ObjectName(folder_of(""), "none", "none"))
    except StorageError:
        if objects.is_down:
            raise
    return {"answered": True}


def replace_media(scope: Scope, message: Message) -> Message:
    """`store_media` for a message that has changed. It lets go of what that no longer uses."""
    before = _used_by(scope, message.session_id, _u.message_id == message.message_id)
    # It comes with its media loaded. Under a new key, only their sizes tell which were uploads.
    sizes = {blob.size for blob in _find(scope, before, locked=True).values()}
    given = ((i, part.data) for i, part in enumerate(message.parts) if isinstance(part, MediaPart))
    uploads = [i for i, data in given if len(data.rstrip("=")) * 3 // 4 in sizes]
    [hollow] = store_media(scope, [message], move=True, also=before, uploads=[uploads])
    kept = {found.media_id for found in references(hollow)}
    delete_later(scope, release_media(scope, message.session_id, [message.message_id], kept))
    return hollow


def hold_media(scope: Scope, message: Message) -> None:
    """Lock the media that a message names, and refuse one that could not be read back."""
    blobs = _lock_all(scope, {found.media_id for found in references(message)})
    _check_references(scope, message, {blob.media_id: blob.size for blob in blobs})


def lock_media(scope: Scope, session_id: int) -> None:
    """Lock all of a locked session's media, ahead of work that meets it in another order."""
    if _with_media(scope, session_id):
        _lock_all(scope, _used_by(scope, session_id))


def move_out_of_table(scope: Scope) -> bool:
    """Move one medium from the table to the object store. False if there is none."""
    for media_id in scope.scalars(select(_c.media_id).where(owned(media), _c.in_table).limit(1)):
        old = _lock(scope, media_id)
        if old and old.in_table and (data := _read(scope, old, locked=True)):
            _write_again(scope, old, read_claims(scope), data)
            _delete_chunks(scope, old)
        return True
    return False


def _media_id(scope: Scope, data: bytes) -> str:
    """The same bytes have another id under each owner."""
    if keyring := scope.settings.keyring:
        return keyring.digest(scope.owner, "media", data).hex()
    digest = hashlib.sha256(scope.owner.encode() + b"\0")
    digest.update(data)
    return digest.hexdigest()


def _keep(scope: Scope, claims: Claims | None, media_id: str, data: bytes) -> None:
    """Lock the media, and write its bytes unless they are there. With `claims`, to the store."""
    keyring, token = scope.settings.keyring, claims.new_token() if claims else uuid.uuid4().hex
    new = Blob(media_id, len(data), token, not claims, keyring.ids[0] if keyring else "")
    if (held := _lock_or_add(scope, new)) == new:
        _write_bytes(scope, new, data)
    elif not held.in_table:
        # It may have been deleted behind our back. Another database's may yet be.
        objects = _objects(scope)
        if claims and not claims.cover(held.token):
            _write_again(scope, held, claims, data)
        elif claims and (size := objects.size(held.name(scope.owner))) != held.stored_size:
            _write_again(scope, held, claims, data)
            delete_later(scope, [] if size is None else [held])


def _write_again(scope: Scope, blob: Blob, claims: Claims | None, data: bytes) -> None:
    """With `claims`, as a new object."""
    new = blob._replace(token=claims.new_token(), in_table=False) if claims else blob
    values = {"token": new.token, "in_table": new.in_table, "key_id": new.key_id}
    scope.execute(media.update().where(_is(new.media_id)).values(values))
    _write_bytes(scope, new, data)


def _write_bytes(scope: Scope, blob: Blob, data: bytes) -> None:
    if blob.key_id:
        data = required(scope.settings.keyring).seal(scope.owner, blob.purpose, data, blob.key_id)
    if not blob.in_table:
        if scope.fetched is not None:
            scope.fetched["uploaded"] = True  # No detour now: its rollback would strand the object.
        _objects(scope).put(blob.name(scope.owner), data)
        return
    for seq, start in enumerate(range(0, len(data), CHUNK_BYTES)):
        chunk = data[start : start + CHUNK_BYTES]
        values = {"owner": scope.owner, "media_id": blob.media_id, "seq": seq, "data": chunk}
        scope.execute(media_chunks.insert(), **values)


def _check_references(scope: Scope, message: Message, sizes: dict[str, int]) -> None:
    named = [found.media_id for found in references(message)]
    if not sizes.keys() >= set(named):
        raise _no_such_media()
    attach(message, lambda *_: "")
    if any(found.size != sizes[found.media_id] for found in references(with_sizes(message, sizes))):
        raise InvalidInputError(f"{NOTE}: a size is wrong; leave this entry as it was read")
    if sum(sizes[media_id] for media_id in named) > (most := scope.settings.max_append_bytes):
        raise LimitError(
            f"a message names more than {most} bytes of media; raise `max_append_bytes` to allow it"
        )


def _is(media_id: str) -> Condition:
    return owned(media) & (_c.media_id == media_id)


def _lock(scope: Scope, media_id: str) -> Blob | None:
    # A real write, so that a transaction with an older snapshot fails rather than miss a use.
    if scope.execute(media.update().where(_is(media_id)).values(size=_c.size)).rowcount:
        return _find(scope, [media_id], locked=True)[media_id]
    return None


def _lock_all(scope: Scope, ids: Iterable[str]) -> list[Blob]:
    return [blob for media_id in sorted(ids) if (blob := _lock(scope, media_id))]


def _lock_or_add(scope: Scope, blob: Blob) -> Blob:
    """The locked row with this id, which is `blob` if there was none. Waits for a rival."""
    if held := _lock(scope, blob.media_id):
        return held
    values = {"owner": scope.owner, **blob._asdict()}
    scope.execute(scope.dialect.upsert(media, "media_id").values(values))
    return _find(scope, [blob.media_id], locked=True)[blob.media_id]


def _used_by(scope: Scope, session_id: int, *which: Condition) -> set[str]:
    query = select(_u.media_id).where(in_session(media_uses, session_id), *which)
    return set(scope.scalars(current_read(scope, query)))


def _with_media(scope: Scope, session_id: int, *which: Condition) -> set[int]:
    """Which messages have media. Asking their rows spares a host without media its tables."""
    holds = of_session(session_id), messages.c.media_bytes > 0
    return set(scope.scalars(select(messages.c.message_id).where(*holds, *which)))


# Deleting

_NOT_OURS = (
    "they are not known to be this database's own. If no other database uses the store, confirm"
    " that with `claim_media()` or `chatledger claim-media`, and then purge"
)
_NOT_NAMED = "no object store is named. Purge with `media=` or CHATLEDGER_MEDIA"
_NOT_THERE = (
    "the store that `media=` or CHATLEDGER_MEDIA names does not have them. Unless they were deleted"
    " by other means, purge with the store that does"
)
_NOT_COMMITTED = "the transaction may yet be rolled back. Purge after its commit"


def release_media(
    scope: Scope, session_id: int, message_ids: Sequence[int], kept: Collection[str] = ()
) -> list[Blob]:
    """End these messages' uses of all but the `kept` media, and delete what nothing else uses.

    Returns that, whose objects are still to be deleted.
    """
    named = _u.message_id.in_(message_ids)
    # The locks come first: on MariaDB, looking for uses waits for those that a rival has ended.
    blobs, unused = _lock_all(scope, _used_by(scope, session_id, named).difference(kept)), []
    ended = in_session(media_uses, session_id), named, _u.media_id.not_in(kept)
    scope.execute(media_uses.delete().where(*ended))
    for blob in blobs:
        uses = select(_u.message_id).where(owned(media_uses), _u.media_id == blob.media_id)
        if not scope.execute(current_read(scope, uses.limit(1))).first():
            scope.execute(media.delete().where(_is(blob.media_id)))
            _delete_chunks(scope, blob)
            unused.append(blob)
    return unused


def _delete_chunks(scope: Scope, blob: Blob) -> None:
    if blob.in_table:
        these = owned(media_chunks), _chunks.media_id == blob.media_id
        scope.execute(media_chunks.delete().where(*these))


def delete_later(scope: Scope, unused: Sequence[Blob]) -> None:
    """Delete objects after the commit. If that is the host's, they are left for a purge."""
    if all(blob.in_table for blob in unused):
        return
    objects = scope.settings.objects
    deleter = Deleter(objects, read_claims(scope) if objects else None)
    scope.after_commit += [partial(deleter.delete, scope.owner, unused), deleter.warn]


@dataclass
class Deleter:
    """Deletes objects that no row names, and keeps count. All deletes of objects pass here."""

    objects: Objects | None
    claims: Claims | None
    dry_run: bool = False
    obstacle: str = ""  # Why no object can be deleted.
    deleted: int = 0
    left: dict[ObjectName, str] = field(default_factory=dict)  # Each with its reason.

    def delete(self, owner: str, unused: Iterable[Blob]) -> None:
        for blob in unused:
            if blob.in_table:
                self.deleted += 1
            else:
                self.delete_object(blob.name(owner))

    def delete_object(self, name: ObjectName, *, was_listed: bool = False) -> None:
        if not (self.objects and self.claims):
            self.left[name] = _NOT_NAMED
        elif not self.claims.cover(name.token):
            self.left[name] = _NOT_OURS
        elif self.obstacle:
            self.left[name] = self.obstacle
        else:
            try:
                # A store says nothing of a delete that finds nothing, as in the wrong folder.
                if not was_listed and self.objects.size(name) is None:
                    self.left[name] = _NOT_THERE
                    return
                if not self.dry_run:
                    self.objects.delete(name)
                self.deleted += 1
            except StorageError as error:
                self.left[name] = self.obstacle = f"{error}. Purge again"

    def complaint(self) -> str:
        reasons = "; ".join(dict.fromkeys(self.left.values()))
        count = len(self.left)
        return reasons and f"unused media files stay in the object store ({count}): {reasons}"

    def warn(self) -> None:
        if self.left and not self.dry_run:
            warnings.warn(self.complaint(), ChatLedgerWarning, stacklevel=1)


_IS_STRAY = ~exists().where(
    in_session(messages, _u.session_id),
    messages.c.message_id == _u.message_id,
    messages.c.owner == _u.owner,
)


@dataclass
class Collector:
    """The media of one purge, erasure or key rotation: what it frees, and what it finds unused."""

    store: Store
    dry_run: bool = False
    spares_uploads: bool = True  # Those that have not yet had their day.
    _ended: Counter[str] = field(default_factory=Counter)  # A dry run's uses of one owner's media.

    @cached_property
    def deleter(self) -> Deleter:
        objects = self.store.database.settings.objects
        claims = self.store.read(read_claims) if objects else None
        return Deleter(objects, claims, self.dry_run, _NOT_COMMITTED if self.store.joined else "")

    def rehearse(self, owner: Store, session_id: int, *which: Condition) -> None:
        """In a dry run, note the uses that would end with these messages."""
        if ids := owner.read(_with_media, session_id, *which):
            query = select(_u.message_id, _u.media_id).where(in_session(media_uses, session_id))
            uses = owner.read(lambda scope: scope.execute(query).all())
            self._ended.update(media_id for message_id, media_id in uses if message_id in ids)

    def owners(self, all_owners: bool) -> Iterator[Store]:
        """Each owner, whose unused media is collected once the caller is done with them."""
        for owner in self.store.each_owner(all_owners):
            yield owner
            self._release_strays(owner)
            self.count_rehearsed(owner)
            if not all_owners or owner_of(folder_of(owner.owner)) is None:
                self._sweep(owner.owner)
        if all_owners:  # Owners that have no session left are among these.
            self._sweep(None)

    def count_rehearsed(self, owner: Store) -> None:
        if self._ended:
            self.deleter.delete(owner.owner, owner.read(_used_only_by, self._ended))
            self._ended.clear()

    def _release_strays(self, owner: Store) -> None:
        """End the uses of uploads that no message took, and of messages that other SQL deleted."""
        strays = select(*_u["session_id", "message_id", "media_id"]).where(owned(media_uses))
        strays = strays.where(_IS_STRAY if owner.database.settings.moves_media else _UPLOADS)
        if self.spares_uploads:
            strays = strays.where((_u.session_id > 0) | (_u.message_id < now_ms() - UPLOAD_LIFE_MS))
        found = owner.read(lambda scope: scope.execute(strays).all())
        for session_id, message_id, media_id in found:
            if self.dry_run:
                self._ended[media_id] += 1
            else:
                self.deleter.delete(
                    owner.owner, owner.write(_release_stray, session_id, message_id)
                )

    def _sweep(self, owner: str | None) -> None:
        """Delete the objects that a kill or a rollback left, of one owner or of all."""
        objects, claims = self.deleter.objects, self.deleter.claims
        if not (objects and claims) or self.store.joined:
            return
        marks = set(claims.claimed)
        names = objects.listed(None if owner is None else folder_of(owner))
        for folder, listed in groupby(names, attrgetter("folder")):
            if (whose := owner_of(folder) if owner is None else owner) is None:
                continue
            while batch := list(islice(listed, _LOOKUP_SIZE)):
                self._delete_unknown(replace(self.store, owner=whose), claims, batch)
                marks.update(mark_of(name.token) for name in batch if claims.cover(name.token))
        # What was uploaded or claimed by another address is known only while this server runs.
        if (marks := marks - {claims.address}) and not self.dry_run:
            self.store.write(add_claims, claims, marks)

    def _delete_unknown(self, owner: Store, claims: Claims, names: Sequence[ObjectName]) -> None:
        known = {b.token for b in owner.read(_find, {name.media_id for name in names}).values()}
        for name in names:
            if name.token not in known and (
                self.dry_run or not claims.cover(name.token) or owner.write(_is_abandoned, name)
            ):
                self.deleter.delete_object(name, was_listed=True)


def _release_stray(scope: Scope, session_id: int, message_id: int) -> list[Blob]:
    """Unless the message is back by now, as from a backup."""
    scope.dialect.join(scope.connection)
    _lock_all(scope, _used_by(scope, session_id, _u.message_id == message_id))
    is_back = _with_media(scope, session_id, messages.c.message_id == message_id)
    return [] if is_back else release_media(scope, session_id, [message_id])


def _used_only_by(scope: Scope, uses: Counter[str]) -> list[Blob]:
    """The media that has no more than so many uses."""
    counted = select(func.count()).where(owned(media_uses))
    return [
        blob
        for media_id, blob in _find(scope, uses).items()
        if scope.scalars(counted.where(_u.media_id == media_id))[0] <= uses[media_id]
    ]


def _is_abandoned(scope: Scope, name: ObjectName) -> bool:
    """Whether no row will ever name this object.

    An upload follows the write of its row, so taking that row's lock waits for the uploader's
    commit or rollback. No clock is trusted.
    """
    probe = Blob(name.media_id, 0, uuid.uuid4().hex, False, "")
    if (held := _lock_or_add(scope, probe)) == probe:
        scope.execute(media.delete().where(_is(name.media_id)))
    return held.token != name.token


def collect_media(store: Store, all_owners: bool = False) -> None:
    """Delete what a kill, a rollback or another program left."""
    collector = Collector(store)
    for _ in collector.owners(all_owners):
        pass
    collector.deleter.warn()

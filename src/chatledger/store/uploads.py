"""Files on their way from and to a browser: an upload ahead of its message, and one to serve."""

import re
from typing import Annotated

from pydantic import Field, StrictBytes

from chatledger.db.scope import Scope, refuse_without_keys
from chatledger.formats.shared.media import inline
from chatledger.models import AudioPart, FilePart, ImagePart, Media
from chatledger.models.encoded import bare_type, parse_data_url, shown_type
from chatledger.models.media import references_in, spell
from chatledger.models.messages import Text
from chatledger.store.media import find_user, keep_upload, read_media
from chatledger.store.methods import BaseRepository, reads, writes
from chatledger.store.rows import fetch_by_name

_MIME_TYPE = re.compile(r"[A-Za-z0-9!#$&^_.+-]+/[A-Za-z0-9!#$&^_.+-]+( *;[ -~]*)?")
MimeType = Annotated[str, Field(strict=True, max_length=255, pattern=f"^{_MIME_TYPE.pattern}$")]


class UploadMethods(BaseRepository):
    @writes
    def put_media(
        self,
        data: Annotated[StrictBytes, Field(min_length=1)],
        mime_type: MimeType,
        *,
        filename: Text = "",
    ) -> ImagePart | AudioPart | FilePart:
        """Keep an upload, and return the part by which this owner's messages can name it.

        It goes where `media=` says, or else into the database. If no message has taken it after a
        day, `purge` deletes it. Until then it is in no backup, and keeps its id through
        `reencrypt`. Only a `FilePart` has the `filename`.
        """
        scope = self._scope
        scope.settings.check_bytes(len(data), "this upload")
        if not scope.settings.keyring:
            refuse_without_keys(scope)
        kind, semicolon, options = mime_type.partition(";")
        part = inline("", bare_type(kind) + semicolon + options)
        part.media_id, part.size = keep_upload(scope, data, part.mime_type), len(data)
        if isinstance(part, FilePart):
            part.filename = filename
        return part

    @reads
    def get_media(self, media_id: Text) -> Media:
        """The bytes that a part's `media_id` names, if they are this owner's.

        Their `mime_type` is the one that their upload or a message gave them, and fits in a header.
        """
        media = Media(read_media(self._scope, media_id))
        if _MIME_TYPE.fullmatch(stated := _stated_type(self._scope, media_id)):
            media.mime_type = stated
        elif (shown := shown_type(spell(media[:12], 0))) and media[8:12] != b"WAVE":
            media.mime_type = shown
        return media


def _stated_type(scope: Scope, media_id: str) -> str:
    session_id, message_id, of_upload = find_user(scope, media_id)
    if not session_id:
        return of_upload
    found = fetch_by_name(scope, session_id, [message_id], locked=False, load_media=False)
    for part in (part for message in found.values() for part in message.parts):
        if any(named.media_id == media_id for named in references_in(part)):
            return vars(part).get("mime_type") or parse_data_url(vars(part).get("url", ""))[0]
    return ""

"""Encrypting values with AES-GCM, under a key that HKDF derives for each owner and purpose.

A sealed value is the format's version (1 byte), the id of the key (8), a random nonce (12), and the
ciphertext with its tag. The first two are ASCII, and are authenticated with the rest.

No plain value looks like one. In a text column it starts with `ESCAPE` and a letter, which escaping
never gives. In a JSON column it is a string, where we keep only lists and objects. A long text has
its start sealed once more ahead of it, up to a full stop, so a preview need not read the whole.
"""

import binascii
import hmac
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from chatledger.db.schema import ESCAPE, escape, unescape
from chatledger.errors import EncryptionError, InvalidInputError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM


KEY_BYTES = 32
HEADER_BYTES = 9
_VERSION = b"1"
_NONCE_BYTES = 12
_BODY = HEADER_BYTES + _NONCE_BYTES
OVERHEAD = _BODY + 16
# Three times as quick as binascii's, which would be half the cost of opening a message.
_from_base64 = TypeAdapter(bytes, config={"val_json_bytes": "base64"}).validator.validate_python
_DAMAGED = "an encrypted value is damaged, or was copied from another owner"


def _derive(key: bytes, *context: str) -> bytes:
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    info = "\0".join(("chatledger", *context)).encode()  # No owner holds a NUL.
    return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=info).derive(key)


class Keyring:
    """Seals and hashes with the first of its keys unless another is named, and opens with any."""

    registered = False  # Whether the database is known to list the first key.

    def __init__(self, keys: Sequence[bytes]) -> None:
        sound = isinstance(keys, list | tuple) and keys
        if not sound or not all(isinstance(key, bytes) and len(key) == KEY_BYTES for key in keys):
            raise InvalidInputError(f"keys: expected a list of keys, each of {KEY_BYTES} bytes")
        try:
            from cryptography.exceptions import InvalidTag
        except ImportError:
            raise InvalidInputError("`keys` needs chatledger's extra `encryption`") from None
        self._faults = InvalidTag, ValueError
        self._keys = {_derive(key, "id")[:4].hex(): key for key in keys}
        self.ids = list(self._keys)
        self.header = _VERSION + self.ids[0].encode()
        self._cipher = lru_cache(1024)(self._new_cipher)
        self._hash_key = lru_cache(1024)(self._new_hash_key)

    def seal(self, owner: str, purpose: str, plain: bytes, key_id: str = "") -> bytes:
        header = _VERSION + key_id.encode() if key_id else self.header
        nonce, cipher = os.urandom(_NONCE_BYTES), self._cipher(header, owner, purpose)
        return header + nonce + cipher.encrypt(nonce, plain, header)

    def open(self, owner: str, purpose: str, sealed: bytes) -> bytes:
        header, nonce = sealed[:HEADER_BYTES], sealed[HEADER_BYTES:_BODY]
        try:
            return self._cipher(header, owner, purpose).decrypt(nonce, sealed[_BODY:], header)
        except self._faults:
            raise EncryptionError(_DAMAGED) from None

    def seal_as_text(self, owner: str, purpose: str, plain: bytes) -> str:
        """As `seal`, with all after the key's id in base64."""
        body = self.seal(owner, purpose, plain)[HEADER_BYTES:]
        return (self.header + binascii.b2a_base64(body, newline=False)).decode()

    def open_text(self, owner: str, purpose: str, text: str, start: int = 0) -> bytes:
        """What is sealed in `text` from `start` on. Every message that is read passes here."""
        end = start + HEADER_BYTES
        header = text[start:end].encode()
        try:
            cipher, body = self._cipher(header, owner, purpose), _from_base64(text[end:])
            return cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], header)
        except self._faults:
            raise EncryptionError(_DAMAGED) from None

    def digest(self, owner: str, purpose: str, data: bytes, key_id: str = "") -> bytes:
        """A keyed hash."""
        return hmac.digest(self._hash_key(key_id or self.ids[0], owner, purpose), data, "sha256")

    def _new_cipher(self, header: bytes, owner: str, purpose: str) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key_id = header[1:].decode("ascii", "replace")
        if not header.startswith(_VERSION) or not re.fullmatch("[0-9a-f]{8}", key_id):
            raise EncryptionError("an encrypted value is damaged, or needs a later chatledger")
        if key_id not in self._keys:
            raise EncryptionError(
                f"a value was encrypted with the key {key_id}, which is not in `keys`"
            )
        return AESGCM(_derive(self._keys[key_id], "seal", purpose, owner))

    def _new_hash_key(self, key_id: str, owner: str, purpose: str) -> bytes:
        return _derive(self._keys[key_id], "hash", purpose, owner)


def required(keyring: Keyring | None) -> Keyring:
    """The keyring for something that was found encrypted."""
    if keyring is None:
        raise EncryptionError("the data is encrypted; give `keys`")
    return keyring


SEALED = ESCAPE + "E"
SEALED_SPEECH = ESCAPE + "T"  # A batch of deltas that has visible text.
HEAD_BYTES = 1220  # Enough for a preview's 200 characters, even as JSON's escapes.
SEALED_HEAD = 1700  # The most characters that a sealed head takes.
_PLAIN_STARTS = ESCAPE + "0", ESCAPE * 2


def is_sealed(stored: str) -> bool:
    return stored.startswith(ESCAPE) and not stored.startswith(_PLAIN_STARTS)


class Sealer(NamedTuple):
    """One owner's values to and from their columns. Without a keyring, it writes them plain."""

    keyring: Keyring | None
    owner: str

    def write_text(self, text: str, head: str | None = None, start: str = SEALED) -> str:
        """`head` is what a preview should show; by default, none reads this value."""
        if not self.keyring or not (text or head):
            return escape(text)
        plain = text.encode()
        sealed = self.keyring.seal_as_text(self.owner, "text", plain)
        if head is None or (head is text and len(plain) <= HEAD_BYTES):
            return start + sealed
        shown = head[:HEAD_BYTES].encode()[:HEAD_BYTES]
        return f"{start}{self.keyring.seal_as_text(self.owner, 'head', shown)}.{sealed}"

    def read_text(self, stored: str) -> str:
        if not stored.startswith(SEALED) and not is_sealed(stored):
            return unescape(stored)
        start = stored.find(".", 0, SEALED_HEAD) + 1 or len(SEALED)
        keyring = self.keyring or required(None)
        return keyring.open_text(self.owner, "text", stored, start).decode()

    def read_head(self, stored: str) -> str:
        """The start of a text, from at least `SEALED_HEAD` characters of its column."""
        if not is_sealed(stored):
            return unescape(stored)
        sealed, is_long, _ = stored[len(SEALED) :].partition(".")
        plain = required(self.keyring).open_text(self.owner, "head" if is_long else "text", sealed)
        return plain.decode(errors="ignore")  # It may end within a character.

    def write_json(self, stored: str | None) -> str | None:
        if not (self.keyring and stored):
            return stored
        return f'"{self.keyring.seal_as_text(self.owner, "json", stored.encode())}"'

    def read_json(self, stored: str) -> Any:
        if stored[0] != '"':
            return from_json(stored)
        return from_json(required(self.keyring).open_text(self.owner, "json", stored[1:-1]))

    def write_session(self, title: str, extras: dict[str, Any]) -> dict[str, Any]:
        """These two columns of a session. Sealed, both are the one item of a list in `extras`."""
        if not (self.keyring and (title or extras)):
            return {"title": title, "extras": extras}
        sealed = self.keyring.seal_as_text(self.owner, "session", to_json([title, extras]))
        return {"title": "", "extras": (sealed,)}

    def read_session(self, sealed: list[Any]) -> dict[str, Any]:
        plain = required(self.keyring).open_text(self.owner, "session", str(sealed[0]))
        return dict(zip(("title", "extras"), from_json(plain), strict=True))

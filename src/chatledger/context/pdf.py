"""How many pages a PDF has and how much text, roughly, without parsing it.

The work is linear in the file's size and bounded beyond that, whatever the file holds.
"""

import re
import zlib
from typing import NamedTuple

_MOST_STREAMS = 10_000
_MOST_UNPACKED = 4 * 2**20

_STREAM = re.compile(rb">>\s*stream\r?\n")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_NO_TEXT = re.compile(rb"/(Image|Length1|Type1C|CIDFontType0C|OpenType|XRef|XML|EmbeddedFile)\b")
_LITERAL, _HEXADECIMAL = re.compile(rb"\(([^()]*)"), re.compile(rb"<([0-9A-Fa-f]+)")


class Extent(NamedTuple):
    """`text_bytes` are those of the strings that the pages draw, or of some if not `is_whole`."""

    pages: int
    text_bytes: int
    is_whole: bool


def extent(pdf: bytes) -> Extent:
    *pieces, rest = pdf.split(b"endstream", _MOST_STREAMS)
    pages, text_bytes, room = len(_PAGE.findall(rest)), 0, _MOST_UNPACKED
    for piece in pieces:
        objects, *stream = _STREAM.split(piece, 1)
        pages += len(_PAGE.findall(objects))
        dictionary = objects.rpartition(b"obj")[2]
        if not stream or _NO_TEXT.search(dictionary):
            continue
        try:
            content = _unpacked(dictionary, stream[0], room)
        except zlib.error:  # Encrypted, or packed in a rarer way. Finding out may have cost `room`.
            content, room = b"", 0
        room -= len(content)
        if b"/ObjStm" in dictionary:
            pages += len(_PAGE.findall(content))
        elif b"Tf" in content:  # No text is drawn without a font.
            text_bytes += sum(map(len, _LITERAL.findall(content)))
            text_bytes += sum(map(len, _HEXADECIMAL.findall(content))) // 2
    return Extent(pages, text_bytes, room > 0 and len(pieces) < _MOST_STREAMS)


def _unpacked(dictionary: bytes, stream: bytes, room: int) -> bytes:
    if b"/Filter" not in dictionary or not room:  # To zlib, 0 is no limit.
        return stream[:room]
    return zlib.decompressobj().decompress(stream, room)

"""Files as text: data URLs, and the kind of file that the start of its base64 shows."""

import base64
import re
from urllib.parse import unquote_to_bytes

PDF = "application/pdf"
WEB_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

# In both of base64's alphabets. Every RIFF file, a WAV too, starts as a WebP does.
_STARTS = ("iVBORw0KGg", "[/_]9j[/_]", "R0lGOD", "UklGR", "JVBERi")
FILE_START = re.compile("|".join(f"({start})" for start in _STARTS))

_DATA_URL = re.compile(r"data:([^,;]*)([^,]*),", re.IGNORECASE)
_TO_STANDARD = str.maketrans("-_", "+/")


def shown_type(data: str) -> str:
    """The MIME type of base64 that starts as a PNG, JPEG, GIF, WebP or PDF does, or nothing."""
    match = FILE_START.match(data)
    return (*WEB_IMAGES, PDF)[match.lastindex - 1] if match and match.lastindex else ""


def to_data_url(mime_type: str, data: str) -> str:
    """Base64 as a data URL."""
    return f"data:{mime_type};base64,{data}"


def parse_data_url(url: str, usual_type: str = "") -> tuple[str, str]:
    """A data URL's MIME type, without parameters, and its content as base64.

    Both are empty for any other URL, and for one that names no type unless `usual_type` is given.
    """
    match = _DATA_URL.match(url)
    if not match or not (mime_type := bare_type(match[1] or usual_type)):
        return "", ""
    content = url[match.end() :]
    if match[2].lower().endswith(";base64"):
        return mime_type, standard_base64(content)
    return mime_type, base64.b64encode(unquote_to_bytes(content)).decode()


def bare_type(mime_type: str) -> str:
    """A MIME type as providers compare it: in lower case, and without parameters."""
    return mime_type.partition(";")[0].strip().lower()


def standard_base64(data: str) -> str:
    return data.translate(_TO_STANDARD)

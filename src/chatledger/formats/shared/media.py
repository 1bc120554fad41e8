"""Images, sound, files and summaries: what can pass from one provider to another, and how."""

import base64
import re

from chatledger.formats.shared.wire import Json, filled, string
from chatledger.models import (
    AudioPart,
    ContentPart,
    FilePart,
    ImagePart,
    ImageUrlPart,
    OpaquePart,
    TextPart,
)
from chatledger.models.encoded import (
    PDF,
    WEB_IMAGES,
    bare_type,
    parse_data_url,
    shown_type,
    to_data_url,
)
from chatledger.models.facts import dig

ANY_IMAGE = "image/*"  # An upload that is known only to be an image.
PICTURE = "image_generation_call"  # The item of a Responses reply in which a model drew.
OPENAI = ("openai", "openai_chat", "openai_responses")  # These share their uploads.

_PUBLIC_URL = re.compile(
    r"https?://(?!(generativelanguage\.googleapis\.com|(www\.|m\.)?youtube\.com|youtu\.be)/)",
    re.IGNORECASE,
)
_TEXT = re.compile(
    r"text/|application/(x-)?(json|ndjson|xml|yaml|toml|sql$|sh$|javascript|typescript|python$)"
)
# Not `mimetypes`, whose answers differ by machine: a stored remainder must fit everywhere.
_TYPES = {
    ".pdf": PDF,
    ".json": "application/json",
    ".txt": "text/plain",
    ".md": "text/markdown",
    ".csv": "text/csv",
    ".html": "text/html",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".mp3": "audio/mpeg",
    ".wav": "audio/wav",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".mov": "video/quicktime",
}


def data_url(part: ImagePart | FilePart) -> str:
    return to_data_url(part.mime_type, part.data) if part.mime_type else part.data


def image_at(url: str, detail: str) -> ImagePart | ImageUrlPart:
    mime_type, data = parse_data_url(url)
    if data:
        return ImagePart(data=data, mime_type=mime_type, detail=detail)
    return ImageUrlPart(url=url, detail=detail)


def openai_file(file: Json, provider: str) -> FilePart:
    """A file as both of OpenAI's APIs spell it."""
    mime_type, data = parse_data_url(string(file, "file_data"))
    return FilePart(
        data=data or string(file, "file_data"),
        mime_type=mime_type,
        file_id=string(file, "file_id"),
        provider=provider if file.get("file_id") else "",
        filename=string(file, "filename"),
    )


def inline(data: str, mime_type: str) -> ImagePart | AudioPart | FilePart:
    """Base64 as the kind of part that its MIME type calls for."""
    if mime_type.startswith("image/"):
        return ImagePart(data=data, mime_type=mime_type)
    if mime_type.startswith("audio/"):
        return AudioPart(data=data, mime_type=mime_type)
    return FilePart(data=data, mime_type=mime_type)


def is_public(url: str) -> bool:
    """Whether any provider can fetch this, unlike `gs://`, YouTube and uploads to Gemini."""
    return bool(_PUBLIC_URL.match(url))


def is_web_image(part: ImagePart) -> bool:
    return bool(part.data) and part.mime_type in WEB_IMAGES


def true_type(part: ImagePart) -> str:
    """The MIME type that an image's first bytes show, or else the one that it claims."""
    if (shown := shown_type(part.data)) in WEB_IMAGES:
        return shown
    return "image/jpeg" if part.mime_type == "image/jpg" else part.mime_type


def is_document(part: FilePart) -> bool:
    mime_type = part.mime_type or guess_type(part.filename or part.url)
    return not mime_type.startswith(("image/", "audio/", "video/"))


def guess_type(name: str) -> str:
    """The MIME type that the ending of a file name or URL suggests, or nothing."""
    ending = name.partition("?")[0].rpartition(".")[2].lower()
    return _TYPES.get(f".{ending}", "")


def filename(part: FilePart) -> str:
    """OpenAI wants a name with inline data, and reads the type from its ending."""
    if part.filename or not part.data:
        return part.filename
    return "file" + next((end for end, kind in _TYPES.items() if kind == part.mime_type), "")


def file_text(part: FilePart) -> str:
    """What an inline text file says; nothing for any other file."""
    if not _TEXT.match(part.mime_type):
        return ""
    try:
        return base64.b64decode(part.data).decode()
    except ValueError:
        return ""


def respell(part: ContentPart) -> ContentPart:
    """The same content in the form that most providers take."""
    match part:
        case ImageUrlPart():
            return image_at(part.url, part.detail)
        case ImagePart() | AudioPart() | FilePart() if (
            bare := bare_type(part.mime_type)
        ) != part.mime_type:
            return part.model_copy(update={"mime_type": bare})
        case ImagePart():
            return part.model_copy(update={"mime_type": true_type(part)})
        case FilePart(mime_type="" | "application/octet-stream") if guessed := guess_type(
            part.filename or part.url
        ):
            return part.model_copy(update={"mime_type": guessed})
        case FilePart() if text := file_text(part):
            return TextPart(text=f"{part.filename}:\n{text}" if part.filename else text)
        case FilePart() if part.data and not is_document(part):
            return inline(part.data, part.mime_type)
        case FilePart() if part.url and part.mime_type.startswith("image/"):
            return ImageUrlPart(url=part.url)
    return part


_FORMATS = {"anthropic": "anthropic", "openai": "openai_responses"}


def native_summary(part: OpaquePart) -> tuple[str, Json]:
    """The format of the server that wrote a summary, if that is known, and its block there."""
    data = part.data
    if part.provider != "pydantic_ai":  # LangChain passes the server's block through.
        keys = ("type", "id", "content", "encrypted_content", "signature", "tool_changes")
        writer = "anthropic" if data.get("content") else "openai_responses"
        return writer, {key: data[key] for key in keys if data.get(key)}
    writer = _FORMATS.get(string(data, "provider_name"), "")
    block = filled(type="compaction", encrypted_content=data.get("encrypted_content"))
    if writer == "anthropic":
        signature = dig(data, "provider_details", "signature")
        return writer, block | filled(content=data.get("content"), signature=signature)
    return writer, block | filled(id=data.get("id"))


def drawn(item: Json) -> ImagePart | None:
    """The picture in a call to OpenAI's image tool. Its `data` is empty if it was not loaded."""
    if item.get("type") != PICTURE or not isinstance(data := item.get("result"), str):
        return None
    stated = f"image/{string(item, 'output_format') or 'png'}"
    return ImagePart(data=data, mime_type=shown_type(data) or stated)


def translated(part: OpaquePart, format_name: str) -> ContentPart | None:
    """Another's block as this format can send it: a summary natively or as text, and media."""
    if part.is_summary:
        writer, block = native_summary(part)
        if writer == format_name:
            return OpaquePart(provider=writer, data=block)
        return TextPart(text=text) if (text := string(part.data, "content")) else None
    if (picture := drawn(part.data)) and picture.data:
        return picture
    mime_type, data = parse_data_url(string(part.data, "audio_url"))
    return AudioPart(data=data, mime_type=mime_type) if data else None

"""What the notes of OpenAI's two formats tell the rest of the library."""

from chatledger.formats.shared.wire import child, without
from chatledger.models import ContentPart, TextPart, ToolCall
from chatledger.models.facts import dig, removes, tells
from chatledger.models.messages import AnyMessage


@tells("is_async")
def _is_async(call: ToolCall) -> bool:
    return dig(call.extras, "openai_responses", "keys", "async") is True


@tells("takes_free_text")
def _is_custom(call: ToolCall) -> object:
    return dig(call.extras, "openai_chat", "custom")


@tells("takes_free_text")
def _is_built_in(call: ToolCall) -> object:
    return dig(call.extras, "openai_responses", "type")


@tells("drawn_images")
def _drawn_images(message: AnyMessage) -> list[str]:
    """OpenRouter returns them beside a reply's content."""
    images = dig(message.extras, "openai_chat", "keys", "images")
    if not isinstance(images, list):
        return []
    return [url for image in images if isinstance(url := dig(image, "image_url", "url"), str)]


@removes("media")
def _without_drawn_images(message: AnyMessage | ContentPart) -> AnyMessage | ContentPart:
    if not (isinstance(message, AnyMessage) and _drawn_images(message)):
        return message
    noted = message.extras["openai_chat"]
    noted = noted | {"keys": without(child(noted, "keys"), "images")}
    return message.model_copy(update={"extras": message.extras | {"openai_chat": noted}})


@removes("media")
def _without_media(part: AnyMessage | ContentPart) -> AnyMessage | ContentPart:
    if isinstance(part, AnyMessage) or part.type != "opaque":
        return part
    kind = part.data.get("type")
    if kind == "image_generation_call" and part.data.get("result"):
        return part.model_copy(update={"data": part.data | {"result": None}})
    return TextPart(text="[Audio was left out.]") if kind == "input_audio" else part

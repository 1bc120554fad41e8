"""Whole responses, the events in which each provider would stream them, and its client."""

import json

import httpx2

from tests.formats.samples import assistant, reply, text, thinking, use

CITATION = {
    "type": "char_location",
    "cited_text": "six",
    "document_index": 0,
    "document_title": "Tides",
    "start_char_index": 0,
    "end_char_index": 3,
}
URL = "http://provider.invalid"


def response(name, words="High tide is at six.", call_ids=("c1", "c2")):
    """A finished response with reasoning, text and parallel calls."""
    body = reply(name, words, call_ids) | {"id": "r1"}
    if name == "anthropic":
        body["stop_reason"] = "tool_use" if call_ids else "end_turn"
    elif name == "openai_chat":
        body["choices"][0]["message"]["reasoning_content"] = "Hmm, tides"
        body["choices"][0]["finish_reason"] = "tool_calls" if call_ids else "stop"
    elif name == "openai_responses":
        body["status"] = "completed"
    else:
        body["responseId"] = body.pop("id")
        body["candidates"][0]["finishReason"] = "STOP"
    return body


def researched():
    """A Claude reply with every kind of block that arrives in a way of its own."""
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "é"}}
    content = [
        {"type": "compaction", "content": "Earlier: tides.", "encrypted_content": "SEALED"},
        thinking("First thought"),
        {"type": "redacted_thinking", "data": "HIDDEN"},
        search,
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
        thinking("Second thought"),
        text("High tide is at "),
        text("six", citations=[CITATION, CITATION | {"document_index": 1}]),
        use("t1", input={}),
    ]
    return response("anthropic") | assistant(content)


def pieces(words, size=3):
    return [words[start : start + size] for start in range(0, len(words), size)]


def events_of(name, body):
    return list(_STREAMS[name](body))


def _anthropic(body):
    usage = body["usage"] | {"output_tokens": 1}
    opening = body | {"content": [], "stop_reason": None, "usage": usage}
    yield {"type": "message_start", "message": opening}
    yield {"type": "ping"}
    for index, block in enumerate(body["content"]):
        blank, deltas = _block_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | blank}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": body["usage"]["output_tokens"], "input_tokens": None}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


def _block_deltas(block):
    kind = block["type"]
    if kind == "text":
        cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or []]
        words = [text(piece, "text_delta") for piece in pieces(block["text"])]
        return {"text": "", "citations": None}, cited + words
    if kind == "thinking":
        words = [{"type": "thinking_delta", kind: piece} for piece in pieces(block[kind])]
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return {kind: "", "signature": ""}, [*words, signature]
    if kind == "compaction":
        return {"content": None, "encrypted_content": None}, [block | {"type": "compaction_delta"}]
    if "input" in block:
        spelled = pieces(json.dumps(block["input"])) if block["input"] else [""]
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in spelled]
    return {}, []


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "r1", "object": "chat.completion.chunk", "model": "m-1", "choices": [choice]}


def _openai_chat(body):
    [choice] = body["choices"]
    message = choice["message"]
    yield chunk(role="assistant", content="", refusal=None)
    for key in ("reasoning_content", "content"):
        yield from (chunk(**{key: piece}) for piece in pieces(message[key] or ""))
    calls = list(enumerate(message["tool_calls"] or []))
    for index, call in calls:
        blank = call["function"] | {"arguments": ""}
        yield chunk(tool_calls=[call | {"index": index, "function": blank}])
    for half in (slice(5), slice(5, None)):  # The calls' arguments take turns.
        for index, call in calls:
            function = {"arguments": call["function"]["arguments"][half]}
            yield chunk(tool_calls=[{"index": index, "function": function}])
    yield chunk(choice["finish_reason"])
    yield chunk() | {"choices": [], "usage": body["usage"]}


def _openai_responses(body):
    opening = body | {"output": [], "usage": None, "status": "in_progress"}
    yield {"type": "response.created", "response": opening}
    for index, item in enumerate(body["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        blank = {
            key: type(item[key])() for key in item.keys() & {"summary", "content", "arguments"}
        }
        yield {"type": "response.output_item.added", "item": item | blank, **at}
        for holder, kind in (("summary", "reasoning_summary_text"), ("content", "output_text")):
            for n, part in enumerate(item.get(holder, [])):
                here = at | {f"{holder}_index": n, "logprobs": []}
                added = "content_part" if holder == "content" else "reasoning_summary_part"
                yield {"type": f"response.{added}.added", "part": part | {"text": ""}, **here}
                for piece in pieces(part["text"]):
                    yield {"type": f"response.{kind}.delta", "delta": piece, **here}
        for piece in pieces(item.get("arguments", "")):
            yield {"type": "response.function_call_arguments.delta", "delta": piece, **at}
        yield {"type": "response.output_item.done", "item": item, **at}
    yield {"type": f"response.{body['status']}", "response": body}


def gemini_chunk(*parts, **keys):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **keys}]}


def _gemini(body):
    [candidate] = body["candidates"]
    so_far = {"modelVersion": "m-1", "usageMetadata": {"promptTokenCount": 100}}
    for part in candidate["content"]["parts"]:
        for piece in pieces(part["text"]) if "text" in part else [None]:
            yield so_far | gemini_chunk(part | {"text": piece} if piece else part)
    yield body | gemini_chunk({"text": ""}, finishReason=candidate["finishReason"])


_STREAMS = {
    "anthropic": _anthropic,
    "openai_chat": _openai_chat,
    "openai_responses": _openai_responses,
    "gemini": _gemini,
}


def client(name, events):
    """The provider's own client, on a transport that answers with these events."""
    lines = [
        f"event: {(event or {}).get('type')}\n" * ("type" in (event or ()))
        + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, headers=headers, content="".join(lines))
    )
    http = httpx2.Client(transport=transport, trust_env=False)
    if name == "gemini":
        from google import genai

        http_options = {"base_url": URL, "httpx_client": http}
        return genai.Client(vertexai=False, api_key="none", http_options=http_options)
    from anthropic import Anthropic
    from openai import OpenAI

    kind = Anthropic if name == "anthropic" else OpenAI
    return kind(api_key="none", base_url=URL, http_client=http, max_retries=0)


def sdk_events(name, events):
    """The events as the provider's client yields them."""
    sdk, asked = client(name, events), {"model": "m-1", "stream": True}
    if name == "gemini":
        yield from sdk.models.generate_content_stream(model="m-1", contents="Hi")
    elif name == "anthropic":
        yield from sdk.beta.messages.create(messages=[], max_tokens=99, **asked)
    elif name == "openai_chat":
        yield from sdk.chat.completions.create(messages=[], **asked)
    else:
        yield from sdk.responses.create(input="Hi", **asked)

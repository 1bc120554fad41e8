"""What all providers' formats do alike, given each one's way to read and write a block.

`Codec.steps` has a history mended by the provider's rules, and gives it legal ids and only the
parts that the provider takes. It passes over a message that is pinned (see `notes`).
Then come the turns of Anthropic and Gemini, in which a user's also holds the results of tools.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby, pairwise

from pydantic_core import to_json

from chatledger.context.mending import Rules, arranged
from chatledger.context.mending import Step as Step
from chatledger.context.pairing import Pair, pair_calls
from chatledger.context.trimming import left_out
from chatledger.context.values import RepairKind
from chatledger.errors import FormatError, InvalidInputError
from chatledger.formats.shared.media import image_at, respell, translated
from chatledger.formats.shared.notes import (
    Piece,
    fold,
    interleave,
    is_pinned,
    less_unsound,
    note,
    notes,
    remainder,
    restore,
    separate,
    unfold,
)
from chatledger.formats.shared.wire import (
    Json,
    Losses,
    legal_name,
    new_message,
    new_text,
    objects,
    set_fields,
)
from chatledger.models import (
    ChatMessage,
    ContentPart,
    Message,
    OpaquePart,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
)
from chatledger.models.facts import dig, less
from chatledger.models.messages import INSTRUCTION_ROLES, AnyMessage, has_references


def numbered_id(call: ToolCall, number: int) -> str:
    return f"{_stem(call)}_{number}"


def _stem(call: ToolCall) -> str:
    return legal_name(call.id or "call")[:32]


@dataclass(frozen=True)
class CallRules(Rules):
    """A provider's rules, with those for the ids of calls."""

    legal_id: re.Pattern[str]
    new_id: Callable[[ToolCall, int], str] = numbered_id


def _last_round(messages: Sequence[AnyMessage]) -> int:
    """Where the round that ends the history starts. Its calls may still be running."""
    start = len(messages)
    for role in ("tool", "assistant"):
        while start and messages[start - 1].role == role:
            start -= 1
    return start


def _give_legal_ids(pairs: list[Pair], steps: list[Step], rules: CallRules) -> None:
    # A new id depends only on the calls before it, so a growing history keeps its prefix.
    taken = {pair.call.id for pair in pairs if steps[pair.caller].pinned}
    uses: Counter[str] = Counter()
    for pair in pairs:
        if steps[pair.caller].pinned:
            continue
        new_id = pair.call.id
        while new_id in taken or not rules.legal_id.fullmatch(new_id):
            uses[stem := _stem(pair.call)] += 1
            new_id = rules.new_id(pair.call, uses[stem])
        taken.add(new_id)
        if new_id != pair.call.id:
            pair.call = pair.call.model_copy(update={"id": new_id})


_LOSSES: dict[RepairKind, str] = {
    "closed_call": "a tool call without a result (closed as interrupted)",
    "dropped_call": "a tool call outside an assistant message",
    "dropped_result": "a tool result without its call",
}


def _arranged(steps: list[Step], rules: CallRules, losses: Losses) -> list[Step]:
    """The steps with legal, unique call ids, and each result right after its call."""
    messages = [step.message for step in steps]
    _give_legal_ids(pairs := pair_calls(messages), steps, rules)

    def report(kind: RepairKind, index: int, _call_id: str) -> None:
        losses.add(index, _LOSSES[kind])

    return arranged(dict(enumerate(steps)), pairs, rules, report, open_from=_last_round(messages))


NO_CONTENT = "(no content)"

_KINDS = {
    "image": "an image of this type or in this place",
    "image_url": "an image at this URL or in this place",
    "audio": "audio of this type or in this place",
    "file": "a file of this type or source, or in this place",
    "reasoning": "reasoning that it did not produce",
    "opaque": "another provider's block",
}


def is_bare(message: AnyMessage) -> bool:
    """Whether a message is one plain text, as most are, so that no rule about parts concerns it."""
    others = message.parts or message.extras or message.tool_calls or message.reasoning_content
    return not (others or message.name) and bool(message.content.strip())


@dataclass(frozen=True)
class Codec:
    """One format's blocks.

    `read` gives None for a block that has no typed form. `accepts` says whether the provider
    takes a part in a message of some role. `write` spells any part that is read or accepted.
    """

    name: str
    call_rules: CallRules
    read: Callable[[Json], ContentPart | None]
    write: Callable[[ContentPart], Json]
    accepts: Callable[[ContentPart, Role], bool]
    takes_reasoning_content: bool = False

    def decode_block(self, block: Json) -> ContentPart:
        part = self.read(block)
        if part is None:
            return OpaquePart(provider=self.name, data=block)
        note(part, self.name, **remainder(block, self.write(part)))
        return part

    def encode_block(self, part: ContentPart) -> Json:
        if part.type == "opaque":
            return deepcopy(part.data)
        return restore(self.write(part), notes(part, self.name))

    def decode_content(self, content: object, place: str) -> list[ContentPart]:
        """The parts of a `content` that is a string, a list of blocks, or null."""
        if content is None or isinstance(content, str):
            return [new_text(content)] if content else []
        return [self.decode_block(block) for block in objects(content, place)]

    def spell(self, blocks: list[Json], message: AnyMessage) -> str | list[Json]:
        """`content` as a string where that says it all, unless it came as a list."""
        if notes(message, self.name).get("list") or not _is_plain_text(blocks):
            return blocks or ""
        return str(blocks[0]["text"])

    def note_spelling(self, message: ChatMessage, content: object) -> None:
        if _is_plain_text(content):
            note(message, self.name, list=True)

    def message(self, role: Role, pieces: Iterable[Piece]) -> ChatMessage:
        """A message of parts and calls. `interleave` gives their order back."""
        parts, calls = separate(pieces, self.name)
        return new_message(role, parts=parts, tool_calls=calls)

    def interleave(self, step: Step, losses: Losses) -> list[Piece]:
        """A step's parts and calls in order, less reasoning that leads to nothing."""
        pieces = interleave(step.parts, step.calls, self.name)
        while pieces and type(pieces[-1]) is ReasoningPart:
            if notes(pieces[-1], self.name).get("last"):
                break
            losses.add(step.index, "reasoning that nothing follows")
            pieces.pop()
        return pieces

    def exactly(
        self,
        messages: list[ChatMessage],
        payload: Json,
        encode: Callable[[list[AnyMessage], Losses], Json],
    ) -> list[ChatMessage]:
        """Finish the messages of a decoded `payload`. They are pinned if `encode` would mend it."""
        for message in messages:
            for part in message.parts:
                note(part, self.name, verbatim=not self._takes(part, message.role))
            if message.parts and (last := message.parts[-1]).type == "reasoning":
                calls_before = notes(last, self.name).get("after_calls", 0)
                note(last, self.name, last=calls_before == len(message.tool_calls))
        if encode([*self.folded(messages)], Losses(self.name, strict=False)) != payload:
            for message in messages:
                note(message, self.name, verbatim=True)
        return messages

    def folded(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The messages, with the text of those that have only text moved into `content`."""
        for message in messages:
            if folded := fold(message.parts, self.name):
                content, lengths, blocks = folded
                set_fields(message, content=content, parts=[])
                note(message, self.name, lengths=lengths, blocks=any(blocks) and blocks)
        return messages

    def steps(
        self, messages: Iterable[AnyMessage], losses: Losses, *, bare: bool = False
    ) -> list[Step]:
        """The history in an order, and with only the parts, that the provider accepts.

        With `bare`, a message that `is_bare` gets no parts: the format writes its `content`.
        """
        history = [self._step(message, index, losses) for index, message in enumerate(messages)]
        steps: list[Step] = []
        shown: list[ContentPart] = []  # Media that results cannot hold follow them, from the user.
        for step in _arranged(history, self.call_rules, losses):
            if shown and step.role != "tool":
                steps += _shown_by_user(shown, step.index)
                shown = []
            if not (bare and is_bare(step.message)):
                shown += self._choose_parts(step, losses)
            steps.append(step)
        return steps + _shown_by_user(shown, len(history))

    def _step(self, message: AnyMessage, index: int, losses: Losses) -> Step:
        """A step for the message, less those of this format's notes that no decoder wrote."""
        if not isinstance(message, (ChatMessage, Message)):
            raise InvalidInputError("messages: each should be a ChatMessage or a Message")
        if not (message.parts or message.extras or message.tool_calls):
            return Step(index, message, message.role)
        if has_references(message):
            advice = "read it with load_media=True"
            raise FormatError(f"messages[{index}] names media that it does not hold; {advice}")
        if (sound := less_unsound(message, self.name)) is not message:
            losses.add(index, "extras of the wrong shape")
            message = sound
        pinned = is_pinned(message, self.name)
        if message.parts and not pinned:
            message = less("declined", message)
        return Step(index, message, message.role, pinned=pinned)

    def _choose_parts(self, step: Step, losses: Losses) -> list[ContentPart]:
        """Fill `step.parts`, and return the parts of a result that only a user may show."""
        shown = []
        if step.message.reasoning_content and not self.takes_reasoning_content:
            losses.add(step.index, _KINDS["reasoning"])
        parts = unfold(step.message, self.name)
        if step.message.extras and self.name != "openai_chat":  # There they keep their own key.
            parts += [image_at(url, "") for url in step.message.drawn_images]
        for given in parts:
            part = self._accepted(given, step.role)
            if part is not None:
                step.parts.append(part)
            elif step.role == "tool" and (part := self._accepted(given, "user")):
                shown.append(part)
            elif given.type != "text":
                losses.add(step.index, _KINDS[given.type])
                if given.type not in ("reasoning", "opaque"):
                    step.parts.append(left_out(given))  # The words beside it may refer to it.
        return shown

    def _accepted(self, part: ContentPart, role: Role) -> ContentPart | None:
        if part.type == "opaque" and part.provider != self.name:
            part = translated(part, self.name) or part
        while not self._takes(part, role):
            if notes(part, self.name).get("verbatim"):
                break
            if (other := respell(part)).type == part.type and _mime(other) == _mime(part):
                return None
            part = other
        return part

    def _takes(self, part: ContentPart, role: Role) -> bool:
        if part.type == "opaque":
            return part.provider == self.name
        if part.type == "reasoning" and (part.provider, role) != (self.name, "assistant"):
            return False
        return self.accepts(part, role)


def _mime(part: ContentPart) -> str:
    return getattr(part, "mime_type", "")


def _is_plain_text(content: object) -> bool:
    match content:
        case [{"type": "text" | "input_text", "text": str(), **others}]:
            return not others
    return False


def _shown_by_user(parts: list[ContentPart], index: int) -> list[Step]:
    if not parts:
        return []
    label = TextPart(text="Attached to the tool results above:")
    return [Step(index, ChatMessage(role="user"), "user", parts=[label, *parts])]


Turn = list[Step]


def side(role: Role) -> Role:
    """The role of the turn that holds a message."""
    return "user" if role == "tool" else "system" if role == "developer" else role


def _join_by_default(before: Role, role: Role) -> bool:
    return before == role and role in ("assistant", "tool")


def split_turn(
    codec: Codec, role: Role, pieces: Iterable[Piece | ChatMessage]
) -> list[ChatMessage]:
    """A turn's messages: one for each result, and one for each run of other blocks."""
    messages: list[ChatMessage] = []
    for is_result, group in groupby(pieces, lambda piece: isinstance(piece, ChatMessage)):
        run = list(group)
        if is_result:
            messages += [piece for piece in run if isinstance(piece, ChatMessage)]
        else:
            messages.append(codec.message(role, (p for p in run if not isinstance(p, ChatMessage))))
    return messages or [ChatMessage(role=role)]


def flatten(codec: Codec, turns: list[list[ChatMessage]]) -> list[ChatMessage]:
    """The messages of a request's turns, noting where `group` would draw other lines."""
    for turn in turns:
        for before, message in pairwise(turn):
            note(message, codec.name, joined=not _join_by_default(before.role, message.role))
    for last, turn in pairwise(turns):
        note(turn[0], codec.name, apart=_join_by_default(last[-1].role, turn[0].role))
    if len(turns) > 1:
        note(turns[0][0], codec.name, opens=turns[0][0].role == "assistant")
    return [message for turn in turns for message in turn]


def take_instructions(codec: Codec, steps: list[Step]) -> list[Step]:
    """Remove the leading instructions from `steps`, and return them."""
    taken = []
    while steps and steps[0].role in INSTRUCTION_ROLES:
        if steps[0].pinned and notes(steps[0].message, codec.name).get("inline"):
            break
        taken.append(steps.pop(0))
    return taken


def demote(step: Step, losses: Losses) -> None:
    """Make an instruction that the provider takes only at the start a user's message."""
    losses.add(step.index, "an instruction in mid-conversation (sent as the user's)")
    keep_text(step, losses)
    step.role = "user"


def keep_text(step: Step, losses: Losses) -> None:
    """Strip an instruction that is being moved of the blocks that were valid only where it was."""
    texts: list[ContentPart] = [part for part in step.parts if isinstance(part, TextPart)]
    if len(texts) < len(step.parts):
        losses.add(step.index, "a system turn's block in another place")
    step.parts = texts or [TextPart(text=NO_CONTENT)]


def sendable(codec: Codec, steps: list[Step], losses: Losses) -> list[Step]:
    """The steps less the empty ones, which both providers refuse. A user's keeps its turn."""
    kept = []
    for step in steps:
        if not step.calls and any(isinstance(part, ReasoningPart) for part in step.parts):
            step.parts = step.parts[: len(codec.interleave(step, losses))]
        # A system turn may carry a setting and no text.
        keys = dig(step.message.extras, codec.name, "turn", "keys")
        sets = (
            step.role == "system" and isinstance(keys, dict) and keys.keys() - {"role", "content"}
        )
        if step.parts or step.calls or step.role == "tool" or step.pinned or sets:
            kept.append(step)
        elif step.role == "user":
            step.parts = [TextPart(text=NO_CONTENT)]
            kept.append(step)
    return kept


def opening() -> Step:
    """The user's turn that a request must begin with, where the history has none."""
    text = TextPart(text="(start of the conversation)")
    return Step(0, ChatMessage(role="user"), "user", parts=[text])


def group(codec: Codec, steps: list[Step], instructions: list[Step]) -> list[Turn]:
    """The steps as turns, of which the first is the user's, or the server's own summary."""
    if instructions and not steps and not instructions[-1].pinned:
        return [[opening()]]
    turns: list[Turn] = []
    for step in steps:
        noted = notes(step.message, codec.name)
        before = turns[-1][-1].role if turns else "system"
        joins = noted.get("joined") or (
            _join_by_default(before, step.role) and not noted.get("apart")
        )
        if turns and joins and side(before) == side(step.role):
            turns[-1].append(step)
        else:
            turns.append([step])
    model_opens = len(turns) > 1 and steps[0].role == "assistant"
    if model_opens and not (
        notes(steps[0].message, codec.name).get("opens")
        or any(p.is_summary for p in steps[0].parts[:1])
    ):
        turns.insert(0, [opening()])
    return turns


_MB = 2**20
# The largest request that each provider documents, in megabytes as sent.
_REQUESTS = {
    "anthropic": 32,  # platform.claude.com/docs/en/api/errors
    "openai": 512,  # developers.openai.com/api/docs/guides/images-vision
    "gemini": 100,  # ai.google.dev/gemini-api/docs/file-input-methods
}


def report_size(provider: str, payload: Json, losses: Losses) -> None:
    """Report what the provider would refuse for its size. Nothing is removed."""
    if (limit := _REQUESTS.get(provider)) and _json_bytes(payload) > limit * _MB:
        advice = "bound it with get_context's max_bytes"
        losses.add(None, f"a request of more than {limit} MB ({advice})")


def _json_bytes(payload: Json) -> int:
    """Measured a message at a time, since the whole would be one more copy of every photo."""
    lists = {name: value for name, value in payload.items() if isinstance(value, list)}
    frame = payload | {name: [0] * len(items) for name, items in lists.items()}
    added = (len(to_json(item)) - len("0") for items in lists.values() for item in items)
    return len(to_json(frame)) + sum(added)

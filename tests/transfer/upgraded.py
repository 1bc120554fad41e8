"""Files that earlier releases read differently, and backups of what they made of them.

With 0.1.0 or 0.2.0 installed, `python -m tests.transfer.upgraded` writes its backup again.
"""

import io
from pathlib import Path

from chatledger import Repository
from tests.transfer.samples import (
    array,
    chatgpt,
    claude,
    history,
    node,
    open_webui,
    request,
    said,
    zipped,
)

BACKUP = Path(__file__).with_name("imported_by_0.1.0.jsonl")
LATER_BACKUP = Path(__file__).with_name("imported_by_0.2.0.jsonl")


def files():
    chat = chatgpt("ax", "ab") | {"default_model_slug": "gpt-4o"}
    photo = {"content_type": "image_asset_pointer", "asset_pointer": "sediment://file_1"}
    chat["mapping"]["a"] = node("root", "user", {"parts": [photo]})
    chat["mapping"]["b"]["message"]["metadata"] = {"finish_details": {"type": "max_tokens"}}
    calls = [{"from": "function_call", "value": f'{{"name": "{name}"}}'} for name in "ab"]
    return [
        zipped({"conversations.json": array(chat), "file_1.dat": io.BytesIO(b"photo")}),
        array(
            claude(said("1", "assistant", "a", stop_reason="max_tokens")),
            {"conversations": calls + [{"from": "observation", "value": "1"}] * 2},
            {"messages": [{"role": "user", "content": [{"type": "text", "value": "a"}]}]},
            {"messages": [{"role": "user", "parts": [{"type": "text", "text": "a"}]}]},
            open_webui("ab")["chat"],
            history("a", "b"),
        ),
    ]


def later_file():
    cited = chatgpt("ax", "ab")
    cited["mapping"]["b"]["message"]["content"]["parts"] = ["b \ue200cite\ue202turn0search1\ue201"]
    call = {"role": "model", "parts": [{"functionCall": {"name": "look", "args": {"at": 1.0}}}]}
    thinking = request("a", "<think>Hm</think>b")
    return array(cited, {"contents": [call]}, thinking, request("\ud83d"), history("a"), history())


if __name__ == "__main__":
    with Repository("sqlite://") as repo:
        repo.upgrade()
        if hasattr(repo, "list_variants"):
            repo.import_file(later_file(), variants=True)
            repo.export_file(LATER_BACKUP, format="chatledger")
        else:
            for file in files():
                repo.import_file(file, branches=True)
            repo.export_file(BACKUP, format="chatledger")

"""How well `recall` finds the evidence for LoCoMo's questions.

    python -m benchmarks.locomo locomo10.json [--minilm]

The data is that of Maharana et al. (2024), github.com/snap-research/locomo, under CC BY-NC 4.0.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import mean
from typing import Any

from chatledger import Embedder, Message, Repository

_UNANSWERABLE = 5  # This category's questions have no evidence to find.


def minilm() -> Embedder:
    """all-MiniLM-L6-v2, which needs onnxruntime, tokenizers 1 and huggingface_hub."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer, Truncation

    name = "Xenova/all-MiniLM-L6-v2"
    model = InferenceSession(hf_hub_download(name, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=256)
    encode = tokenizer.compile().encode

    def vector(text: str) -> Any:
        ids = np.array([encode(text).ids])
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return model.run(None, given)[0][0].mean(axis=0)

    return Embedder(name, lambda texts: list(map(vector, texts)))


def store(chats: Repository, conversation: dict[str, Any]) -> None:
    roles = {conversation["speaker_a"]: "user", conversation["speaker_b"]: "assistant"}
    for key, turns in conversation.items():
        if re.fullmatch(r"session_\d+", key):
            chats.create_session(key=key)
            messages = [
                Message(
                    role=roles[t["speaker"]], name=t["speaker"], content=t["text"], key=t["dia_id"]
                )
                for t in turns
            ]
            chats.append(key, *messages)


def recall_at_10(repo: Repository, samples: list[Any]) -> tuple[float, int]:
    """The mean share of a question's evidence among ten hits, and the number of questions."""
    shares = []
    for sample in samples:
        chats = repo.for_owner(sample["sample_id"])
        for question in sample["qa"]:
            evidence = set(re.findall(r"D\d+:\d+", " ".join(question["evidence"])))
            if evidence and question["category"] != _UNANSWERABLE:
                found = {hit.message.key for hit in chats.recall(question["question"], limit=10)}
                shares.append(len(evidence & found) / len(evidence))
    return 100 * mean(shares), len(shares)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.locomo")
    parser.add_argument("data", type=Path, help="LoCoMo's JSON file, or a folder with it")
    parser.add_argument("--minilm", action="store_true", help="also rank by meaning")
    options = parser.parse_args()
    files = sorted(options.data.glob("*.json")) if options.data.is_dir() else [options.data]
    samples = [sample for file in files for sample in json.loads(file.read_bytes())]
    with Repository("sqlite://", embedder=minilm() if options.minilm else None) as repo:
        repo.upgrade()
        for sample in samples:
            store(repo.for_owner(sample["sample_id"]), sample["conversation"])
        repo.enable_search_index()
        repo.update_index(all_owners=True)
        print("recall@10: {:.1f}% over {} questions".format(*recall_at_10(repo, samples)))


if __name__ == "__main__":
    main()

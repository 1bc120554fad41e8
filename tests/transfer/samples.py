"""Small exports, built in the shapes that the real ones have."""

import io
import json
import zipfile

NO_PARENT = "00000000-0000-4000-8000-000000000000"


def node(parent, role, text, time=None, **fields):
    content = {"content_type": "text", "parts": [text]} if isinstance(text, str) else text
    message = {"author": {"role": role}, "create_time": time, "content": content, **fields}
    return {"parent": parent, "message": message}


def chatgpt(*paths, id="c1", current=None, updated=1_700_000_100):
    """A chat with these paths, such as "abc" and "abd": each letter is a message."""
    mapping = {"root": {"parent": None, "message": None}}
    for path in paths:
        for depth, name in enumerate(path):
            parent, role = path[depth - 1] if depth else "root", ("user", "assistant")[depth % 2]
            mapping[name] = node(parent, role, name, 1_700_000_000 + ord(name) - ord("a"))
    return {
        "id": id,
        "title": f"Chat {id}",
        "create_time": 1_700_000_000.25,
        "update_time": updated,
        "current_node": current or paths[-1][-1],
        "mapping": mapping,
    }


def claude(*messages, **fields):
    return {"uuid": "k1", "name": "Claude chat", "chat_messages": list(messages), **fields}


def said(uuid, sender, text, parent=None, **fields):
    message = {"uuid": uuid, "sender": sender, "text": text, **fields}
    return message | ({"parent_message_uuid": parent} if parent else {})


def open_webui(*paths, current=None, **fields):
    """A chat with these paths, as for `chatgpt`. `fields` has further keys for some messages."""
    wires = {}
    for path in paths:
        for depth, name in enumerate(path):
            wires[name] = {
                "id": name,
                "parentId": path[depth - 1] if depth else None,
                "role": ("user", "assistant")[depth % 2],
                "content": name,
                "timestamp": 1_700_000_000 + ord(name) - ord("a"),
            } | fields.get(name, {})
    history = {"currentId": current or paths[-1][-1], "messages": wires}
    chat = {"title": "Tides", "history": history, "messages": [wires[name] for name in paths[-1]]}
    return {"id": "w1", "chat": chat, "created_at": 1_700_000_000, "updated_at": 1_700_000_100}


def request(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": turns, **fields}


def history(*prompts):
    turns = [
        {
            "message": {"id": n, "timestamp": 1_700_000_000 + n, "content": prompt},
            "response": {"timestamp": 1_700_000_000 + n, "content": prompt.upper()},
        }
        for n, prompt in enumerate(prompts, 1)
    ]
    return {"version": 1, "messages": turns}


def array(*records):
    return io.BytesIO(json.dumps(records).encode())


def jsonl(*records):
    rows = (row if isinstance(row, bytes) else json.dumps(row).encode() for row in records)
    return io.BytesIO(b"\n".join(rows) + b"\n")


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content.getvalue())
    return io.BytesIO(file.getvalue())


class Pipe:
    """A file that cannot seek, and gives a little at a time."""

    def __init__(self, file, step=7):
        self.read = lambda size: file.read(min(size, step))


def texts(repo, session, **options):
    return [message.text for message in repo.list_messages(session, **options)]


def exported(repo, format, **options):
    file = io.BytesIO()
    repo.export_file(file, format=format, **options)
    return file.getvalue()


def restored(repo, data, **options):
    return repo.import_file(io.BytesIO(data), format="chatledger", **options)


def counts(report):
    return len(report.imported), len(report.skipped), len(report.failed)

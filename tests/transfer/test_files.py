"""Files as they are really saved, broken ones, and the limits."""

import gzip
import io
import json
import lzma
import tempfile
import tracemalloc
from types import SimpleNamespace

import pytest

from chatledger import FormatError, ImportLimits, InvalidInputError, LimitError, StorageError
from chatledger.transfer.sources import HEAD_BYTES
from tests.transfer.samples import (
    Pipe,
    array,
    chatgpt,
    claude,
    counts,
    exported,
    history,
    jsonl,
    open_webui,
    request,
    said,
    texts,
    zipped,
)

LINES = [request("Grüße 🙂", "a\u2028b"), request("two")]
LAYOUTS = {
    "lines": "\n" + "\n\n".join(json.dumps(line, ensure_ascii=False) for line in LINES),
    "array": json.dumps(LINES, ensure_ascii=False, indent=2, sort_keys=True),
    "objects": "\n".join(json.dumps(line, indent=2) for line in LINES),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_layouts_read_alike(local, layout, encoding):
    file = io.BytesIO(LAYOUTS[layout].replace("\n", "\r\n").encode(encoding))
    assert counts(local.import_file(Pipe(file))) == (2, 0, 0)
    assert list(map(json.loads, exported(local, "openai_chat").decode().splitlines())) == LINES


@pytest.mark.parametrize("container", [array, jsonl])
def test_odd_text_and_numbers_survive(local, container):
    odd = "\0 \ud83dA \udc00 \ud83d\u00e9 🙂 \\ud83d " + "1" * 9000
    extra = {"seed": 10**30, "temperature": 0.1}
    local.import_file(container(request(odd, **extra)))
    mended = "\0 \ufffdA \ufffd \ufffd\u00e9 🙂 \\ud83d " + "1" * 9000
    assert json.loads(exported(local, "openai_chat")) == request(mended, **extra)


def test_escapes_that_straddle_two_reads_survive(local):
    text = "🙂\\ x" * HEAD_BYTES
    [entry] = local.import_file(Pipe(array(request(text)), 50_021)).imported
    assert texts(local, entry.session_id) == [text]


@pytest.mark.parametrize(
    "line", [b'{"messages": [{"role": "secret', b"\xff secret", b"7", b'{"a": 1, "a": 2}']
)
@pytest.mark.parametrize("index", [0, 1])
def test_a_broken_line_does_not_stop_the_rest(local, line, index):
    lines = [request("a"), request("b")]
    lines.insert(index, line)
    report = local.import_file(jsonl(*lines))
    assert counts(report) == (2, 0, 1)
    assert report.failed[0].place == f"the file, line {index + 1}"
    assert "secret" not in report.failed[0].reason


def test_a_file_that_breaks_off_keeps_what_came_before(repo):
    data = array(chatgpt("ab"), chatgpt("ab", id="c2")).getvalue()
    report = repo.import_file(io.BytesIO(data[:-30]))
    assert [entry.key for entry in report.imported] == ["chatgpt:c1"]
    [failure] = report.failed
    assert (failure.place, "truncated" in failure.reason) == ("the file, conversation 2", True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (b"[]", "no conversations"),
        (b'[{"mapping": {"a', "truncated"),
        (b'{\n"version":\n}', "not valid JSON: .* line 3, column 1"),
        # Python 3.13 points at a trailing comma, earlier versions at what follows it.
        (b'{\n"version": 1,\n}', "not valid JSON: .* line (3, column 1|2, column 13)"),
        (b"name,age\nAda,36\n", "not valid JSON"),
        (b"%PDF-1.7\n\xe2\xe3", "not valid JSON"),
        (b'["\xe9"]', "not UTF-8"),
        (b'[{"a":' + b"1" * 5000 + b"}]", "too many digits"),
        (b"[1e99999999999999999999]", "infinity"),
        (b'{"name": "left-pad"}', "known format"),
        (b'[{"chatledger_backup": 1}, {"messages": 0}]', "as it was written"),
        (zipped({"conversations.json": array(chatgpt("a"))}).getvalue()[:-30], "ZIP is truncated"),
        (zipped({"user.json": array()}).getvalue(), "no conversations.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_conversation_raises_and_names_the_cause(local, data, cause):
    with pytest.raises(FormatError, match=cause):
        local.import_file(io.BytesIO(data))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("prompt", ["a", "a" * HEAD_BYTES], ids=["small", "large"])
@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
def test_nan_in_a_history_file_is_named_as_the_cause(local, number, prompt, indent):
    document = history(prompt)
    document["messages"][0]["response"]["elapsed"] = float(number)
    for read in local.import_file, local.import_history:
        with pytest.raises(FormatError, match="NaN or infinity"):
            read(io.BytesIO(json.dumps(document, indent=indent).encode()))


def test_a_history_file_has_limits_on_its_messages_values_and_wide_text(local, limit):
    document = history("a") | {"chatledger": {"after": [{"role": "user"}]}}
    with pytest.raises(LimitError, match=r"the file: .* 2 messages; raise `max_messages`"):
        local.import_history(jsonl(document), max_messages=2)
    local.import_history(jsonl(document), max_messages=3)
    limit(history_file_bytes=0)
    local.import_history(jsonl(history("a")), max_bytes=250)
    with pytest.raises(LimitError, match="emoji"):
        local.import_history(jsonl(history("🙂")), max_bytes=250)
    limit(imported_messages=0)
    with pytest.raises(LimitError, match=r"the file: .* 30 JSON values"):
        local.import_history(jsonl(document | {"junk": [0] * 30}), max_messages=3)


def test_bad_arguments_are_named(local, tmp_path):
    with pytest.raises(StorageError, match="No such file") as caught:
        local.import_file(tmp_path / "missing.json")
    assert str(caught.value).count("missing.json") == 1
    with pytest.raises(InvalidInputError, match="format: expected one of"):
        local.import_file(array(), format="csv")
    with pytest.raises(InvalidInputError, match="depth"):
        ImportLimits(depth=0)


@pytest.mark.parametrize("wrap", [lambda file: file, Pipe])
def test_a_zip_gives_all_its_conversation_files(local, wrap):
    members = {
        "export/conversations-000.json": array(chatgpt("ab")),
        "export/conversations-001.json": array(chatgpt("ab", id="c2")),
        "export/shared_conversations.json": array({"id": "x"}),
        "__MACOSX/export/._conversations-000.json": io.BytesIO(b"\0\5"),
    }
    assert counts(local.import_file(wrap(zipped(members)))) == (2, 0, 0)


def test_a_damaged_file_in_a_zip_does_not_hide_the_next(local):
    members = {f"conversations-{n}.json": array(chatgpt("ab", id=n)) for n in "123"}
    data = bytearray(zipped(members).getvalue())
    data[data.index(b"conversations-2.json") + 60] ^= 255
    report = local.import_file(io.BytesIO(data))
    assert [entry.key for entry in report.imported] == ["chatgpt:1", "chatgpt:3"]
    assert [entry.place for entry in report.failed] == ["the file/conversations-2.json"]


def test_the_zip_of_openais_privacy_portal_is_read_within_one_limit(local):
    members = {
        f"User Online Activity/Conversations__x-chatgpt-000{n}.zip": zipped(
            {"conversations-000.json": array(chatgpt("ab", id=n) | {"title": "x" * 5000})}
        )
        for n in "12"
    }
    data = zipped(members | {"User Online Activity/Files__x.zip": io.BytesIO(b"PK")}).getvalue()
    limited = local.import_file(io.BytesIO(data), limits=ImportLimits(unpacked_bytes=9000))
    assert (counts(limited), "unpacked_bytes" in limited.failed[0].reason) == ((1, 0, 1), True)
    assert counts(local.import_file(io.BytesIO(data))) == (1, 1, 0)
    with pytest.raises(FormatError, match="has no conversations"):
        local.import_file(zipped({"conversations.zip": io.BytesIO(data)}))


def test_a_closed_file_is_refused(local):
    session, file = local.create_session().session_id, io.BytesIO()
    file.close()
    for call in (
        lambda: local.import_file(file),
        lambda: local.import_history(file),
        lambda: local.export_file(file, format="markdown"),
        lambda: local.export_history(session, file),
    ):
        with pytest.raises(InvalidInputError, match="closed"):
            call()


def test_an_unpacked_export_gives_its_conversations_and_names_the_other_files(local, tmp_path):
    (tmp_path / "conversations.json").write_bytes(array(chatgpt("ab")).getvalue())
    (tmp_path / "user.json").write_text("{}")
    report = local.import_file(tmp_path)
    assert counts(report) == (1, 1, 0)
    assert report.skipped[0].place.endswith("user.json")


def test_progress_rises_to_the_size_of_the_source(local):
    file, seen = jsonl(*(request(str(n) * HEAD_BYTES) for n in range(30))), []
    local.import_file(file, progress=lambda *step: seen.append(step))
    size = len(file.getvalue())
    assert seen == sorted(seen)
    assert seen[0][0] < size
    assert seen[-1] == (size, size)


@pytest.mark.parametrize("container", [array, jsonl])
@pytest.mark.parametrize(
    ("name", "limit", "line"),
    [
        ("conversation_bytes", 1000, request("x" * 1000)),
        ("depth", 5, request("x", metadata=[[[[[[]]]]]])),
    ],
)
def test_a_conversation_past_a_limit_is_refused_alone(local, container, name, limit, line):
    limits = ImportLimits(**{name: limit})
    with pytest.raises(LimitError, match=name):
        local.import_file(container(line), limits=limits)
    report = local.import_file(container(request("a"), line, request("b")), limits=limits)
    assert counts(report) == (2, 0, 1)
    assert counts(local.import_file(container(line))) == (1, 0, 0)


@pytest.mark.parametrize(
    "record",
    [
        request(*"abcd"),
        chatgpt("abcd"),
        open_webui("abcd"),
        claude(said("1", "assistant", "", content=[{"type": "tool_result"}] * 4)),
        {"conversations": [{"from": "human", "value": "a"}] * 4},
        history("a", "b"),
        {"contents": [{"role": "user", "parts": [{"functionResponse": {"name": "f"}}] * 4}]},
    ],
)
def test_a_conversation_of_too_many_messages_is_refused(local, record):
    [failure] = local.import_file(jsonl(record), limits=ImportLimits(max_messages=3)).failed
    assert "raise `max_messages`" in failure.reason
    assert local.import_file(jsonl(record), limits=ImportLimits(max_messages=4)).imported


@pytest.mark.parametrize("container", [array, jsonl])
def test_values_count_towards_the_limit_but_commas_in_text_do_not(local, limit, container):
    limit(imported_messages=1)
    file = container(request("a", junk=[0] * 20), request('\\",[{' * 20))
    report = local.import_file(file, limits=ImportLimits(max_messages=2))
    assert (counts(report), report.imported[0].place[-1]) == ((1, 0, 1), "2")
    assert "20 JSON values; raise `max_messages`" in report.failed[0].reason


@pytest.mark.parametrize("shift", range(8))
def test_brackets_quotes_and_backslashes_at_the_edge_of_a_read_stay_text(local, shift):
    start = len(array(request("")).getvalue().partition(b'""')[0]) + 1
    text = "x" * (HEAD_BYTES - start - shift) + '\\"]}\\'
    first, _ = local.import_file(array(request(text), request("b"))).imported
    assert texts(local, first.session_id) == [text]


@pytest.mark.parametrize("item", [b"null", b'"a]"', b'{"a": NaN}', b'{"a": "\xed\xa0\x80"}'])
def test_an_item_that_is_no_conversation_spoils_only_itself(local, item):
    data = array(request("a"), "here", request("b")).getvalue().replace(b'"here"', item)
    report = local.import_file(io.BytesIO(data))
    assert (counts(report), report.failed[0].place) == ((2, 0, 1), "the file, conversation 2")


@pytest.mark.parametrize("end", [b"", b", ", b"}", b"]]", b"] junk", b', "a'])
def test_an_array_that_ends_badly_is_reported(local, end):
    report = local.import_file(io.BytesIO(array(request("a")).getvalue()[:-1] + end))
    assert counts(report) == (1, 0, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_damaged_bytes_are_refused_and_not_replaced(local, encoding):
    def saved(*records):
        text = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
        return io.BytesIO(text.encode(encoding, "surrogatepass"))

    report = local.import_file(saved(request("a"), request("b\ud83d"), request("c")))
    assert (counts(report), "not UTF-" in report.failed[0].reason) == ((2, 0, 1), True)
    with pytest.raises(FormatError, match="not UTF-"):
        local.import_history(saved(history("b\ud83d")))


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [
        (b'{"version":1,"messages":[', b'{"message":{"content":""}}', b"]}"),
        (b'{"messages":[', b'{"role":"user","content":""}', b"]}"),
    ],
)
def test_too_many_tiny_messages_are_counted_before_any_is_parsed(local, start, item, end):
    """The syntax error in the first would be the cause if it had been read."""
    file = io.BytesIO(start + b"?" + b",".join([item] * (10**6 // 2 + 1)) + end)
    with pytest.raises(LimitError, match="JSON values; raise `max_messages`"):
        local.import_file(file)


def test_a_zip_that_unpacks_too_far_is_refused(local):
    file = zipped({"conversations.json": array(request("x" * 10_000))})
    with pytest.raises(LimitError, match="unpacked_bytes"):
        local.import_file(file, limits=ImportLimits(unpacked_bytes=5000))


@pytest.mark.parametrize("start", [b"[", b'{"messages":'])
def test_endless_nesting_is_refused(local, start):
    with pytest.raises(LimitError, match="nested"):
        local.import_file(io.BytesIO(start + b"[" * 200_000))


@pytest.mark.parametrize("container", [array, jsonl])
def test_a_huge_conversation_is_refused_before_it_fills_memory(local, container):
    file = container(request("x" * 2**25))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError):
            local.import_file(file, limits=ImportLimits(conversation_bytes=2**20))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("packer", [gzip, lzma])
def test_a_packed_stream_that_breaks_off_or_is_damaged_is_reported(local, packer):
    packed = packer.compress(jsonl(history("a", "b")).getvalue())
    for read in (local.import_file, local.import_history):
        for data in (packed[:-30], packed[:12] + b"\xff" * 30 + packed[42:]):
            with pytest.raises(StorageError, match="the file: cannot read it"):
                read(packer.open(io.BytesIO(data)))


def test_what_is_no_binary_file_of_the_right_direction_is_refused(local):
    local.create_session(key="chat")
    with tempfile.NamedTemporaryFile("w+") as text:
        for source in (text, SimpleNamespace(write=len), "\ud800"):
            for read in (local.import_file, local.import_history):
                with pytest.raises(InvalidInputError):
                    read(source)
        for target in (text, Pipe(io.BytesIO()), "\ud800"):
            with pytest.raises(InvalidInputError):
                local.export_history("chat", target)

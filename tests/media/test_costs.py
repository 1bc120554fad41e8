"""What each call reads, and how much of it at once."""

import io
import tracemalloc
import uuid
from contextlib import contextmanager

import pytest
from sqlalchemy import CursorResult

from chatledger import ChatMessage, Message, OpaquePart, Repository, ToolCall
from tests.contract.helpers import chat, user
from tests.databases import execute, plain_engine
from tests.media.samples import photo
from tests.sealed import only_plain
from tests.storage.statements import recorded

INLINE = 80_000  # A photo's length in base64.
BATCH = 3 * INLINE


@contextmanager
def bytes_read():
    """Collects how many bytes each fetch took from the driver."""
    fetches = []

    def counting(name):
        fetch = getattr(CursorResult, name)

        def counted(*args, **kwargs):
            got = fetch(*args, **kwargs)
            rows = [got or ()] if name == "_fetchone_impl" else got
            fetches.append(sum(map(length, rows)))
            return got

        return counted

    def iterating(result):
        fetches.append(0)
        here = len(fetches) - 1
        for row in iterate(result):
            fetches[here] += length(row)
            yield row

    def length(row):
        return sum(len(value) if hasattr(value, "__len__") else 8 for value in row)

    iterate = CursorResult._fetchiter_impl
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_fetchone_impl", "_fetchmany_impl", "_fetchall_impl"):
            patch.setattr(CursorResult, name, counting(name))
        patch.setattr(CursorResult, "_fetchiter_impl", iterating)
        yield fetches


@pytest.fixture(autouse=True)
def _small_batches(limit):
    limit(batch_bytes=BATCH, longest_searched_in_a_batch=INLINE // 2)


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("media", [pytest.param(None, marks=only_plain), "database"])
def test_calls_read_no_more_than_they_need_and_a_batch_at_a_time(empty_url, media, count):
    # On a host's engine every statement passes through SQLAlchemy, where it is counted.
    with Repository(plain_engine(empty_url), media=media) as root:
        root.upgrade()
        repo = root.for_owner(uuid.uuid4().hex)
        stored = chat(repo, *(photo(n, INLINE * 3 // 4) for n in range(count)))
        one = INLINE * 3 // 4 if media else INLINE
        first = stored[0].message_id

        def photos_read(call, *args, **kwargs):
            with bytes_read() as fetches:
                call(*args, **kwargs)
            assert max(fetches) <= BATCH
            return sum(fetches) // one

        inline = 0 if media else 1
        assert photos_read(repo.list_messages, "chat", last=2) == 2
        assert photos_read(repo.list_messages, "chat", last=2, load_media=False) == 2 * inline
        assert photos_read(repo.get_message, "chat", first) == 1
        assert photos_read(repo.get_message, "chat", first, load_media=False) == inline
        assert photos_read(repo.search, "look", limit=1) == 1 + inline  # And one to see the end.
        assert photos_read(repo.search, "look", limit=1, load_media=False) == 2 * inline
        assert photos_read(repo.search, "absent") <= count * inline
        assert photos_read(repo.export_file, io.BytesIO(), format="chatledger") == count
        assert photos_read(root.enable_search_index) <= count * inline
        assert photos_read(repo.search, "absent") == 0
        assert photos_read(repo.fork_session, "chat") == count * inline
        assert photos_read(repo.compact_messages, "chat", "summary") == 0
        assert photos_read(repo.erase_owner) == 0


def test_a_large_append_is_written_in_batches_and_kept_in_order(url):
    with Repository(plain_engine(url)) as root, recorded() as statements:
        repo = root.for_owner(uuid.uuid4().hex)
        stored = chat(repo, *(photo(n, INLINE * 3 // 4) for n in range(7)))
        assert repo.list_messages("chat") == stored
    assert max(len(repr(parameters)) for _, parameters in statements) < BATCH


def test_pages_keep_a_summary_in_its_place(url):
    with Repository(url) as root:
        repo = root.for_owner(uuid.uuid4().hex)
        call = ChatMessage(role="assistant", tool_calls=[ToolCall(id="1", name="f")])
        result = ChatMessage(role="tool", tool_call_id="1", content="x" * BATCH)
        stored = chat(repo, user("x" * BATCH), call, result, user("next"))
        repo.compact_messages("chat", "y" * BATCH, before=stored[3].message_id)
        source, fork = (
            [m.to_model() for m in repo.list_messages(session, include_compacted=True)]
            for session in ("chat", repo.fork_session("chat").session_id)
        )
    assert (len(fork), fork == source) == (5, True)


def test_a_row_says_whether_it_holds_a_providers_summary(repo, url):
    block = OpaquePart(provider="anthropic", data={"type": "compaction", "content": "so far"})
    first, second = chat(repo, Message(role="assistant", parts=[block]), user("next"))
    query = (
        f"SELECT message_id FROM chatledger_messages WHERE owner = '{repo.owner}' AND holds_summary"
    )
    assert execute(url, query) == [(first.message_id,)]
    repo.update_message("chat", first.message_id, parts=[])
    repo.update_message("chat", second.message_id, parts=[block])
    assert execute(url, query) == [(second.message_id,)]


@pytest.mark.parametrize("media", [None, "database"])
def test_applying_a_plan_holds_a_batch_of_its_photos_at_a_time(media):
    with Repository("sqlite://", media=media) as repo:
        repo.upgrade()
        chat(repo, *(photo(n, INLINE * 3 // 4) for n in range(100)))
        plan = repo.plan_compaction("chat")
        tracemalloc.start()
        try:
            repo.apply_compaction(plan, "summary")
            assert tracemalloc.get_traced_memory()[1] < 50 * INLINE
        finally:
            tracemalloc.stop()

import pytest
from sqlalchemy import select, text
from sqlalchemy.dialects import sqlite

from chatledger import Message, Parts, TextPart, ToolCall, ToolCalls, metadata
from tests.contract.helpers import calling, chat
from tests.databases import plain_engine

MESSAGES = metadata.tables["chatledger_messages"]


def test_the_table_mirrors_message():
    ours = {"tiebreak", "holds_summary", "media_bytes", "kept_through", "followed"}
    assert set(MESSAGES.c.keys()) == Message.model_fields.keys() - {"variants"} | ours


@pytest.mark.parametrize(
    ("column", "stored", "expected"),
    [
        (Parts(), '[{"type": "text", "text": "é"}]', [TextPart(text="é")]),
        (ToolCalls(), b'[{"id": "c", "name": "f"}]', [ToolCall(id="c", name="f")]),
        *((kind(), empty, []) for kind in (Parts, ToolCalls) for empty in (None, "null", b"null")),
    ],
)
def test_json_columns_read_text_bytes_and_null(column, stored, expected):
    assert column.result_processor(sqlite.dialect(), None)(stored) == expected


def test_plain_sql_and_core_can_read_messages(repo, url, backend):
    _, call = chat(repo, "héllo 😀", calling("c1"))
    first_id = "json_extract(tool_calls, '$[0].id')"
    if backend in ("postgres", "citus"):
        first_id = "tool_calls -> 0 ->> 'id'"
    query = (
        f"SELECT content, {first_id} FROM chatledger_messages WHERE owner = :o ORDER BY position"
    )
    with plain_engine(url).connect() as connection:
        asked, answered = connection.execute(text(query), {"o": repo.owner})
        assert (asked[0], answered[1].strip('"')) == ("héllo 😀", "c1")
        typed = select(MESSAGES.c.tool_calls).where(MESSAGES.c.message_id == call.message_id)
        assert connection.scalar(typed) == call.tool_calls

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Column, Integer, MetaData, Table, event, inspect, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from chatledger import (
    Message,
    OpaquePart,
    Repository,
    SchemaError,
    TextPart,
    include_object,
    metadata,
)
from chatledger.db import migrating as schema
from chatledger.db.engines import driver_url
from tests.contract.helpers import chat, texts
from tests.databases import execute, new_database, plain_engine

CHECKOUT = Path(__file__).parents[2]
NOTE_COLUMN = """    *_required(AnyText, "note", default="('')"),\n"""
OUR_TABLES = sorted(["chatledger_alembic_version", *metadata.tables])


def alembic(url, *arguments, cwd=CHECKOUT, checkout=CHECKOUT, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "alembic", "-c", checkout / "alembic.ini", *arguments],
        env={**os.environ, "CHATLEDGER_URL": url, **variables},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tables(url, schema=None):
    return sorted(inspect(plain_engine(url)).get_table_names(schema))


def layout(url):
    """All that the database says of our tables, constraint names and partial indexes included."""
    found = inspect(plain_engine(url))
    readers = found.get_columns, found.get_pk_constraint, found.get_foreign_keys, found.get_indexes
    return json.dumps([[read(table) for read in readers] for table in metadata.tables], default=str)


def test_the_migrations_give_exactly_the_declared_tables(root, empty_url, backend, tmp_path):
    with new_database(backend, tmp_path) as declared:
        metadata.create_all(plain_engine(declared))
        assert layout(empty_url) == layout(declared)
    assert tables(empty_url) == OUR_TABLES


def test_head_is_the_last_revision():
    assert max(schema.REVISIONS.glob("*.py")).name.startswith(schema.HEAD)


def test_alembic_upgrades_checks_and_downgrades_beside_a_hosts_table(empty_url):
    with plain_engine(empty_url).begin() as connection:
        connection.execute(text("CREATE TABLE orders (id INTEGER)"))
    alembic(empty_url, "upgrade", "head")
    with Repository(empty_url) as repo:
        chat(repo, "hi")
        repo.enable_search_index()
    alembic(empty_url, "check")
    alembic(empty_url, "downgrade", "base")
    assert tables(empty_url) == ["chatledger_alembic_version", "orders"]


def test_offline_sql_builds_a_working_database_and_takes_a_percent_sign(empty_url, backend):
    url = make_url(empty_url)
    if backend != "sqlite":
        url = url.set(password="100%sure")
    script = alembic(url.render_as_string(hide_password=False), "upgrade", "head", "--sql")
    with plain_engine(empty_url, isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in filter(str.strip, script.split(";")):
            connection.exec_driver_sql(statement)
    with Repository(empty_url) as repo:
        assert texts(chat(repo, "hi")) == ["hi"]


def test_alembic_defaults_to_a_sqlite_file(tmp_path):
    alembic("", "upgrade", "head", cwd=tmp_path)
    assert tables(f"sqlite:///{tmp_path}/chatledger.db") == OUR_TABLES


@pytest.mark.parametrize("command", ["current", "check"])
def test_alembic_creates_no_file_but_to_upgrade(tmp_path, command):
    with pytest.raises(AssertionError, match="does not exist"):
        alembic("", command, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_eight_processes_upgrade_one_database(empty_url):
    script = """
import sys, alembic.script, chatledger
repo = chatledger.Repository(sys.argv[1])
print(flush=True), input()
repo.upgrade()
repo.create_session()
"""
    command = [sys.executable, "-c", script, empty_url]
    workers = [subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0) for _ in range(8)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.write(b"\n")
    for worker in workers:
        worker.communicate()
    assert [worker.returncode for worker in workers] == [0] * 8


@pytest.mark.parametrize(
    ("revision", "advice"),
    [
        (None, "no chatledger schema.*upgrade"),
        ("0000", "older.*upgrade"),
        ("9999", "newer.*install"),
    ],
)
def test_a_wrong_schema_says_what_to_do(connect, empty_url, revision, advice):
    if revision:
        connect(empty_url).upgrade()
        with plain_engine(empty_url).begin() as connection:
            connection.execute(text(f"UPDATE {OUR_TABLES[0]} SET version_num = '{revision}'"))
    with pytest.raises(SchemaError, match=advice):
        connect(empty_url).list_sessions()
    assert tables(empty_url) == (OUR_TABLES if revision else [])


def test_a_hosts_autogenerate_leaves_our_tables_alone(root, empty_url):
    root.enable_search_index()
    hosts = MetaData()
    Table("orders", hosts, Column("id", Integer))
    with plain_engine(empty_url).connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_object": include_object})
        assert [change[0] for change in compare_metadata(context, hosts)] == ["add_table"]


def test_upgrade_runs_inside_a_hosts_transaction(empty_url):
    engine = plain_engine(empty_url)
    with engine.begin() as connection:
        Repository(engine).using(connection).upgrade()
    assert texts(chat(Repository(engine), "hi")) == ["hi"]


@pytest.fixture
def other_schema(empty_url, backend):
    if backend == "sqlite":
        pytest.skip("SQLite's schemas are attached files; see the next test")
    name = f"Chat-{uuid.uuid4().hex[:8]}"
    yield name
    if backend == "mysql":
        with plain_engine(empty_url).begin() as connection:
            connection.execute(text(f"DROP DATABASE `{name}`"))


def use_everything(repo):
    repo.upgrade()
    chat(repo, "hi")
    repo.enable_search_index()
    repo.fork_session("chat")
    assert len(repo.search("hi").items) == 2
    assert repo.erase_owner().messages == 2


def test_the_tables_can_live_in_another_schema(connect, empty_url, other_schema):
    use_everything(connect(empty_url, schema=other_schema))
    assert tables(empty_url) == []
    for command in (["check"], ["downgrade", "base"], ["upgrade", "head"]):
        alembic(empty_url, *command, CHATLEDGER_SCHEMA=other_schema)
    assert tables(empty_url, other_schema) == OUR_TABLES


def test_the_tables_can_live_in_an_attached_sqlite_file(tmp_path):
    engine = plain_engine(f"sqlite:///{tmp_path}/main.db")
    attach = "ATTACH ? AS chats", [str(tmp_path / "chats.db")]
    event.listen(engine, "connect", lambda connection, _: connection.execute(*attach))
    use_everything(Repository(engine, schema="chats"))
    assert inspect(engine).get_table_names() == []


def test_upgrade_runs_inside_an_async_hosts_revision(empty_url, run):
    async def migrate():
        engine = create_async_engine(driver_url(empty_url, is_async=True))
        async with engine.begin() as connection:
            await connection.run_sync(lambda bind: Repository(bind.engine).using(bind).upgrade())
        await engine.dispose()

    run(migrate())
    assert tables(empty_url) == OUR_TABLES


def test_a_new_column_takes_the_model_the_table_and_a_revision(tmp_path):
    for name in ("src", "migrations"):
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    shutil.copy(CHECKOUT / "alembic.ini", tmp_path)
    alembic("", "upgrade", "head", cwd=tmp_path, checkout=tmp_path)
    for file, line, added in [
        ("models/messages.py", "    line: Int64 = 0\n", '    note: Text = ""\n'),
        ("db/schema.py", '    *_required(String(16), "role"),\n', NOTE_COLUMN),
    ]:
        source = tmp_path / "src/chatledger" / file
        source.write_text(source.read_text().replace(line, line + added))
    generate = "revision", "--autogenerate", "--rev-id", "1001", "-m", "note"
    for command in (generate, ("upgrade", "head")):
        alembic("", *command, cwd=tmp_path, checkout=tmp_path)
    script = """
from chatledger import Message, Repository
repo = Repository("sqlite:///chatledger.db")
repo.create_session(key="chat")
repo.append("chat", Message(role="user", content="a", note="nul \\0"), Message(role="user"))
repo.fork_session("chat", key="fork")
assert repo.get_context("fork", max_tokens=99).messages[0].text == "a"
print([message.note for message in repo.list_messages("fork")])
"""
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "src")}
    notes = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables)
    assert notes.strip() == rb"['nul \x00', '']"


def test_a_schema_that_a_later_release_has_added_to_still_works(root, empty_url, connect):
    execute(empty_url, "ALTER TABLE chatledger_messages ADD COLUMN later INTEGER")
    execute(empty_url, f"UPDATE {OUR_TABLES[0]} SET version_num = '1001'")
    repo = connect(empty_url)
    repo.upgrade()
    alembic(empty_url, "upgrade", "head")
    assert texts(chat(repo, "hi")) == ["hi"]
    assert execute(empty_url, f"SELECT * FROM {OUR_TABLES[0]}") == [("1001",)]


@pytest.mark.parametrize(
    "use",
    [
        lambda repo, message: repo.branch("chat", message.message_id),
        lambda repo, _: repo.set_state(None, {"a": 1}),
        lambda repo, _: repo.append("chat", Message(role="assistant", cost=0)),
    ],
    ids=["variant", "state", "cost"],
)
def test_a_downgrade_refuses_to_lose_data(empty_url, use):
    with Repository(empty_url) as repo:
        repo.upgrade()
        use(repo, *chat(repo, "hi"))
        before = layout(empty_url)
        with pytest.raises(AssertionError, match="no place for"):
            alembic(empty_url, "downgrade", "0001")
        repo.upgrade()  # MariaDB has committed the step down to 0002.
        assert layout(empty_url) == before


def test_a_downgrade_keeps_the_messages_and_an_upgrade_can_be_run_again(empty_url):
    with Repository(empty_url) as repo:
        repo.upgrade()
        stored = chat(repo, "hi")
    alembic(empty_url, "downgrade", "0001")
    assert len(tables(empty_url)) == 3
    for _ in range(2):  # As after a kill on MariaDB, which keeps the steps but not the number.
        execute(empty_url, f"UPDATE {OUR_TABLES[0]} SET version_num = '0001'")
        with Repository(empty_url) as repo:
            repo.upgrade()
            assert repo.list_messages("chat") == stored


def test_an_upgrade_lets_a_writer_that_holds_a_session_finish(empty_url, backend):
    if backend != "postgres":
        pytest.skip("only PostgreSQL keeps one table locked while it waits for another")
    alembic(empty_url, "upgrade", "0001")
    waiting = """SELECT 1 FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'"""
    with Repository(empty_url) as repo, ThreadPoolExecutor() as pool:
        with plain_engine(empty_url).begin() as writer:
            writer.exec_driver_sql("UPDATE chatledger_sessions SET version = version + 1")
            upgrade = pool.submit(repo.upgrade)
            while not (upgrade.done() or execute(empty_url, waiting)):
                time.sleep(0.01)
            writer.exec_driver_sql("LOCK chatledger_messages IN ROW EXCLUSIVE MODE NOWAIT")
        upgrade.result()
        assert texts(chat(repo, "hi")) == ["hi"]


def test_the_upgrade_tidies_what_the_first_release_left_behind(empty_url, clock):
    def block(content):
        data = {"type": "compaction", "content": content}
        return Message(role="assistant", parts=[OpaquePart(provider="anthropic", data=data)])

    def column(name, table):
        return [row[0] for row in execute(empty_url, f"SELECT {name} FROM chatledger_{table}")]

    with Repository(empty_url) as repo:
        repo.upgrade()
        quoting = Message(role="user", parts=[TextPart(text='{"type":"compaction","content":"a"}')])
        summary, *_ = chat(repo, block("So far"), block(""), block(None), quoting)
        chat(repo, key="idle")
        for session in ("chat", None):
            repo.set_state(session, {"kept": 1})
        with repo.stream_message("chat", save_interval=0) as reply:
            reply.add_text("So far")
            for statement in (
                "UPDATE chatledger_messages SET holds_summary = false",
                "INSERT INTO chatledger_state VALUES ('', 7, 'orphan', 'j1')",
                "INSERT INTO chatledger_asides VALUES ('', 7, 1, 0, 1, 0, 0, 0)",
                "INSERT INTO chatledger_deltas VALUES ('', 7, 1, 1, 'purged')",
                f"INSERT INTO chatledger_deltas VALUES ('', {summary.session_id},"
                f" {summary.message_id}, 1, 'edited')",
                f"UPDATE {OUR_TABLES[0]} SET version_num = '0002'",
            ):
                execute(empty_url, statement)
            clock.now += 2000
            repo.upgrade()
            assert column("message_id", "deltas") == [reply.message.message_id]
        assert (column("count(*)", "state"), column("line", "asides")) == ([2], [])
        assert column("message_id", "messages WHERE holds_summary") == [summary.message_id]
        assert column("count(*)", f"sessions WHERE written_at = {clock.now}") == [1]

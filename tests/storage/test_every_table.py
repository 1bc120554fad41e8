"""Whatever is stored takes part in everything. A new table must, or must say here why not."""

import io
from base64 import b64encode

import pytest
from sqlalchemy import select, text

from chatledger import Embedder, ImagePart, Repository, Usage, metadata
from tests.contract.helpers import assistant, chat, user
from tests.databases import plain_engine

OLD, NEW = [b"o" * 32], [b"n" * 32]
OF_DATABASE = dict.fromkeys(("keys", "media_claims"), "it describes this database, not an owner")
RECEIPTS = {"spend_receipts": "it holds digests of calls, and belongs to no owner"}
LEDGER = dict.fromkeys(("spend", "spend_totals"), "spend stays with who spent it")
INDEX = {"segments": "it is derived, and made again when it is needed"}
LIVE = {"deltas": "a copy has a streaming reply's text in its row"}
SHARED = dict.fromkeys(("media", "media_chunks"), "the owner has each file once")
UNOWNED = OF_DATABASE | RECEIPTS
EXEMPT = {
    "encryption": UNOWNED
    | dict.fromkeys(("asides", "media", "spend", "spend_totals"), "it holds no text"),
    "backup": OF_DATABASE | INDEX | LIVE | {"spend_totals": "it is derived from `spend`"},
    "fork": UNOWNED
    | (LEDGER | INDEX | LIVE | SHARED)
    | dict.fromkeys(("asides", "runs", "state"), "a fork has only the current line's messages"),
    "move": UNOWNED | LEDGER | INDEX | LIVE,
    "purge": UNOWNED | LEDGER,
    "erase": UNOWNED,
}
TABLES = {name.removeprefix("chatledger_"): table for name, table in metadata.tables.items()}


def rows(url, owner=None):
    with plain_engine(url).connect() as connection:
        found = {
            name: connection.execute(select(text("*")).select_from(table)).mappings().all()
            for name, table in TABLES.items()
        }
    named = owner, owner and owner.encode()
    return {n: [r for r in of if not owner or r["owner"] in named] for n, of in found.items()}


def holding(url, owner=None):
    return {name for name, found in rows(url, owner).items() if found}


def due(job):
    return TABLES.keys() - EXEMPT[job].keys()


@pytest.fixture
def opened(empty_url):
    """Opens a repository in which ann's one session has rows in every table that it can."""
    embedder = Embedder("fake", lambda texts: [[1.0, 2.0]] * len(texts))
    photo = ImagePart(data=b64encode(b"secret" * 9000).decode(), mime_type="image/png")

    def opened(**options):
        return Repository(empty_url, media="database", embedder=embedder, **options)

    with opened() as root:
        root.upgrade()
        root.for_owner("gone").record_usage(Usage(cost=1), model="m")
        root.for_owner("gone").erase_owner()
        ann = root.for_owner("ann")
        replies = [assistant("secret", usage=Usage(total_tokens=1))] * 300
        last = chat(ann, user("secret", parts=[photo]), *replies)[-1]
        ann.update_session("chat", title="secret")
        ann.branch("chat", last.message_id)
        ann.set_state("chat", {"name": "secret"})
        ann.record_run("chat", "run", status="failed", error="secret")
        ann.update_index()
        ann.usage()
        with ann.stream_message("chat", save_interval=0) as reply:
            reply.add_text("secret")
            left = rows(empty_url)["deltas"]
        with plain_engine(empty_url).begin() as connection:  # As a killed writer leaves it.
            c = TABLES["messages"].c
            blank = TABLES["messages"].update().where(c.message_id == reply.message.message_id)
            connection.execute(blank.values(status="streaming", content=""))
            connection.execute(TABLES["deltas"].insert(), [{**r, "owner": "ann"} for r in left])
    assert holding(empty_url, "ann") == TABLES.keys() - UNOWNED.keys(), "fill the new table here"
    return opened


def test_each_exemption_names_a_table():
    assert {name for names in EXEMPT.values() for name in names} <= TABLES.keys()


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_the_owner_leads_each_key_as_isolation_and_citus_need(table):
    keys = (
        table.primary_key,
        *table.foreign_key_constraints,
        *(i for i in table.indexes if i.unique),
    )
    assert {key.columns[0].name for key in keys} == {"owner"}


def test_citus_spreads_every_table(backend, empty_url):
    if backend != "citus":
        pytest.skip("this needs a cluster")
    with Repository(empty_url) as root, plain_engine(empty_url).connect() as connection:
        root.upgrade()
        root.distribute(shard_count=2)
        spread = text("SELECT CAST(logicalrelid AS TEXT) FROM pg_dist_partition")
        assert set(connection.scalars(spread)) == set(metadata.tables)


def test_encryption_and_rotation_rewrite_all_text(opened, empty_url):
    def cells():
        found = rows(empty_url, "ann").items()
        return {n: {repr(cell) for row in of for cell in row.values()} for n, of in found}

    with opened() as root:
        root.for_owner("ann").put_media(b"secret" * 9000, "text/secret")
    stages = [cells()]
    for keys in OLD, NEW + OLD:
        with opened(keys=keys) as root:
            root.reencrypt()
            root.update_index(all_owners=True)
        stages.append(cells())
    plain, sealed, rotated = stages
    assert not [name for name in TABLES if "secret" in "".join(sealed[name] | rotated[name])]
    for name in due("encryption"):
        assert sealed[name] - plain[name], name
        assert not {c for c in (sealed[name] - plain[name]) & rotated[name] if len(c) > 30}, name


def test_a_backup_restores_every_table(opened, empty_url, tmp_path):
    with opened() as root:
        root.export_file(file := io.BytesIO(), format="chatledger", all_owners=True)
    with Repository(url := f"sqlite:///{tmp_path}/copy.db", media="database") as copy:
        copy.upgrade()
        copy.import_file(io.BytesIO(file.getvalue()), all_owners=True)
    before, after = rows(empty_url), rows(url)
    assert {n: len(after[n]) for n in due("backup")} == {n: len(before[n]) for n in due("backup")}


def test_a_fork_a_move_and_a_purge_reach_every_table(opened, empty_url):
    with opened() as root:
        ann, bob, before = root.for_owner("ann"), root.for_owner("bob"), rows(empty_url, "ann")
        fork = ann.fork_session("chat").session_id
        found = rows(empty_url).items()
        assert {n for n, of in found if any(r.get("session_id") == fork for r in of)} == due("fork")
        ann.purge_session(fork)
        root.move_session("chat", from_owner="ann", to_owner="bob")
        moved = rows(empty_url, "bob")
        assert {n: len(moved[n]) for n in due("move")} == {n: len(before[n]) for n in due("move")}
        assert holding(empty_url, "ann") == LEDGER.keys()
        bob.update_index()
        bob.purge_session("chat")
        assert not holding(empty_url, "bob") & due("purge")


def test_an_erasure_reaches_every_table(opened, empty_url):
    with opened() as root:
        root.for_owner("ann").erase_owner()
    assert not holding(empty_url, "ann") & due("erase")

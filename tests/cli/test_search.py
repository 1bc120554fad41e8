from tests.contract.helpers import calling, chat, user


def test_search_ranks_on_request(cli, db):
    chat(db, "My invoices go to Zoë.", "Thanks")
    assert cli("search", "which", "invoice").out == ""
    hits = cli("search", "--rank", "which", "invoice", "--json").json["items"]
    assert [hit["snippet"] for hit in hits] == ["My invoices go to Zoë.", "Thanks"]
    assert "Zoë" in cli("search", "--prefix", "invo").out
    assert cli("search", "--rank", "--prefix", "invo").status == 2


def test_a_sub_agents_hit_is_shown_under_its_call(cli, db):
    chat(db, "q")
    with db.start_run("chat") as run:
        run.append(calling("c7"))
        with run.start_run(name="researcher", call_id="c7") as child:
            child.append(user("tide tables"))
    _, heading, facts, snippet = cli("search", "tide").out.splitlines()
    assert all(part in heading for part in ("sub-agent researcher", "c7"))
    assert ("variant" in facts, snippet) == (False, "    tide tables")

"""Measure chatledger in databases made for the purpose, and print Markdown tables."""

import argparse
import asyncio
import json
import sys
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks import (
    chart,
    conversation_stores,
    encryption,
    following,
    growth,
    history,
    langgraph,
    loop,
    machine,
    peers,
    quota,
    recall,
    search,
    size,
    startup,
    turns,
    upgrade,
)
from benchmarks.databases import MARIADB, POSTGRES, SQLITE, Lab
from benchmarks.timing import Table

# They run in this order: `search` comes after `growth`, as it indexes the table that they share.
SECTIONS = {
    "peers": peers,
    "adapters": conversation_stores,
    "growth": growth,
    "turns": turns,
    "loop": loop,
    "following": following,
    "size": size,
    "langgraph": langgraph,
    "history": history,
    "startup": startup,
    "search": search,
    "recall": recall,
    "encryption": encryption,
    "quota": quota,
    "upgrade": upgrade,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--quick", action="store_true", help="tiny sizes, to check that everything runs")
    add("--postgres", metavar="URL", help="a server on which databases may be created")
    add("--mysql", metavar="URL", help="the same for MariaDB, which not every section uses")
    add("--no-sqlite", action="store_true", help="use only the servers")
    add("--folder", type=Path, help="for the SQLite files (default: the temporary folder)")
    add("--json", type=Path, metavar="FILE", help="also write the results here; times in seconds")
    add("--chart", type=Path, metavar="FILE", help="draw the results of `peers` as SVG")
    choices = {"peer": list(peers.PEERS), "column": peers.COLUMNS, "mode": ["sync", "async"]}
    for name, values in choices.items():
        add(f"--{name}", action="append", choices=values, help="only this in `peers`; repeatable")
    options = parser.parse_args()
    for name, values in choices.items():
        chosen = getattr(options, name) or values
        setattr(options, name, [value for value in values if value in chosen])
    options.sections = options.sections or list(SECTIONS)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    if options.chart and "peers" not in options.sections:
        parser.error("--chart needs the section `peers`")
    if options.no_sqlite and not options.postgres:
        parser.error("--no-sqlite needs --postgres")
    return options


async def main(options: argparse.Namespace) -> None:
    given = {POSTGRES: options.postgres, MARIADB: options.mysql}
    runs = {name: module.run for name, module in SECTIONS.items() if name in options.sections}
    if "peers" in runs:
        runs["peers"] = partial(
            peers.run, peers=options.peer, columns=options.column, modes=options.mode
        )
    with TemporaryDirectory(dir=options.folder) as folder, ExitStack() as cleanup:
        servers = {name: url for name, url in given.items() if url}
        backends = [SQLITE] * (not options.no_sqlite) + [POSTGRES] * (POSTGRES in servers)
        lab = Lab(Path(folder), servers, backends, options.quick)
        cleanup.callback(lab.close)
        results: dict[str, list[Table]] = {"machine": [machine.describe(lab)]}
        print(*results["machine"], flush=True)
        for name, run in runs.items():
            start, results[name] = perf_counter(), []
            async with aclosing(run(lab)) as tables:
                async for table in tables:
                    print(table, flush=True)
                    results[name].append(table)
            print(f"{name} took {perf_counter() - start:.0f} s", file=sys.stderr)
            # Saved after each section, so that a later failure loses nothing.
            if options.json:
                options.json.write_text(json.dumps(results, default=vars, indent=1))
            if options.chart and name == "peers":
                options.chart.write_text(chart.draw(results[name]), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main(parse_arguments()))

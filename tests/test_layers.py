"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import chatledger

PACKAGE = Path(chatledger.__file__).parent
LAYERS = [
    ["errors", "models"],
    ["context"],
    ["formats"],
    ["db"],
    ["store"],
    ["transfer"],
    ["tracing", "repository", "async_repository"],
    ["__init__"],
    ["integrations", "cli", "__main__"],
]
SOURCES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file.read_text()
    for file in PACKAGE.rglob("*.py")
}


def imports(module):
    """The dotted names that a module imports, wherever in it."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def modules_used_by(module):
    for name in imports(module):
        package, *path = name.split(".")
        if package == "chatledger":
            options = path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]
            yield next(found for found in map(".".join, options) if found in SOURCES)


def within(module, *parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def depth(module):
    [found] = [number for number, parts in enumerate(LAYERS) if within(module, *parts)]
    return found


USES = {module: set(modules_used_by(module)) for module in SOURCES}


def test_a_layer_uses_only_those_before_it():
    assert [(m, used) for m in USES for used in USES[m] if depth(used) > depth(m)] == []


def test_there_is_no_import_circle():
    assert set(TopologicalSorter(USES).static_order()) == set(SOURCES)


def test_values_and_pure_functions_know_no_sql():
    pure = [module for module in SOURCES if depth(module) < depth("db")]
    assert [m for m in pure for name in imports(m) if within(name, "sqlalchemy", "alembic")] == []


def test_only_the_store_runs_sql_on_messages():
    table = "chatledger.db.schema.messages"
    users = {m for m in SOURCES if "chatledger_messages" in SOURCES[m] or table in imports(m)}
    assert "store.rows" in users
    assert [m for m in users if not within(m, "store", "db.schema", "db.revisions")] == []


@pytest.mark.parametrize("part", ["integrations", "cli"])
def test_the_outer_layer_uses_only_the_public_api_and_pure_functions(part):
    used = {name for module in USES if within(module, part) for name in USES[module]}
    assert {name for name in used if not within(name, part, "errors", "formats", "context")} == {
        "__init__"
    }

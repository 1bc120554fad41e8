"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import chatledger
from chatledger.integrations import kit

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


def public_names(module):
    """What a module's `__all__` lists."""
    for node in ast.parse(SOURCES.get(module) or SOURCES[f"{module}.__init__".lstrip(".")]).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def unit(module):
    """The adapter that a module belongs to, or else its top-level package."""
    package, name, *_ = *module.split("."), ""
    name = name.removesuffix("_messages").removesuffix("_runs").replace("langgraph", "langchain")
    return name if package == "integrations" else package


def is_public(name):
    *path, last = name.split(".")[1:]
    if ".".join([*path, last]) in SOURCES:  # A whole module; `names_used_by` has what is taken.
        return path == ["formats"] and bool(public_names(f"formats.{last}"))
    is_offered = not path or (len(path) == 2 and path[0] in ("formats", "integrations"))
    return is_offered and last in public_names(".".join(path))


def names_used_by(module):
    """Its imports from chatledger, and the attributes that it takes from a module among those."""
    names = [name for name in imports(module) if within(name, "chatledger")]
    modules = {
        name.rpartition(".")[2]: name
        for name in names
        if name == "chatledger" or name.removeprefix("chatledger.") in SOURCES
    }
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules:
            names.append(f"{modules[node.value.id]}.{node.attr}")
    return [name for name in names if name != "chatledger"]


def test_adapters_and_the_command_line_use_only_public_names():
    outer = [m for m in SOURCES if within(m, "integrations", "cli") and m != "integrations.kit"]
    taken = [
        (module, name)
        for module in outer
        for name in names_used_by(module)
        if unit(name.removeprefix("chatledger.")) != unit(module)
    ]
    assert ("integrations.adk", "chatledger.formats.gemini.decode") in taken
    assert [(module, name) for module, name in taken if not is_public(name)] == []


def test_the_kit_runs_no_sql_and_explains_each_of_its_names():
    assert [used for used in USES["integrations.kit"] if within(used, "db", "store")] == []
    offered = [getattr(kit, name) for name in kit.__all__]
    assert [each for each in offered if hasattr(each, "__code__") and not each.__doc__] == []

"""Imports point one way."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import chatledger
from chatledger import ChatMessage
from chatledger.integrations import kit
from chatledger.models.messages import PART_TYPES

PACKAGE = Path(chatledger.__file__).parent
LAYERS = [
    ["errors", "models"],
    ["cache"],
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


TYPED_KEYS = {name for value in (ChatMessage, *PART_TYPES) for name in value.model_fields}


def looks_into_extras(node):
    """Whether this takes a key from `extras`, in Python or by a search of the stored JSON."""

    def is_extras(value):
        return ast.unparse(value).endswith((".extras", "['extras']"))

    match node:
        case ast.Subscript(slice=ast.Constant(value=int())):  # Sealed, they are a list.
            return False
        case ast.Subscript(value=value) | ast.Attribute(value=value, attr="get" | "pop"):
            return is_extras(value)
        case ast.Compare(left=ast.Constant(), ops=[ast.In() | ast.NotIn()], comparators=[value]):
            return is_extras(value)
        case ast.Call(func=ast.Name(id=name), args=[first, *_]):
            return name == "notes" or (name in ("dig", "child") and is_extras(first))
        case ast.Constant(value=str(text)):
            return not TYPED_KEYS.issuperset(re.findall(r'"(\w+)":[\[{"]', text))
    return False


def reads_of_extras(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if looks_into_extras(node)]


def test_nothing_outside_a_format_reads_its_extras():
    blind = [m for m in SOURCES if within(m, "context", "db", "store", "cli", "tracing")]
    # A revision must not import live code, so it spells out what it looks for.
    read = {m: reads_of_extras(SOURCES[m]) for m in blind if not within(m, "db.revisions")}
    assert {module: found for module, found in read.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        'message.extras["anthropic"]',
        'call.extras.get("gemini")',
        '"adk" in body["extras"]',
        'dig(part.extras, "anthropic", "keys")',
        """column.contains('"citations":[{')""",
    ],
)
def test_each_way_to_read_extras_is_noticed(source):
    assert reads_of_extras(source)


def public_names(module):
    """What a module's `__all__` lists."""
    for node in ast.parse(SOURCES.get(module) or SOURCES[f"{module}.__init__".lstrip(".")]).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def unit(module):
    """The adapter that a module belongs to, or else its top-level package."""
    package, name, *_ = *module.split("."), ""
    name = re.sub("_(messages|runs|saving|services|store)$", "", name)
    return name.replace("langgraph", "langchain") if package == "integrations" else package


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
    outer = [m for m in SOURCES if within(m, "integrations", "cli") and unit(m) != "kit"]
    taken = [
        (module, name)
        for module in outer
        for name in names_used_by(module)
        if unit(name.removeprefix("chatledger.")) != unit(module)
    ]
    assert ("integrations.adk_messages", "chatledger.formats.gemini.decode") in taken
    assert [(module, name) for module, name in taken if not is_public(name)] == []


def test_the_kit_runs_no_sql_and_explains_each_of_its_names():
    taken = {used for module in SOURCES if unit(module) == "kit" for used in USES[module]}
    assert [used for used in taken if within(used, "db", "store")] == []
    offered = [getattr(kit, name) for name in kit.__all__]
    assert [each for each in offered if hasattr(each, "__code__") and not each.__doc__] == []

"""`python -m tests.manual.reference` writes docs/api.md from the docstrings."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import get_origin

from pydantic import BaseModel
from sqlalchemy import TypeDecorator

import chatledger
from chatledger import formats
from chatledger.repository import Methods
from chatledger.store.methods import plain_type

REFERENCE = Path(__file__).parents[2] / "docs/api.md"
_SET_UP = "upgrade", "close", "for_owner", "owner", "using", "transaction"
INTEGRATIONS = {
    "adk": "adk.md",
    "claude_agent": "claude-agent.md",
    "kit": "adapters.md",
    "langchain": "langchain.md",
    "langgraph": "langgraph.md",
    "openai_agents": "openai-agents.md",
    "prices": "prices.md",
    "pydantic_ai": "pydantic-ai.md",
    "recall_tool": "recall.md",
    "use_chat": "ai-sdk.md",
}


def signature_of(method):
    return re.sub(r"<function .*?>", "...", str(inspect.signature(method))).replace(", /", "")


def _prose(item):
    """A docstring as Markdown. A section of arguments becomes a list."""
    doc = re.sub(r"^Args:\n", "", inspect.getdoc(item) or "", flags=re.MULTILINE)
    return re.sub(r"^    (\w+): ", r"- `\1`: ", doc, flags=re.MULTILINE)


def _call(name, function):
    if isinstance(function, property):
        return f"`{name}`"
    signature = re.sub(r"\(self(: ~_Same)?(, )?", "(", signature_of(function)).replace(
        "~_Same", "Self"
    )
    signature = re.sub(r": '(.*?)'", r": \1", signature).removesuffix(" -> None")
    signature = re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])", "", signature)
    return f"`{name}{signature}`"


def _method(name, kind=chatledger.Repository):
    method = getattr(kind, name)
    return f"### {name}\n\n{_call(name, method)}\n\n{_prose(method)}\n"


def _members(kind):
    if issubclass(kind, BaseModel):
        yield from (f"`{n}: {plain_type(f.annotation)}`" for n, f in kind.model_fields.items())
    elif dataclasses.is_dataclass(kind):
        yield from (f"`{f.name}: {plain_type(f.type)}`" for f in dataclasses.fields(kind))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("chatledger")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
        member = getattr(kind, name, None)
        is_ours = inspect.isroutine(member) and member.__module__.startswith("chatledger")
        if (is_ours or isinstance(member, property)) and not issubclass(kind, TypeDecorator):
            doc = " ".join((inspect.getdoc(member) or "").split())
            yield _call(name, member) + (f": {doc}" if doc else "")


def _name(name):
    item = getattr(chatledger, name)
    if get_origin(item):
        return f"### {name}\n\n`{name} = {plain_type(item, expand=True)}`\n"
    if inspect.isfunction(item):
        return f"### {name}\n\n{_call(name, item)}\n\n{_prose(item)}\n"
    members = "".join(f"- {member}\n" for member in _members(item))
    return f"### `{name}`\n\n{_prose(item)}\n" + (f"\n{members}" if members else "")


def _as_written(name, function):
    """A call with its types as the source spells them. The frameworks' unions fill a page."""
    [node] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = re.sub(r"^self(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    call = f"{name}({arguments}) -> {ast.unparse(node.returns)}".removesuffix(" -> None")
    call = re.sub(r"\b(ai|lc)\.", "", call)
    return f"`{'async ' * inspect.iscoroutinefunction(function)}{call}`"


def _adapter(name, item):
    """Of a class, only the methods that we document. The others are the framework's."""
    is_class = inspect.isclass(item) and not get_origin(item)
    if not (is_class or inspect.isfunction(item)):
        return f"#### {name}\n\n`{name} = {plain_type(item, expand=True)}`\n"
    if dataclasses.is_dataclass(item):  # Its `__init__` has no source.
        call = _call(name, item)
    else:
        call = _as_written(name, item.__init__ if is_class else item)
    members = "".join(
        f"- {_as_written(key, method)}: {' '.join(method.__doc__.split())}\n"
        for key, method in (vars(item).items() if is_class else ())
        if key[0] != "_" and inspect.isfunction(method) and method.__doc__
        if method.__module__.startswith("chatledger")
    )
    return f"#### {name}\n\n{call}\n\n{_prose(item)}\n" + (f"\n{members}" if members else "")


def _integration(name, page):
    module = importlib.import_module(f"chatledger.integrations.{name}")
    heading = f"### `{module.__name__}`\n\n{_prose(module)} See [its page]({page}).\n"
    return "\n".join([heading, *(_adapter(n, getattr(module, n)) for n in module.__all__)])


def _format(name):
    module = getattr(formats, name)
    functions = [n for n in module.__all__ if inspect.isfunction(getattr(module, n))]
    entries = (_adapter(n, getattr(module, n)) for n in functions)
    return "\n".join([f"### `{module.__name__}`\n", *entries])


def reference():
    introduction = REFERENCE.read_text().partition("-->\n")
    repository, names = chatledger.Repository, set(chatledger.__all__)
    errors = {n: e for n, e in vars(chatledger.errors).items() if n in names}
    others = names - {"Repository", "AsyncRepository", "metadata", *errors}
    defined = (name for feature in Methods.__bases__ for name in vars(feature))
    methods = [name for name in defined if name[0] != "_"]
    sections = [
        "".join(introduction[:2]),
        f"## The repository\n\n{_call('Repository', repository)}\n\n{_prose(repository)}\n",
        *map(_method, [*_SET_UP, *methods]),
        _method("run_sync", chatledger.AsyncRepository),
        "## Values and functions\n",
        *map(_name, sorted(others)),
        "## Errors\n\n| Name | Kind of | Meaning |\n|---|---|---|\n"
        + "".join(
            f"| `{name}` | {', '.join(f'`{b.__name__}`' for b in e.__bases__)} | {e.__doc__} |\n"
            for name, e in errors.items()
        ),
        "## Formats\n",
        *map(_format, formats.__all__),
        "## Integrations\n\nA class also has all the methods of its framework's base class.\n",
        *(_integration(name, page) for name, page in INTEGRATIONS.items()),
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    REFERENCE.write_text(reference())

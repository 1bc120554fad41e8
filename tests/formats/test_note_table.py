"""The notes in `extras` are a stored format."""

import ast
from pathlib import Path

import pytest

import chatledger
from chatledger import formats
from chatledger.formats.shared.notes import NOTES
from tests.formats.rules import FORMATS
from tests.formats.samples import REQUESTS


@pytest.mark.parametrize("name", FORMATS)
def test_each_note_that_is_decoded_has_its_declared_type(name):
    for payload in REQUESTS[name].values():
        for message in getattr(formats, name).decode(payload):
            for piece in (message, *message.parts, *message.tool_calls):
                for key, value in piece.extras.get(name, {}).items():
                    assert type(value) is NOTES[key], key


def test_each_note_that_the_source_writes_is_declared():
    package = Path(chatledger.__file__).parent
    written = {
        keyword.arg
        for file in [*package.glob("formats/**/*.py"), *package.glob("integrations/**/*.py")]
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("note", "notes.add")
        for keyword in node.keywords
        if keyword.arg
    }
    assert "keep_id" in written
    assert written <= NOTES.keys()

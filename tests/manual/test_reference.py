import inspect
import re
from pathlib import Path

import jedi
import pytest

import chatledger
from tests.contract.calls import PUBLIC
from tests.manual.reference import REFERENCE, reference


def test_every_public_name_is_in_the_reference():
    text = REFERENCE.read_text()
    assert [n for n in {*chatledger.__all__, *PUBLIC} if not re.search(rf"`{n}\b", text)] == []


def test_the_reference_is_as_the_docstrings_give_it():
    assert REFERENCE.read_text() == reference()


def test_help_shows_plain_types():
    signature = str(inspect.signature(chatledger.Repository.update_message))
    assert "session: int | str, message_id: int, *, content: str | None = None" in signature
    assert "Annotated" not in signature


@pytest.mark.parametrize("kind", ["Repository", "AsyncRepository"])
def test_an_editor_shows_a_method_and_jumps_to_its_code(kind, monkeypatch, tmp_path):
    # Workers that share its cache may read a file that the other is writing.
    monkeypatch.setattr("jedi.settings.cache_directory", str(tmp_path))
    code = f"from chatledger import {kind}\n{kind}('').for_owner('ann').update_message"
    project = jedi.Project(Path(chatledger.__file__).parents[1])
    script = jedi.Script(code, project=project, environment=jedi.InterpreterEnvironment())
    [found] = script.help()
    assert found.docstring().startswith("update_message(session: SessionRef, message_id: Id")
    assert "expected_version: Raise `ConflictError`" in found.docstring()
    [target] = script.goto()
    runs = inspect.unwrap(getattr(chatledger, kind).update_message).__code__
    assert (str(target.module_path), target.line) == (runs.co_filename, runs.co_firstlineno + 1)

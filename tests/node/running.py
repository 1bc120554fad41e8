"""Runs the scripts beside this file with the real `ai` package, which is installed on first use."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def require(program):
    """The program's path. Without it a test is skipped, but in CI it fails."""
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def installed(package=HERE / "package.json"):
    """A folder that has the packages. It is named only once whole, as workers may race here."""
    require("npm")
    wanted = package.read_bytes()
    folder = HERE / ".installed" / hashlib.sha256(wanted).hexdigest()[:12]
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        (folder.parent / ".gitignore").write_text("*\n")
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        (draft / "package.json").write_bytes(wanted)
        command = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
        subprocess.run(command, cwd=draft, check=True)
        with suppress(OSError):
            draft.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def run_script(name, given):
    """The JSON that a script prints when it is given this JSON."""
    command = ["node", "--input-type=module", "--eval", (HERE / name).read_text()]
    done = subprocess.run(
        command, cwd=installed(), input=json.dumps(given).encode(), capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)

"""Private servers on loopback, which a test may stop, crash or run out of disk."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import DBAPIError

from tests.databases import plain_engine
from tests.faults.clients import wait_until

PASSWORD = "pw-never-to-be-shown"
NOBODY = 65534
_UNPRIVILEGED = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.getuid() == 0 else {}


def program(name):
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(map(str, [*folders, os.environ["PATH"]])))
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is missing")
    return path


@contextmanager
def small_disk():
    """A folder that any user can reach; a file system of its own where we may mount one."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chatledger-")))
        mount = ["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", folder]
        if shutil.which("mount") and subprocess.run(mount, capture_output=True).returncode == 0:
            stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        folder.chmod(0o777)
        yield folder


@contextmanager
def filled(folder, spare=300_000):
    """Leaves only `spare` bytes of a small disk free."""
    if not folder.is_mount():
        pytest.skip("this user may not mount a tmpfs")
    with tempfile.TemporaryFile(dir=folder) as ballast:
        os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(folder).free - spare)
        yield


class Server:
    stop_signal, crash_signal = signal.SIGTERM, signal.SIGKILL

    def __init__(self, folder):
        self.folder, self.process = folder, None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def __enter__(self):
        with ExitStack() as stack:
            self.log = stack.enter_context(tempfile.TemporaryFile())
            stack.callback(self.stop, crash=True)
            self.start()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._exit.close()

    def start(self):
        """Start unless running, and wait until queries are answered."""
        if not self.process or self.process.poll() is not None:
            output = {"stdout": self.log, "stderr": self.log}
            self.process = subprocess.Popen(self.command, cwd="/", **output, **_UNPRIVILEGED)
        wait_until(self._answers)

    def stop(self, crash=False):
        if self.process:
            self.process.send_signal(self.crash_signal if crash else self.stop_signal)
            self.process.wait(60)

    def _answers(self):
        if self.process.poll() is not None:
            self.log.seek(0)
            pytest.fail(f"the server ended:\n{self.log.read().decode()[-3000:]}")
        with suppress(DBAPIError), plain_engine(self.url).connect() as connection:
            return connection.exec_driver_sql("SELECT 1").scalar()

    def _write(self, name, text):
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o644)
        return path

    def run(self, *command):
        done = subprocess.run(command, cwd="/", capture_output=True, **_UNPRIVILEGED)
        assert done.returncode == 0, done.stdout + done.stderr


class Postgres(Server):
    stop_signal, crash_signal = signal.SIGINT, signal.SIGQUIT  # The latter skips the checkpoint.

    def __init__(self, folder):
        super().__init__(folder)
        data, password = folder / "data", self._write("password", PASSWORD)
        login = "--username=chat", "--auth=scram-sha-256", f"--pwfile={password}"
        self.run(program("initdb"), data, *login, "--encoding=UTF8", "--no-locale", "--no-sync")
        self.command = [program("postgres"), "-D", data, f"--port={self.port}"]
        self.command += ["--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        self.url = f"postgresql://chat:{PASSWORD}@127.0.0.1:{self.port}/postgres"


class MariaDB(Server):
    def __init__(self, folder):
        super().__init__(folder)
        options = ["--no-defaults", f"--datadir={folder / 'data'}", "--innodb-log-file-size=16M"]
        options.append(f"--tmpdir={folder}")
        self.run(program("mariadb-install-db"), *options, "--skip-test-db")
        setup = self._write(
            "setup.sql",
            "CREATE DATABASE IF NOT EXISTS chat;\n"
            f"GRANT ALL ON *.* TO chat@'127.0.0.1' IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION;\n",
        )
        self.command = [program("mariadbd"), *options, f"--init-file={setup}"]
        self.command += ["--bind-address=127.0.0.1", f"--port={self.port}", "--skip-name-resolve"]
        self.command += [f"--socket={folder / 'socket'}"]
        self.url = f"mysql://chat:{PASSWORD}@127.0.0.1:{self.port}/chat"


class PgBouncer(Server):
    """Transaction mode, with so few server connections that clients keep swapping them."""

    def __init__(self, postgres):
        super().__init__(postgres.folder)
        users = self._write("users.txt", f'"chat" "{PASSWORD}"\n')
        settings = f"""
            [databases]
            * = host=127.0.0.1 port={postgres.port}
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {self.port}
            unix_socket_dir =
            auth_type = plain
            auth_file = {users}
            pool_mode = transaction
            default_pool_size = 3
            server_round_robin = 1
        """
        lines = "\n".join(line.strip() for line in settings.splitlines())
        self.command = [program("pgbouncer"), self._write("pgbouncer.ini", lines)]
        self.url = make_url(postgres.url).set(port=self.port).render_as_string(hide_password=False)

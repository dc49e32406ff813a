"""A real PostgreSQL server on loopback, shared by all tests of a run."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "s3cret-word"


class Server:
    def __init__(self, binaries, folder):
        self._binaries, self._folder, self._numbers = binaries, folder, itertools.count()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        (folder / "password").write_text(PASSWORD)
        # PostgreSQL refuses to run as root.
        self._as = {}
        if os.geteuid() == 0:
            self._as = {"user": "nobody", "group": 65534, "extra_groups": []}
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        self._run(
            "initdb", "-U", "tuner", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "-N"
        )
        with (folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses='127.0.0.1'\nport={self.port}\nunix_socket_directories=''\nfsync=off\n")

    def control(self, verb):
        self._run("pg_ctl", verb, "--wait", "--mode=fast", "--log=log")

    def url(self, name):
        return f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self, options=""):
        import psycopg

        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run(self, program, *args):
        command = [self._binaries / program, "-D", "data", *args]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, timeout=120, **self._as)
        assert done.returncode == 0, done.stdout + done.stderr


def _missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def postgres():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        _missing("psycopg")
    if not (initdb := max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))):
        _missing("PostgreSQL's server")
    # pytest's own temporary folders are closed to other users.
    with tempfile.TemporaryDirectory(prefix="tuner-postgres-") as folder, contextlib.ExitStack() as cleanup:
        server = Server(Path(initdb).resolve().parent, Path(folder))
        server.control("start")
        cleanup.callback(server.control, "stop")
        yield server

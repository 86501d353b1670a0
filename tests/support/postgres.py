"""A real PostgreSQL server on loopback, with pgvector."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from support.programs import require
from support.server import PATIENCE_S, wait_for

_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root


class Postgres:
    def __init__(self, port):
        self.port = port

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def execute(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql)

    def new_database(self):
        """The URL of an empty one."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} STRATEGY FILE_COPY")
        return self.url(name)


@contextmanager
def postgres_server():
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as log:
        if _USER:
            shutil.chown(folder, _USER)
        options = {"user": _USER, "cwd": folder, "stdout": log, "stderr": log}
        initdb = [require("initdb"), "-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        assert subprocess.run(initdb, timeout=PATIENCE_S, **options).returncode == 0, Path(log.name).read_text()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            server = Postgres(probe.getsockname()[1])
        serve = [require("postgres"), "-D", folder, "-h", "127.0.0.1", "-p", str(server.port), "-k", "", "-F"]
        process = subprocess.Popen(serve, **options)

        def is_ready():
            said = Path(log.name).read_text()
            assert process.poll() is None, said
            return "ready to accept connections" in said

        try:
            wait_for(is_ready, "PostgreSQL to start")
            yield server
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait(PATIENCE_S)

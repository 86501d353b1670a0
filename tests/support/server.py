"""Runs the real command line in a child process."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

TOKENMILL = [sys.executable, "-m", "tokenmill"]
PATIENCE_S = 180  # far beyond what anything takes, even on a loaded machine
_READY = re.compile(r"Ready at http://\S+:(\d+)")


def environment(extra=None):
    """Ours, without settings that would change what the command does."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TOKENMILL_")}
    return kept | (extra or {})


def run_tokenmill(*arguments, env=None, stdin="", cwd=None):
    command = [*TOKENMILL, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=environment(env), cwd=cwd, timeout=PATIENCE_S
    )


def wait_for(condition, what="the condition"):
    """Polls until `condition()` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    port: int = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def log(self):
        """Standard output and standard error so far."""
        return self.log_path.read_text(errors="replace")


@contextmanager
def running_server(*serve_args, env=None, cwd=None, command=(*TOKENMILL, "serve")):
    """`tokenmill serve` on a free loopback port, ready to answer. It gets SIGTERM when the block ends."""
    arguments = [*command, *map(str, serve_args)]
    variables = environment({"TOKENMILL_HOST": "127.0.0.1", "TOKENMILL_PORT": "0", **(env or {})})
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, cwd=cwd)
        server = Server(process, Path(log.name))

        def ready():
            assert process.poll() is None, f"the server exited with {process.returncode}:\n{server.log()}"
            return _READY.search(server.log())

        try:
            server.port = int(wait_for(ready, "the server to start")[1])
            yield server
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_S)
            finally:
                process.kill()

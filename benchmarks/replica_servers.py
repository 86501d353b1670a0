"""What the benchmarks of replicas share: a server of one-core replicas on a free loopback port."""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager

TOKENMILL = [sys.executable, "-m", "tokenmill"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serving(model, *flags):
    """Gives the URL and the process id. Speculation is off, so that every token is the same work."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*TOKENMILL, "serve", model, "--port", 0, "--threads", 1, "--devices", "cpu", "--draft", "none"]
        command += ["--data-dir", folder, "--log-file", f"{folder}/log", *flags]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
            try:
                ready = next(filter(None, (re.match(r"Ready at (\S+)", line) for line in process.stdout)), None)
                if not ready:
                    sys.exit(f"The server exited with status {process.wait()}.")
                yield ready[1], process.pid
            finally:
                process.terminate()

"""The real server over real models and a settings file, on a thread of the test's own process."""

import json
import threading
from contextlib import closing, contextmanager, suppress
from functools import partial
from unittest.mock import PropertyMock, patch

from support.server import Endpoint, on_a_thread, wait_for
from tokenmill.config.settings_file import read_settings_file
from tokenmill.errors import EngineError
from tokenmill.llm.host import ModelHost
from tokenmill.server.lifecycle import run_server
from tokenmill.server.listener import listen

SERVER_TABLE = '[server]\ndevices = "cpu"\nthreads = 1\ndraft = "none"\n'


def table(heading, **values):
    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {written(each)}" for key, each in value.items()) + "}"
        return json.dumps(value, default=str)

    return f"[{heading}]\n" + "".join(f"{key} = {written(value)}\n" for key, value in values.items())


class FileServer(Endpoint):
    def __init__(self, path):
        self.path = path

    def write(self, *tables):
        """Text before the first heading goes into [server]."""
        self.path.write_text(SERVER_TABLE + "".join(tables))

    def reload(self, *tables, **options):
        self.write(*tables)
        return self.request("POST", "/admin/reload", **options)

    def complete(self, model, headers=None, **fields):
        body = {"model": model, "prompt": "Once upon", "max_tokens": 6, "temperature": 0, **fields}
        return self.post("/v1/completions", body, headers=headers)

    def text(self, model, **fields):
        return self.complete(model, **fields).raise_for_status().json()["choices"][0]["text"]

    def listed(self, **options):
        return [card["id"] for card in self.get("/v1/models", **options).json()["data"]]

    def loaded(self, **options):
        return [each["name"].removesuffix(":latest") for each in self.get("/api/ps", **options).json()["models"]]

    def record(self, reply):
        def found():
            record = self.get(f"/stats/requests/{reply.headers['x-request-id']}")
            return record.is_success and record.json()

        return wait_for(found, "the record")


@contextmanager
def file_server(folder, *tables):
    server, stopping = FileServer(folder / "tokenmill.toml"), threading.Event()
    server.write(*tables)
    reread = partial(read_settings_file, server.path)
    settings = reread()

    def run():
        with suppress(EngineError):  # Outside the main thread, only a failure of the host stops a server.
            run_server(server.host, settings, listener, lambda: None, reread)

    with (
        closing(ModelHost(settings)) as server.host,
        listen("127.0.0.1", 0) as listener,
        patch.object(ModelHost, "has_failed", PropertyMock(side_effect=stopping.is_set)),
        patch("tokenmill.server.lifecycle.FAULT_NOTICE_S", 0),
    ):
        server.port = listener.getsockname()[1]
        with on_a_thread(run, stopping.set):
            yield server

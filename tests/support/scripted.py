"""The real server over an engine that the test plays by hand, for what a real engine cannot be made to do on cue."""

import queue
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from support.server import PATIENCE_S, Endpoint, on_a_thread, wait_for
from support.telemetry import still_model
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.errors import EngineError
from tokenmill.llm.registry import ModelRegistry
from tokenmill.server.app import close_app, create_app
from tokenmill.server.lifecycle import run_server
from tokenmill.server.listener import listen
from tokenmill.telemetry import Telemetry
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.request import Output, Progress
from tokenmill.types.timeline import now


class ScriptedModel:
    def __init__(self, settings, name="mill"):
        self.info = still_model(name).info
        self.settings = settings
        self.tokenizer = SimpleNamespace(
            encode=lambda text, **_: list(text.encode()),
            encode_chat=lambda *_, **__: [1, 2],
            has_chat_template=True,
            chat_source="",
            named_tokens={},
            token_id=lambda _: None,
            vocab_size=256,
        )
        self._submitted = queue.SimpleQueue()

    def snapshot(self):
        return EngineSnapshot()

    def check(self, prompt, params):
        pass

    def new_generation(self, prompt, params, on_output, *, timeline, constraint=None, **_):
        progress = Progress(prompt_tokens=len(prompt.ids), timeline=timeline)
        return SimpleNamespace(
            prompt_ids=prompt.ids,
            params=params,
            on_output=on_output,
            progress=progress,
            timeline=timeline,
            constraint=constraint,
        )

    def submit(self, request):
        request.timeline.queued = now()
        self._submitted.put(request)

    def cancel(self, request):
        request.on_output(Output(finish_reason="abort"))

    def next_request(self):
        return self._submitted.get(timeout=PATIENCE_S)


def say(request, *texts, finish_reason=None):
    """One token for each text; the last carries the finish reason."""
    request.timeline.scheduled = request.timeline.scheduled or now()
    for number, text in enumerate(texts, 1):
        request.timeline.tokens.append(now())
        request.on_output(
            Output(text, (number,), (0.0,), finish_reason=finish_reason if number == len(texts) else None)
        )


class ScriptedServer(Endpoint):
    """Plays the part of the ModelHost too."""

    def __init__(self, model_settings):
        self.model = ScriptedModel(model_settings)
        self.models = ModelRegistry(self.model)
        self.trouble = None  # what health() says
        self.has_failed = False
        self.records = []
        self.exit_error = None

    def health(self):
        return self.trouble

    def only_record(self):
        (record,) = wait_for(lambda: self.records, "the record")
        return record


def app_routes():
    """Each as "METHOD /path/{parameter}". HEAD is left out: it runs the code of GET."""
    settings = Settings(models=(ModelSettings(source="scripted"),))
    app = create_app(ScriptedServer(settings.models[0]), settings)
    close_app(app)
    return {f"{method} {route.path_format}" for route in app.routes for method in route.methods - {"HEAD"}}


@contextmanager
def scripted_server(*, server_settings=None, **model_settings):
    settings = Settings(
        models=(ModelSettings(source="scripted", **model_settings),), server=server_settings or ServerSettings()
    )
    server = ScriptedServer(settings.models[0])

    def run():
        try:
            run_server(server, settings, listener, lambda: None)
        except EngineError as error:
            server.exit_error = error

    with (
        listen("127.0.0.1", 0) as listener,
        patch.object(Telemetry, "record", server.records.append),
        patch("tokenmill.server.lifecycle.FAULT_NOTICE_S", 0),
    ):
        server.port = listener.getsockname()[1]
        with on_a_thread(run, lambda: setattr(server, "has_failed", True)):
            yield server

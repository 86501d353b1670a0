"""The real server and engine over a tiny model with a published chat template, whose answers the test dictates.

The prompt, the grammar, the prefix cache and the reply are all real. Only the choice of each token is the test's,
and the grammar must allow it.
"""

import json
import threading
from collections import deque
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from unittest.mock import PropertyMock, patch

from support.llama_cpp_samples import require_samples
from support.models import write_tiny_coder
from support.published_formats import source_of
from support.server import Endpoint, on_a_thread, wait_for
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.errors import EngineError
from tokenmill.llm.host import ModelHost
from tokenmill.llm.served import ServedModel
from tokenmill.server.lifecycle import run_server
from tokenmill.server.listener import listen

NAME = "mill"


def call(name, **arguments):
    """Writes a call as Qwen 3.5 does."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def after_thinking(thought, text):
    """The template has opened the reasoning already."""
    return f"{thought}\n</think>\n\n{text}"


class _Dictated:
    """Stands in for a sequence's grammar, and lets through only the next token of the answer."""

    def __init__(self, ids, grammar):
        self._ids, self._grammar, self._position = ids, grammar, 0

    def fill_mask(self, mask):
        word, bit = divmod(self._ids[self._position], 32)
        if self._grammar:
            self._grammar.fill_mask(mask)
            if not int(mask[word]) >> bit & 1:
                raise EngineError(f"The grammar refuses token {self._position} of the dictated answer.")
        mask[:] = 0
        mask[word] = 1 << bit

    def advance(self, token):
        self._position += 1
        if self._grammar:
            self._grammar.advance(token)


class SteeredServer(Endpoint):
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.prompts = []  # These are the token ids of every prompt so far.
        self.answers = deque()
        self.answer_to = lambda prompt: self.answers.popleft() if self.answers else None  # None leaves the model free.

    @property
    def prompt(self):
        return self.tokenizer.decode(self.prompts[-1], keep_special=True)

    def will_say(self, *answers):
        self.answers = deque(answers)

    def record(self, request_id, **options):
        def found():
            reply = self.get(f"/stats/requests/{request_id}", **options)
            return reply.is_success and reply.json()

        return wait_for(found, "the record")


@contextmanager
def steered_server(folder, *, context=4096, **server_settings):
    require_samples()
    write_tiny_coder(folder, max_position_embeddings=context)
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": source_of("Qwen3.5-4B")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    model = ModelSettings(source=str(folder), name=NAME, draft="none", max_concurrent=4)
    settings = Settings(models=(model,), devices="cpu", threads=1, server=ServerSettings(**server_settings))
    new_generation, stopping = ServedModel.new_generation, threading.Event()

    def steered(model, prompt, params, on_output, *, constraint=None, **options):
        model.check(prompt, params)
        server.prompts.append(prompt.ids)
        if (text := server.answer_to(server.prompt)) is not None:
            ids = [*server.tokenizer.encode(text, add_special=False), server.tokenizer.eos_id]
            constraint, params = _Dictated(ids, constraint), replace(params, strategy=None)
        return new_generation(model, prompt, params, on_output, constraint=constraint, **options)

    def run():
        with suppress(EngineError):  # Outside the main thread, only a failure of the host stops a server.
            run_server(host, settings, listener, lambda: None)

    with (
        closing(ModelHost(settings)) as host,
        listen("127.0.0.1", 0) as listener,
        patch.object(ServedModel, "new_generation", steered),
        patch.object(ModelHost, "has_failed", PropertyMock(side_effect=stopping.is_set)),
        patch("tokenmill.server.lifecycle.FAULT_NOTICE_S", 0),
    ):
        server = SteeredServer(host.models[NAME].tokenizer)
        server.port = listener.getsockname()[1]
        with on_a_thread(run, stopping.set):
            yield server

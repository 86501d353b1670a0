"""Drives the engine without a server."""

import queue
from contextlib import closing, contextmanager

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.types.caller import ANYONE
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams


@contextmanager
def hosting(source, threads=1, **settings):
    with closing(ModelHost(Settings(models=(ModelSettings(source=str(source), **settings),), threads=threads))) as host:
        yield next(iter(host.models.values()))


class Answer:
    """Submits a generation. `on_first` runs on the engine's thread with its first output, so no step overtakes it."""

    def __init__(self, model, prompt, on_first=None, constraint=None, caller=ANYONE, **options):
        self._arrivals, self._on_first, self.outputs = queue.SimpleQueue(), on_first, []
        params = SamplingParams(**options)
        self.generation = model.new_generation(
            Prompt(list(prompt)), params, self._receive, constraint=constraint, caller=caller
        )
        self.progress = self.generation.progress
        model.submit(self.generation)

    def _receive(self, output):
        on_first, self._on_first = self._on_first, None
        if on_first:
            on_first(self.generation)
        self._arrivals.put(output)

    def wait(self):
        while not (self.outputs and self.outputs[-1].finish_reason):
            self.outputs.append(self._arrivals.get(timeout=120))
        self.token_ids = [token for output in self.outputs for token in output.token_ids]
        self.logprobs = [logprob for output in self.outputs for logprob in output.logprobs]
        self.finish_reason, self.error = self.outputs[-1].finish_reason, self.outputs[-1].error
        return self


def run_together(model, jobs):
    """Each job is (prompt, sampling options). All of them arrive between the same two steps."""
    answers = []
    Answer(
        model, [1], lambda _: answers.extend(Answer(model, p, **options) for p, options in jobs), max_tokens=1
    ).wait()
    return [answer.wait() for answer in answers]

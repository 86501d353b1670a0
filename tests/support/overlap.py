"""A runner that puts off each step for as long as the engine lets it, as a GPU or a pipeline might."""

from collections import deque
from dataclasses import replace

import numpy as np


class DeferringRunner:
    step_tokens = 512

    def __init__(self, runner, steps_in_flight, carries_tokens):
        self._runner, self.steps_in_flight, self.carries_tokens = runner, steps_in_flight, carries_tokens
        self._orders, self._samples = deque(), deque()
        self._last_tokens = None
        self.in_flight = self.most_in_flight = self.carried = 0
        for name in (
            "block_bytes",
            "weight_bytes",
            "scratch_bytes",
            "weight_bytes_read",
            "traces",
            "measure_read_bandwidth",
        ):
            setattr(self, name, getattr(runner, name))

    def launch(self, batch):
        self._orders.append(lambda: self._compute(batch))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        return self._wait

    def run(self, batch):
        return self.launch(batch)()

    def encode(self, batch):
        while self._orders:
            self._orders.popleft()()
        return self._runner.encode(batch)

    def copy_blocks(self, copies):
        self._orders.append(lambda: self._runner.copy_blocks(copies))

    def read_block(self, group, block):
        while self._orders:
            self._orders.popleft()()
        return self._runner.read_block(group, block)

    def write_block(self, group, block, content):
        self._orders.append(lambda: self._runner.write_block(group, block, content))

    def _wait(self):
        while not self._samples:
            self._orders.popleft()()
        self.in_flight -= 1
        return self._samples.popleft()

    def _compute(self, batch):
        assert self.carries_tokens or (batch.token_ids >= 0).all()
        self.carried += (batch.token_ids < 0).sum()
        ids = [self._last_tokens[~token] if token < 0 else token for token in batch.token_ids]
        self._samples.append(self._runner.run(replace(batch, token_ids=np.array(ids, np.int32))))
        self._last_tokens = self._samples[-1].tokens


def defer_steps(monkeypatch, steps_in_flight, carries_tokens):
    """Gives the list of the runners that CPU backends load from now on."""
    from tokenmill.backends.cpu import CpuBackend

    runners, load = [], CpuBackend.load

    def load_deferring(*arguments):
        runners.append(DeferringRunner(load(*arguments), steps_in_flight, carries_tokens))
        return runners[-1]

    monkeypatch.setattr(CpuBackend, "load", load_deferring)
    return runners

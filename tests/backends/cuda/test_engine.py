"""The whole engine on the GPU's backend, with two steps in flight."""

from contextlib import closing

import numpy as np
import pytest
import torch

from support.hosts import Answer, run_together
from support.models import write_tiny_llama
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import EngineError
from tokenmill.llm.host import ModelHost


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("gpu"), offline=True, vocab_size=100, num_hidden_layers=1)


def host_on(devices, folder):
    model = ModelSettings(source=str(folder), weights="F32", kv_cache="F32", kv_cache_tokens=128, max_concurrent=4)
    return closing(ModelHost(Settings(models=(model,), devices=devices, threads=1)))


def test_answers_equal_the_references_and_a_fault_fails_them(folder, monkeypatch):
    jobs = [
        ([5, 6, 7], {"max_tokens": 3, "temperature": 0, "ignore_eos": True}),
        ([9, 8], {"max_tokens": 3, "seed": 1, "top_k": 5, "ignore_eos": True}),
    ]
    with host_on("reference", folder) as host:
        expected = run_together(*host.models.values(), jobs)
    with host_on("0", folder) as host:
        (model,) = host.models.values()
        for ours, theirs in zip(run_together(model, jobs), expected, strict=True):
            assert ours.token_ids == theirs.token_ids
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)

        def fault(*_):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

        assert host.health() is None
        monkeypatch.setattr("tokenmill.backends.cuda.replays.Replays.run", fault)
        assert isinstance(Answer(model, [1], max_tokens=2).wait().error, EngineError)
        assert host.has_failed
        assert "AcceleratorError" in host.health()

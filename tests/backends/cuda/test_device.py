"""Streams and the order of a capture, with scripted calls in place of PyTorch's."""

import gc
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from tokenmill.backends.cuda.device import _Stream


def test_a_capture_starts_with_free_memory_collects_nothing_and_always_ends(monkeypatch):
    calls = []

    def noting(name):
        return lambda *arguments, **options: calls.append((name, gc.isenabled()))

    def failing():
        noting("work")()
        raise MemoryError

    graph = SimpleNamespace(capture_begin=noting("begin"), capture_end=noting("end"), replay=noting("replay"))
    stand_ins = {"Stream": str, "graph_pool_handle": tuple, "CUDAGraph": lambda: graph, "empty_cache": noting("free")}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    queue = _Stream(torch.device("cpu"))
    with pytest.raises(MemoryError):
        queue.capture(failing)
    queue.capture(noting("work"))()
    assert calls == 2 * [(name, False) for name in ("free", "begin", "work", "end")] + [("replay", True)]


def test_a_later_model_never_gets_the_stream_of_one_that_is_still_loaded(monkeypatch):
    pool = cycle([object() for _ in range(32)])
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: next(pool))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", tuple)
    serving = [_Stream(torch.device("cpu")) for _ in range(3)]
    later = {_Stream(torch.device("cpu"))._stream for _ in range(100)}
    assert len(later) == 29
    assert later.isdisjoint(each._stream for each in serving)

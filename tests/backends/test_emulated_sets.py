"""The kernels for AVX-VNNI and AMX, on a processor that lacks them. One that has them runs the whole op suite."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from support.graphs import INSTRUCTION_SETS, feed, load, new_graph, outputs, weight
from support.programs import require
from tokenmill import _native
from tokenmill.backends.cpu import backend
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.ops.graph import Projection, Scoring
from tokenmill.ops.weights import Encoding

BELOW = {"avx_vnni": "avx2", "amx": "avx512_vnni"}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    library = tmp_path_factory.mktemp("emulator") / "emulator.so"
    source = Path(__file__).with_name("emulator.cpp")
    subprocess.run([require("c++"), "-std=c++17", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(library)


@pytest.fixture(params=BELOW)
def isa(request):
    if sys.platform != "linux" or request.param in INSTRUCTION_SETS or BELOW[request.param] not in INSTRUCTION_SETS:
        pytest.skip("this processor has the set itself, or lacks the one below it")
    return request.param


@contextmanager
def emulated(emulator, isa, *, faulty=False):
    backend._passes_self_test.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "instruction_sets", lambda: [isa, BELOW[isa]])
        patch.delenv("TOKENMILL_ISA", raising=False)
        emulator.start_emulating(faulty)
        try:
            yield
        finally:
            trapped = emulator.stop_emulating()
            backend._passes_self_test.cache_clear()
    assert trapped > 0


@pytest.mark.parametrize("faulty", [False, True])
def test_a_set_is_chosen_only_if_it_passes_its_self_test(emulator, isa, faulty, caplog):
    with emulated(emulator, isa, faulty=faulty):
        assert backend.chosen_instruction_set() == (BELOW[isa] if faulty else isa)
    assert ("give wrong results" in caplog.text) == faulty


@pytest.mark.parametrize("tokens", [16, 53])
def test_products_and_attention_give_the_bits_of_the_set_below(emulator, isa, tokens):
    """With 4-bit weights, AVX2 rounds its inputs just as VNNI does."""
    graph = new_graph(1, 32)
    x = feed(graph, np.random.default_rng(0).standard_normal((tokens, 96)))
    matrices = [weight(np.random.default_rng(seed).standard_normal((32, 96))) for seed in range(3)]
    graph.attention(*graph.linear(x, *map(Projection, matrices)), scoring=Scoring(0.01), layer=0)

    def run(name):
        runner = load(CpuBackend(1, name), graph, dict.fromkeys(matrices, Encoding("Q4")), kv_cache="Q16")
        return outputs(runner, range(tokens))

    with emulated(emulator, isa):
        found = run(isa)
    np.testing.assert_array_equal(found, run(BELOW[isa]))

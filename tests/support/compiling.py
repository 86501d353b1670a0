"""Compiles the kernels for a GPU that is not there, and prints what each needs as a line of JSON.

    python -m support.compiling 90 Q4:F16:1 BF16:Q8:2048 mixtral:Q8:F16:16 sampling

A case is [FAMILY:]WEIGHTS:KV_CACHE:TOKENS. The real program runs on tensors without memory, at Llama-3-8B's sizes, so
each kernel is compiled just as a step would have it. This needs a process of its own, without TRITON_INTERPRET. The
families in BLOCKS are not models, but the few ops by which newer models differ, at those models' sizes. A case
may also be the path of a model's folder, whose kernels for one token and for a prompt are then compiled in BF16.
With `tower:` before the path, those of its vision tower are.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from support.families import spec_of
from tokenmill.backends.cuda import model_runner, rehearsals
from tokenmill.backends.cuda.cache import KvCache
from tokenmill.backends.cuda.device import Interpreter
from tokenmill.backends.cuda.inputs import BUCKETS, Inputs
from tokenmill.backends.cuda.kernels.sampling import carry_tokens
from tokenmill.backends.cuda.program import Program, is_capturable
from tokenmill.backends.cuda.sampler import sample
from tokenmill.backends.cuda.weights.formats import FORMATS
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.backends.cuda.weights.matrix import Matrix
from tokenmill.checkpoint import open_checkpoint
from tokenmill.model.forward import record_forward
from tokenmill.model.tensors import TensorFinder
from tokenmill.model.vision import open_tower
from tokenmill.ops.batch import SAMPLING_ROW, Batch, EncoderBatch
from tokenmill.ops.cache import CacheGroup, PoolSizes
from tokenmill.ops.graph import Expert, Graph, Projection, Rotary, Routing, Scoring
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.spec import resolve_spec

META, PROCESSORS, VOCABULARY = torch.device("meta"), 132, 128256
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma2": {"head_dim": 256, "num_attention_heads": 16, "sliding_window": 4096},
    "bert": {"type_vocab_size": 2},
    "bloom": {"n_head": 32, "n_layer": 2},
    "t5": {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 2, "num_decoder_layers": 2},
}


def unread(*shape):
    return Weight("test", None, shape)


def embedded(graph, *widths):
    return [graph.embed(unread(16, width), "token") for width in widths]


def recurrent_blocks():
    """Gives Qwen3.5's delta net, and then Nemotron's Mamba-2."""
    graph = Graph(1, (CacheGroup(kind="recurrent", layers=(0,)),))
    for heads, key_heads, value_dim, is_delta_rule in [(32, 16, 128, True), (64, 8, 64, False)]:
        width, vector = heads * value_dim, unread(heads)
        key, x, time = embedded(graph, 128 * key_heads, width, heads)
        value = graph.convolution(x, unread(4 * width), unread(width), layer=0, activation="silu")
        inputs, own_keys = (key, key, value, time, time)[: 4 + is_delta_rule], np.arange(heads) % key_heads
        mixed = graph.recurrence(
            *inputs, layer=0, key_heads=own_keys.tolist(), decay=vector, step_bias=vector, skip=vector
        )
        graph.norm(graph.gate(x, mixed, "silu"), unread(width), None, subtract_mean=False, epsilon=1e-5, group=512)
    graph.size_states()
    return graph


def routed_blocks():
    """Gives DeepSeek V3's router with gpt-oss's experts, and a scaled sum."""
    graph = Graph(1, (CacheGroup(kind="full", layers=()),))  # Without a group it would count as an encoder.
    vector, projection = unread(256), Projection(unread(2880, 2880), unread(2880))
    choice = {"top_k": 8, "sigmoid": True, "groups": 8, "top_groups": 4, "selection_bias": vector}
    routing, (x, logits) = Routing(**choice, renormalize=True, expert_scales=vector), embedded(graph, 2880, 256)
    experts = [Expert(projection, projection, projection)] * 256
    graph.add(x, graph.experts(x, logits, experts, activation="clamped_swiglu", routing=routing), unread(1))
    return graph


def wide_head_blocks():
    """Gives Gemma 4's heads of 512, with sinks and query growth."""
    graph = Graph(1, (CacheGroup(kind="full", layers=(0,), kv_heads=2, head_dim=512),))
    heads = graph.linear(*embedded(graph, 4096), *(Projection(unread(512 * count, 4096)) for count in (16, 2, 2)))
    graph.attention(*heads, scoring=Scoring(1, query_growth=(0.1, 8192)), layer=0, head_dim=512, sinks=unread(16))
    return graph


def latent_blocks():
    """Gives GLM-4.7-Flash's latent attention."""
    graph = Graph(1, (CacheGroup(kind="full", layers=(0,), kv_heads=1, head_dim=576),))
    rotated, plain, key = embedded(graph, 20 * 64, 20 * 192, 576)
    query = graph.join_heads(rotated, graph.head_linear(plain, [unread(512, 192)] * 20), 20)
    graph.head_linear(
        graph.attention(query, key, key, scoring=Scoring(1), layer=0, head_dim=576), [unread(256, 512)] * 20
    )
    return graph


def image_blocks():
    """Gives a decoder's attention with coordinates and a lookahead."""
    graph = Graph(1, (CacheGroup(kind="full", layers=(0,), kv_heads=8, head_dim=128),))
    x = graph.image_rows(*embedded(graph, 4096))
    heads = graph.linear(x, *(Projection(unread(128 * count, 4096)) for count in (32, 8, 8)))
    rotary = Rotary(np.ones(64, np.float32), adjacent_pairs=False, axes=(0, 1, 2, 0) * 16)
    graph.attention(*heads, scoring=Scoring(1, rotary, window=1024, looks_ahead=True), layer=0, head_dim=128)
    return graph


BLOCKS = {
    "images": image_blocks,
    "recurrent": recurrent_blocks,
    "routed": routed_blocks,
    "wide_heads": wide_head_blocks,
    "latent": latent_blocks,
}


class EmptyWeights(Weights):
    def vector(self, weight):
        return weight and torch.empty(weight.shape, device=META)

    def matrix(self, *stacked):
        encoding, rows = self.encodings[stacked[0]], sum(each.shape[0] for each in stacked)
        matrix = Matrix.empty(rows, stacked[0].shape[1], FORMATS.get(encoding.dtype), encoding.dtype, META)
        if encoding.delta_ratio:
            matrix.delta_starts = matrix.deltas = torch.empty(rows + 1, dtype=torch.int32, device=META)
        return matrix


class Absent(Interpreter):
    compiles, memory, processors = True, META, PROCESSORS

    def staging(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)


def pretend_gpu(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)


def compile_instead_of_launching(capability):
    pretend_gpu(capability)
    run, reported = triton.JITFunction.run, set()

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in reported:
            reported.add(kernel.hash)
            print(json.dumps({"grid": grid} | needs(kernel)), flush=True)

    triton.JITFunction.run = compile_only


def needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)).groups()
    return {
        "kernel": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "fuses": kernel.metadata.enable_fp_fusion,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "folder": str(Path(next(iter(kernel.metadata_group.values()))).parent),
    }


def batch_of(tokens, groups=1):
    """So many users decoding or, from 1,000 on, one prompt."""
    chunks = np.array([[0, tokens, 0]] if tokens >= 1000 else [[100, 1, 0]] * tokens, np.int32)
    outputs = np.arange(len(chunks), dtype=np.int32)
    batch = Batch(
        np.zeros(tokens, np.int32),
        chunks,
        np.zeros((groups, 512), np.int32),
        outputs,
        np.zeros(len(outputs), SAMPLING_ROW),
    )
    batch.sources = np.array([[100, 0]] * len(chunks), np.int32)
    batch.states = np.array([[0, first, first + count] for first, count, _ in chunks], np.int32)
    return batch


def graph_of(family):
    if family in BLOCKS:
        return BLOCKS[family]()
    spec = resolve_spec("hf", family, {"model_type": family} | SIZES | FAMILIES[family], {}, None)
    return record_forward(spec, TensorFinder(spec.tensors, {}))


def encodings_of(graph, weights):
    """A + after the type of the weights gives them delta tensors."""
    encoding = Encoding(weights.rstrip("+"), delta_ratio=0.01 * weights.endswith("+"))
    return {w: Encoding("F32") if w.role == "router" else encoding for w in graph.weights() if len(w.shape) == 2}


def pools_for(graph, kv_cache):
    groups = len(graph.cache_groups)
    return PoolSizes(dtype=kv_cache, tokens=8192, blocks=(512,) * groups, swap_blocks=(0,) * groups)


def run_step(family, weights, kv_cache, tokens):
    graph = graph_of(family)
    encodings = encodings_of(graph, weights)
    program = Program(graph, EmptyWeights(encodings, META), kv_cache, PROCESSORS)
    device = SimpleNamespace(memory=META, pinned=lambda shape, dtype: torch.empty(shape, dtype=dtype, device=META))
    cache = KvCache(graph.cache_groups, pools_for(graph, kv_cache), device, None)
    batch = batch_of(int(tokens), len(graph.cache_groups))
    if family == "bert":
        batch = EncoderBatch(batch.token_ids, batch.chunks[:, 1])
    inputs = Inputs(batch, program.demands, cache.blocks, BUCKETS if is_capturable(graph) else ())
    sections = inputs.views(torch.empty(inputs.words, dtype=torch.int32, device=META))
    program.run(sections, inputs.blocks, cache.layers, probed=True)


def absent_runner(graph, weights):
    with patch.object(model_runner, "Weights", EmptyWeights):
        return model_runner.CudaRunner(graph, encodings_of(graph, weights), pools_for(graph, "F16"), Absent(None))


def load_tower(folder, max_tokens=None):
    """A tower's rows pass through the host, so these tensors have memory."""
    checkpoint, device = open_checkpoint(folder), Absent(None)
    device.memory = torch.device("cpu")
    tower = open_tower(checkpoint, spec_of(checkpoint), on_gpu=True)
    return tower, tower.load(SimpleNamespace(load=partial(model_runner.CudaRunner, device=device)), max_tokens)


def warm_up_briefly(folder):
    checkpoint = open_checkpoint(folder)
    spec = spec_of(checkpoint)
    with (
        patch.object(rehearsals, "_chunk_lengths", lambda _: [np.int32([1]), np.int32([32])]),
        patch.object(model_runner, "BUCKETS", (1,)),
    ):
        absent_runner(record_forward(spec, TensorFinder(spec.tensors, checkpoint.tensors)), "BF16").warm_up(1)


def run_sampling():
    batch, words = batch_of(4), torch.empty(32, dtype=torch.int32, device=META)
    batch.num_top = 5
    sections = SimpleNamespace(sampling_rows=words, adjustments=[], masked_outputs=[])
    carry_tokens(words, sample(torch.empty((4, VOCABULARY), device=META), batch, sections))


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    for case in sys.argv[2:]:
        if case == "sampling":
            run_sampling()
        elif case.startswith("tower:"):
            load_tower(case.removeprefix("tower:"))
        elif Path(case).is_dir():
            warm_up_briefly(case)
        else:
            run_step(*["llama", *case.split(":")][-4:])

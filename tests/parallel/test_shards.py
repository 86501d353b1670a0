"""Graphs divided among threads, which run the same shards as worker processes do."""

import json
import re
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import families, graphs, quantized
from support.gguf_files import write_gguf
from support.models import write_tiny_llama
from tokenmill.checkpoint import open_checkpoint
from tokenmill.config.devices import parse_devices
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import SettingsError
from tokenmill.ops.backend import OverlappingRunner
from tokenmill.ops.graph import Collective
from tokenmill.parallel.links import Mailboxes, ThreadLink
from tokenmill.parallel.model_runner import PartitionedRunner
from tokenmill.parallel.ranks import LoadedShard, ThreadRank
from tokenmill.parallel.shards import divide
from tokenmill.parallel.spans import split, split_heads
from tokenmill.runner.blueprint import make_blueprint

BY_LAYER, BY_TENSOR, BOTH = "cpu:0;cpu:1", "cpu:0&cpu:1", "cpu:0&cpu:1;cpu:2&cpu:3"
THREE_WAYS = "cpu:0&cpu:1&cpu:2"


class Partitioning:
    """A backend that divides whatever it loads."""

    def __init__(self, cleanup, devices, backend=None, **settings):
        self._cleanup, self._groups, self._backend = cleanup, parse_devices(devices), backend or graphs.cpu(threads=1)
        self._settings = ModelSettings(source="", kv_cache="F32", host_kv_cache="F32", **settings)

    def load(self, graph, encodings, pools):
        shards = divide(graph, self._groups, self._settings, encodings, {})
        mailboxes, ranks = Mailboxes(len(shards)), []
        for rank, shard in enumerate(shards):
            shard.port.link = ThreadLink(rank, mailboxes)
            runner = self._backend.load(shard.graph, shard.encodings, shard.own_pools(pools))
            loaded = LoadedShard(shard, self._backend, runner, traces_every_op=False)
            ranks.append(ThreadRank(loaded, mailboxes.abandon))
            self._cleanup.callback(ranks[-1].close)
        return PartitionedRunner(shards, ranks, threading.Lock())


@pytest.fixture
def partitioning():
    with ExitStack() as cleanup:
        yield lambda devices, **options: Partitioning(cleanup, devices, **options)


def assert_matches_transformers(built, backend):
    folder, expected = built
    checkpoint = open_checkpoint(str(folder))
    families.assert_same(families.run(families.spec_of(checkpoint), checkpoint, backend), expected)


ONLY_BY_LAYER = {
    **dict.fromkeys(("lfm2", "lfm2-moe"), "short convolutions"),
    **dict.fromkeys(("granite-hybrid", "granite-hybrid-moe", "nemotron-h", "nemotron3"), "Mamba-2 layers"),
    **dict.fromkeys(("glm4-flash", "deepseek-v3", "moonlight"), "latent attention"),
}


@pytest.mark.parametrize("name", [name for name in families.CASES if name not in ("baichuan-13b", *ONLY_BY_LAYER)])
def test_every_family_by_layer_and_by_tensor(family_model, partitioning, name):
    assert_matches_transformers(family_model(name), partitioning(BOTH))


@pytest.mark.parametrize(("name", "mixer"), ONLY_BY_LAYER.items())
def test_the_other_mixers_go_by_layer_and_are_refused_by_tensor(family_model, partitioning, name, mixer):
    assert_matches_transformers(family_model(name), partitioning(BY_LAYER))
    with pytest.raises(SettingsError, match=f"its {mixer} cannot be partitioned by tensor"):
        assert make_blueprint(ModelSettings(source=str(family_model(name)[0])), BY_TENSOR).shards


@pytest.mark.parametrize("name", ["llama", "falcon-7b", "bloom", "mixtral", "deepseek-moe", "qwen3", "t5", "bert"])
def test_uneven_groups_and_more_ranks_than_kv_heads(family_model, partitioning, name):
    assert_matches_transformers(family_model(name), partitioning(THREE_WAYS))


@pytest.mark.parametrize("devices", ["cpu:0", BY_TENSOR])
@pytest.mark.parametrize(
    ("name", "layers"),
    [("gemma2", (1, 0)), ("opt-350m", (1, 0)), ("bert", (0, 1)), ("bart", (1, 0)), ("bart", (0, 3)), ("t5", (1, 2))],
)
def test_cpu_layers_in_front(family_model, partitioning, devices, name, layers):
    backend = partitioning(devices, cpu_layers=layers[0], encoder_cpu_layers=layers[1])
    assert_matches_transformers(family_model(name), backend)


@pytest.mark.parametrize(
    ("name", "devices", "cpu_layers"),
    [
        *(
            (name, "cpu:0", 0)
            for name in families.CASES
            if re.search("moe|mixtral|gpt-oss|deepseek-v3|nemotron3", name)
        ),
        ("mixtral", BOTH, 0),
        ("deepseek-moe", BY_TENSOR, 1),
    ],
)
def test_cpu_experts(family_model, partitioning, name, devices, cpu_layers):
    assert_matches_transformers(family_model(name), partitioning(devices, cpu_experts=True, cpu_layers=cpu_layers))


def test_the_reference_runs_shards_too(family_model, partitioning):
    assert_matches_transformers(family_model("flan-t5"), partitioning(BOTH, backend=graphs.REFERENCE))


@pytest.fixture(scope="module")
def small_llama(tmp_path_factory):
    """Its heads are cut at column 48, which is inside a quantised block."""
    return write_tiny_llama(tmp_path_factory.mktemp("small"), vocab_size=256)


@pytest.mark.parametrize("kind", ["Q8", "Q4", "Q3H", "GGUF", "IQ2_XS", "awq", "gptq-act-order", "ct-nvfp4", "ct-mxfp4"])
def test_quantised_weights_are_rounded_as_on_one_device(small_llama, tmp_path, partitioning, kind):
    """On the reference, which does not round activations, so any difference would be in the weights."""
    if kind == "GGUF":
        settings = ModelSettings(source=str(write_gguf(small_llama, tmp_path / "model.gguf", "Q4_0")))
    elif kind == "IQ2_XS" or kind in quantized.CASES:
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 256}
        floats, source = write_tiny_llama(tmp_path / "floats", **sizes), tmp_path / "model"
        write_gguf(floats, source, kind) if kind == "IQ2_XS" else quantized.quantize_folder(floats, source, kind)
        settings = ModelSettings(source=str(source))
    else:
        settings = ModelSettings(source=str(small_llama), weights=kind)
    blueprint = make_blueprint(settings)

    def logits(backend):
        return graphs.outputs(graphs.load(backend, blueprint.graph, blueprint.precision.encodings), families.TOKENS)

    families.assert_same(logits(partitioning(BY_TENSOR, backend=graphs.REFERENCE)), logits(graphs.REFERENCE))
    whole = logits(graphs.cpu())
    np.testing.assert_array_equal(logits(partitioning(BY_LAYER)), whole)
    assert np.std(logits(partitioning(BY_TENSOR)) - whole) < 0.05 * np.std(whole), "activations are rounded"


def test_parallel_branches_need_one_sum_per_layer(family_model):
    def exchanges(name):
        shards = make_blueprint(ModelSettings(source=str(family_model(name)[0])), BY_TENSOR).shards
        return sum(isinstance(op, Collective) and op.handler == shards[0].port.add_up for op in shards[0].graph.ops)

    assert (exchanges("gpt-neox"), exchanges("gpt-neox-serial")) == (2, 4)


def test_the_engine_may_keep_a_step_in_each_group(small_llama, partitioning):
    runner = graphs.load(partitioning(BOTH), make_blueprint(ModelSettings(source=str(small_llama))).graph)
    assert isinstance(runner, OverlappingRunner)
    assert runner.steps_in_flight == 2
    batches = [graphs.batch_of([([token], 0, [token])]) for token in (5, 6)]
    waits = [runner.launch(batch) for batch in batches]
    np.testing.assert_array_equal([wait().logits for wait in waits], [runner.run(batch).logits for batch in batches])


@pytest.mark.parametrize(("vocab_size", "layers"), [(32, [4, 4]), (3072, [6, 2]), (10**5, [7, 1])])
def test_the_output_head_counts_as_work_of_the_last_group(small_llama, tmp_path, vocab_size, layers):
    """A layer has 70,656 weights, and the head 96 for each token."""
    config = json.loads((small_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": vocab_size, "num_hidden_layers": 8}))
    shards = make_blueprint(ModelSettings(source=str(tmp_path)), BY_LAYER, weights=False).shards
    assert [len(shard.graph.cache_groups[0].layers) for shard in shards] == layers


def test_a_failed_shard_does_not_leave_the_next_one_waiting(small_llama, partitioning):
    blueprint = make_blueprint(ModelSettings(source=str(small_llama)))
    runner = graphs.load(partitioning(BY_LAYER), blueprint.graph)
    for token_ids in ([10**6], [1]):
        with pytest.raises(ValueError, match=r"table|range"):
            graphs.outputs(runner, token_ids)


@pytest.mark.parametrize(
    ("name", "devices", "settings", "reason"),
    [
        ("llama", "cpu:0;cpu:1;cpu:2", {}, "it has 2 layers, too few for 3 groups"),
        ("llama", BY_LAYER, {"cpu_layers": 1}, "it has 1 layer besides those on the CPU, too few for 2 groups"),
        ("t5", "cpu:0&cpu:1&cpu:2&cpu:3", {}, "it has 3 attention heads, too few for a group of 4"),
        ("qwen3-moe", BY_TENSOR, {"weights": "Q8"}, "its experts are 32 wide, which does not give 2 devices"),
    ],
)
def test_a_partition_that_cannot_work_says_why(family_model, name, devices, settings, reason):
    blueprint = make_blueprint(ModelSettings(source=str(family_model(name)[0]), name="m", **settings), devices)
    with pytest.raises(SettingsError, match=f"^m cannot run on {devices}: {reason}"):
        blueprint.shards  # noqa: B018


@given(st.integers(1, 5000), st.integers(1, 9), st.sampled_from([1, 32, 256]))
def test_spans_cover_everything_once_and_are_even(extra, ranks, block):
    length = ranks + extra
    spans = split(length, ranks, block)
    assert [index for span in spans for index in span] == [*range(length)]
    assert len(spans) == ranks
    assert all(spans)
    assert max(map(len, spans)) < length / ranks + 2 * block
    assert length <= block * (ranks - 1) or all(span.start % block == 0 for span in spans)


@given(st.integers(1, 12), st.integers(1, 8), st.data())
def test_every_query_head_goes_where_its_kv_head_is(kv_heads, sharing, data):
    ranks = data.draw(st.integers(1, kv_heads * sharing))
    parts = split_heads(kv_heads * sharing, kv_heads, ranks)
    assert len(parts) == ranks
    assert [head for part in parts for head in part.queries] == [*range(kv_heads * sharing)]
    assert all({head // sharing for head in part.queries} == {*part.keys} != set() for part in parts)

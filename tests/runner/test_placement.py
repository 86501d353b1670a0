"""Models on a GPU and beside it. Without a card, Triton's interpreter stands in for GPU 0."""

import json
from contextlib import closing, contextmanager

import numpy as np
import pytest

from support import families, graphs
from support.hosts import Answer, run_together
from support.models import write_tiny_llama
from support.server import run_tokenmill
from tokenmill.backends.cuda import CudaBackend
from tokenmill.backends.cuda.memory import CONTEXT_BYTES
from tokenmill.config.gpus import Gpu
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.llm.host import ModelHost
from tokenmill.ops.graph import Experts, weights_of
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.devices import choose_devices
from tokenmill.runner.hardware import Hardware
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS

EXACT = {"weights": "F32", "kv_cache": "F32", "host_weights": "F32", "host_kv_cache": "F32"}
TOKENS = families.TOKENS[:3]
TABLE_BYTES = 4 * families.VOCABULARY * 96
LAYER_BYTES = 4 * (96 * (2 * 96 + 2 * 32 + 3 * 80) + 2 * 96)
WHOLE_BYTES = 2 * TABLE_BYTES + 2 * LAYER_BYTES + 4 * 96
LAYER_CACHE_BYTES = 4 * 2 * 32 * 64  # for 64 tokens


@pytest.fixture(scope="module")
def llama(family_model):
    return family_model("llama")


@pytest.fixture(scope="module")
def small_llama(tmp_path_factory):
    return write_tiny_llama(
        tmp_path_factory.mktemp("small"), offline=True, vocab_size=64, num_attention_heads=2, num_key_value_heads=1
    )


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """scripts/check-gpu runs this file where the usual one's tokenizer cannot be downloaded."""
    return write_tiny_llama(tmp_path_factory.mktemp("models") / "tiny", offline=True)


@pytest.fixture
def gpu_runners(monkeypatch):
    """Every runner that the CUDA backend loads in this process."""
    runners, load = [], CudaBackend.load
    monkeypatch.setattr(CudaBackend, "load", lambda *given: runners.append(load(*given)) or runners[-1])
    return runners


@contextmanager
def loaded(folder, devices="0", **settings):
    with closing(Hardware(threads=1)) as hardware:
        yield hardware.load([make_blueprint(ModelSettings(source=str(folder), **settings), devices)])[0]


@pytest.mark.parametrize(
    ("placement", "gpu_weight_bytes", "gpu_cache_layers", "pinned_cache_layers"),
    [
        ({"cpu_layers": 1}, WHOLE_BYTES - TABLE_BYTES - LAYER_BYTES, 1, 0),
        ({"host_embeddings": True}, WHOLE_BYTES - TABLE_BYTES, 2, 0),
        ({"host_kv_cache_percent": 60}, WHOLE_BYTES, 1, 1),
    ],
)
def test_the_bytes_move_and_the_answers_hold(
    llama, gpu_runners, placement, gpu_weight_bytes, gpu_cache_layers, pinned_cache_layers
):
    folder, expected = llama
    with loaded(folder, kv_cache_tokens=64, **EXACT, **placement) as model:
        families.assert_same(graphs.outputs(model.runner, TOKENS), expected[: len(TOKENS)])
    (runner,), planned = gpu_runners, model.blueprint.footprints[-1]
    assert runner.weight_bytes == gpu_weight_bytes
    assert model.runner.weight_bytes == model.blueprint.weight_bytes >= WHOLE_BYTES
    assert runner.pool_bytes == gpu_cache_layers * LAYER_CACHE_BYTES
    assert runner.host_pool_bytes == pinned_cache_layers * LAYER_CACHE_BYTES == 4 * sum(planned.host_block_bytes)
    assert (planned.weight_bytes, 4 * sum(planned.block_bytes)) == (
        runner.weight_bytes,
        runner.pool_bytes + runner.host_pool_bytes,
    )


def test_cpu_experts_leave_the_gpu_and_the_answers_hold(family_model, gpu_runners):
    """The last layer's experts get only the output rows: here none, and then one of two."""
    folder, expected = family_model("mixtral")
    with loaded(folder, kv_cache_tokens=64, cpu_experts=True, **EXACT) as model:
        for first, rows in ((0, []), (2, [1])):
            batch = graphs.batch_of([(families.TOKENS[first : first + 2], first, [0])])
            batch.output_rows, batch.sampling_rows = np.int32(rows), batch.sampling_rows[rows]
            logits = model.runner.run(batch).logits
        assert model.runner.step_tokens == MAX_PREFILL_TOKENS
    families.assert_same(logits, expected[3:4])
    ops, shards = model.blueprint.graph.ops, model.blueprint.shards
    experts = {weight for op in ops if isinstance(op, Experts) for weight in weights_of(op)}
    assert set(shards[0].graph.weights()) == {ops[0].table, *experts}
    assert experts.isdisjoint(shards[1].graph.weights())
    assert gpu_runners[0].weight_bytes == model.blueprint.footprints[1].weight_bytes


def test_cpu_experts_mean_nothing_without_experts_or_without_a_gpu(llama, family_model):
    for folder, devices in ((llama[0], "0"), (family_model("mixtral")[0], "cpu")):
        assert len(make_blueprint(ModelSettings(source=str(folder), cpu_experts=True), devices).shards) == 1


def test_each_side_has_its_own_data_types(llama):
    settings = {"cpu_layers": 1, "weights": "Q5", "kv_cache": "Q8", "host_weights": "Q6", "host_kv_cache": "F32"}
    shards = make_blueprint(ModelSettings(source=str(llama[0]), **settings), "0").shards
    types = [({each.dtype for w, each in s.encodings.items() if w.layer is not None}, s.kv_cache) for s in shards]
    assert types == [({"Q6"}, "F32"), ({"Q5"}, "Q8")]


def test_with_every_layer_on_the_cpu_the_gpu_is_not_used(llama):
    blueprint = make_blueprint(ModelSettings(source=str(llama[0]), cpu_layers=2, host_weights="Q6"), "0")
    assert (blueprint.on_gpu, blueprint.precision.label) == (False, "Q6")


def test_a_table_that_is_also_the_head_stays_on_the_gpu(small_llama):
    assert len(make_blueprint(ModelSettings(source=str(small_llama), host_embeddings=True), "0").shards) == 1


@pytest.mark.usefixtures("steady_pace")
def test_requests_swap_to_the_host_and_come_back_the_same(small_llama, gpu_runners):
    """Two requests outgrow a pool of three blocks, on both sides of the cut."""
    jobs = [(range(first, first + 15), {"max_tokens": 4, "temperature": 0, "ignore_eos": True}) for first in (3, 30)]
    model = ModelSettings(
        source=str(small_llama), cpu_layers=1, kv_cache_tokens=48, swap_tokens=32, draft="none", **EXACT
    )
    with closing(ModelHost(Settings(models=(model,), devices="0", threads=1))) as host:
        (placed,) = host.models.values()
        answers = run_together(placed, jobs)
        assert placed.snapshot().swap_outs_total > 0
        on_cpu = host.add(ModelSettings(source=str(small_llama), devices="cpu", **EXACT))
        for answer, (prompt, options) in zip(answers, jobs, strict=True):
            alone = Answer(on_cpu, prompt, **options).wait()
            assert answer.token_ids == alone.token_ids
            np.testing.assert_allclose(answer.logprobs, alone.logprobs, atol=1e-3)
    info, (runner,) = placed.info, gpu_runners
    assert runner.swap_bytes == info.swap_bytes // 2 == 16 * info.kv_bytes_per_token
    assert runner.pool_bytes == info.host_cache_bytes == info.cache_bytes // 2
    assert (info.device, len(info.gpu_uuids)) == ("cuda:0", 1)


def test_pools_divide_what_is_really_free_once_all_models_are_warm(small_llama, gpu_runners, monkeypatch):
    blueprints = [make_blueprint(ModelSettings(source=str(small_llama), **EXACT), "0") for _ in range(2)]
    spare_bytes = 64 << 20
    free_bytes = spare_bytes + sum(each.scratch_bytes for each in blueprints)
    monkeypatch.setattr(CudaBackend, "free_bytes", lambda _: free_bytes if len(gpu_runners) == 2 else 0)
    Hardware(threads=1).load(blueprints)
    first, second = (runner.pool_bytes for runner in gpu_runners)
    assert first == second
    assert 0.85 * spare_bytes < first + second < 0.91 * spare_bytes


def test_a_later_model_goes_to_the_cpu_if_the_gpu_is_full(small_llama, tiny_model):
    model = ModelSettings(source=str(small_llama), kv_cache_tokens=32, cpu_layers=1)
    blueprint = make_blueprint(model, "0")
    cap_bytes = CONTEXT_BYTES + blueprint.footprints[1].scratch_bytes + (1 << 20)
    model = blueprint.with_settings(device_memory_gib=cap_bytes / 2**30).settings
    with closing(ModelHost(Settings(models=(model,), devices="0", threads=1))) as host:
        assert host.add(ModelSettings(source=str(tiny_model))).info.device == "cpu"


@pytest.mark.parametrize("cpu_layers", [0, 1])
def test_a_fault_on_the_gpu_fails_the_request_and_the_health_check(small_llama, gpu_runners, cpu_layers):
    def fail(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    model = ModelSettings(source=str(small_llama), kv_cache_tokens=32, cpu_layers=cpu_layers)
    with closing(ModelHost(Settings(models=(model,), devices="0", threads=1))) as host:
        gpu_runners[0].launch = fail
        assert Answer(*host.models.values(), [1, 2]).wait().finish_reason == "error"
        assert host.health()
        assert host.has_failed


@pytest.mark.parametrize(("stored", "chosen"), [("float16", "F16"), ("bfloat16", "BF16"), ("float32", "BF16")])
def test_auto_is_a_real_gpu_with_sixteen_bit_weights(small_llama, tmp_path, monkeypatch, stored, chosen):
    config = json.loads((small_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": stored}))
    for is_interpreted, expected in ((False, ("cuda:3", chosen)), (True, ("cpu", "Q8"))):
        gpus = [Gpu(3, "A card", "GPU-3", 1, 1, is_interpreted)]
        monkeypatch.setattr("tokenmill.runner.devices.find_gpus", gpus.copy)
        blueprint = make_blueprint(ModelSettings(source=str(tmp_path)), "auto", weights=False)
        assert (str(blueprint.shards[0].device), blueprint.precision.label) == expected


def test_without_a_gpu_the_default_is_the_cpu_and_torch_is_not_imported(small_llama):
    env = {"TRITON_INTERPRET": "", "CUDA_VISIBLE_DEVICES": "", "PYTHONPROFILEIMPORTTIME": "1"}
    result = run_tokenmill("generate", small_llama, "!", "--max-tokens", 1, env=env)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0, result.stderr[-500:]
    assert "tokenmill.runner.hardware" in imported
    assert not imported & {"torch", "triton"}


def test_a_named_gpu_is_an_order(monkeypatch):
    def open_on(devices):
        ModelHost(Settings(models=(ModelSettings(source="never/opened"),), devices=devices))

    with pytest.raises(SettingsError, match=r"There is no usable GPU 99\. This machine has 0 \("):
        open_on("0;99")
    monkeypatch.setattr("tokenmill.config.gpus.find_spec", lambda _: None)
    with pytest.raises(SettingsError, match="`cuda` extra"):
        open_on("0")


def test_a_model_that_does_not_fit_is_refused_before_loading(tiny_model, gpu_runners):
    with (
        pytest.raises(ModelError, match=r"Not enough memory on GPU 0: .* only 512 MiB is available"),
        loaded(tiny_model, device_memory_gib=0.5),
    ):
        pass
    assert not gpu_runners


@pytest.mark.parametrize(
    ("devices", "placement"),
    [
        ("0&0", {"cpu_layers": 1}),
        pytest.param("0;0", {}, marks=pytest.mark.slow),
        pytest.param("0&0;0&0", {"host_kv_cache_percent": 100}, marks=pytest.mark.slow),
    ],
)
def test_several_ranks_on_one_gpu_meet_in_host_memory(llama, devices, placement):
    folder, expected = llama
    with loaded(folder, devices, kv_cache_tokens=64, **EXACT, **placement) as model:
        families.assert_same(graphs.outputs(model.runner, TOKENS), expected[: len(TOKENS)])
        assert [facts.weight_bytes for facts in model.facts()] == [
            each.weight_bytes for each in model.blueprint.footprints
        ]


@pytest.mark.parametrize("has_card", [True, False])
def test_auto_says_once_why_it_passes_over_a_card(tmp_path, monkeypatch, caplog, has_card):
    def find_gpus():
        raise SettingsError("The driver is too old.")

    monkeypatch.setattr("tokenmill.runner.devices.find_gpus", find_gpus)
    monkeypatch.setattr("tokenmill.runner.devices._NVIDIA_DEVICE", tmp_path if has_card else tmp_path / "absent")
    assert choose_devices("auto") == choose_devices("auto") == choose_devices("cpu")
    assert caplog.text.count("the CPU will be used. The driver is too old.") == has_card

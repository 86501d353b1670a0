"""`plan` and loading refuse the same models in the same words, and neither downloads their weights."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load, save

from support.gguf_files import write_gguf
from support.hub import files_of, running_hub
from support.vocabularies import sentencepiece_model
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.llm.host import ModelHost
from tokenmill.llm.plan import plan

PUBLISHED = Path(__file__).parents[3] / "shared/data/configs"
# These count the parameters of each model's text part.
PARAMETERS = {
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 31_577_940_288,
    "Qwen3-VL-2B-Instruct": 1_720_574_976,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "gemma-4-26B-A4B": 25_233_141_790,
    "gpt-oss-20b": 20_914_757_184,
}


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with running_hub(files_of(tiny_model), tmp_path, monkeypatch) as server:
        yield server


def settings_of(*sources, **options):
    models = tuple(ModelSettings(source=str(source), max_context=64, **options) for source in sources)
    return Settings(models=models, devices="cpu", threads=1)


def fetched_weights(hub):
    return [name for name in hub.downloads if name.endswith((".safetensors", ".gguf", ".bin"))]


def assert_both_refuse(settings, message):
    with pytest.raises((ModelError, SettingsError), match=message) as planned:
        plan(settings)
    with pytest.raises(planned.type) as served:
        ModelHost(settings)
    assert str(served.value) == str(planned.value)


def configured(**changes):
    def change(files):
        config = json.loads(files["config.json"]) | changes
        files["config.json"] = json.dumps({key: value for key, value in config.items() if value is not None}).encode()

    return change


def with_tensor(name, values):
    return lambda files: files.update({"model.safetensors": save(load(files["model.safetensors"]) | {name: values})})


def in_pytorch_files(files):
    files["pytorch_model.bin"] = files.pop("model.safetensors")


def in_shards(files):
    tensors = load(files.pop("model.safetensors"))
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    for shard in set(places.values()):
        files[shard] = save({name: values for name, values in tensors.items() if places[name] == shard})


FAULTS = {
    "architecture": ([configured(model_type="rwkv7")], "architecture 'rwkv7' is not supported"),
    "architecture in PyTorch's files": ([configured(model_type="mamba"), in_pytorch_files], "architecture 'mamba'"),
    "no model type": ([configured(model_type=None)], "no model_type, and the class 'LlamaForCausalLM'"),
    "variant": ([configured(rope_scaling={"rope_type": "novel"})], "rope_type = 'novel' is not supported"),
    "quantisation": ([configured(quantization_config={"quant_method": "gptq", "bits": 3})], "gptq .* bits is 3"),
    "data type": ([with_tensor("model.norm.weight", np.ones(96, ml_dtypes.float8_e4m3fn))], "as 'F8_E4M3'"),
    "left-over tensor": ([with_tensor("gate", np.ones(2, np.float32)), in_shards], "'gate' has no place"),
    "no tokenizer": ([lambda files: files.pop("tokenizer.json")], "has no tokenizer"),
}


@pytest.mark.parametrize(("changes", "message"), FAULTS.values(), ids=FAULTS)
def test_a_repository_is_refused_before_its_weights_download(hub, changes, message):
    for change in changes:
        change(hub.files)
    assert_both_refuse(settings_of("owner/model"), message)
    assert fetched_weights(hub) == []


@pytest.mark.parametrize("fault", ["quantisation", "data type", "left-over tensor", "no tokenizer"])
def test_a_folder_is_refused_alike(tiny_model, tmp_path, fault):
    (changes, message), files = FAULTS[fault], files_of(tiny_model)
    for change in changes:
        change(files)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert_both_refuse(settings_of(tmp_path), message)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not here")
@pytest.mark.parametrize(("name", "parameters"), PARAMETERS.items(), ids=PARAMETERS)
def test_published_configs_are_planned_without_weights(name, parameters):
    (model,) = plan(settings_of(PUBLISHED / name)).models
    assert model.parameters == parameters


@pytest.fixture
def split_gguf(hub, tiny_model, tmp_path):
    """The repository holds one GGUF model in three files."""
    (tmp_path / "repository").mkdir()
    write_gguf(tiny_model, tmp_path / "repository" / "m-Q8_0.gguf", split_max_tensors=7)
    hub.files = files_of(tmp_path / "repository")
    assert len(hub.files) == 3
    return hub


def retyped(data):
    """The header of a Q8_0 matrix of the second layer says TQ2_0 instead."""
    name = b"blk.1.attn_v.weight"
    place = data.index(name) + len(name) + 4 + 2 * 8  # after the number of axes and their lengths
    return data[:place] + bytes([gguf.GGMLQuantizationType.TQ2_0]) + data[place + 1 :]


GGUF_FAULTS = {
    "architecture": (1, lambda data: data.replace(b"llama", b"mamba", 1), "architecture 'mamba'"),
    "pre-tokeniser": (1, lambda data: data.replace(b"smollm", b"newest", 1), "pre-tokeniser 'newest'"),
    "type in the last part": (3, retyped, "'blk.1.attn_v.weight' as 'TQ2_0'"),
    "short part": (2, lambda data: data[:-64], "00002-of-00003.gguf is damaged or incomplete"),
}


@pytest.mark.parametrize(("part", "change", "message"), GGUF_FAULTS.values(), ids=GGUF_FAULTS)
def test_a_gguf_model_is_refused_from_its_headers(split_gguf, part, change, message):
    name = f"m-Q8_0-0000{part}-of-00003.gguf"
    split_gguf.files[name] = change(split_gguf.files[name])
    assert_both_refuse(settings_of("owner/model:Q8_0"), message)
    assert split_gguf.downloads == []


def test_a_gguf_model_is_planned_from_its_headers_as_it_then_loads(split_gguf):
    settings = settings_of("owner/model:Q8_0")
    planned = plan(settings, 1 << 32)
    assert split_gguf.downloads == []
    with closing(ModelHost(settings)) as host:
        assert host.models["owner/model:Q8_0"].info.weight_bytes == planned.models[0].weight_bytes
    assert sorted(split_gguf.downloads) == sorted(split_gguf.files)
    split_gguf.requests.clear()
    assert (plan(settings, 1 << 32), split_gguf.requests) == (planned, [])


def test_nothing_downloads_while_another_model_is_at_fault(hub, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "tokenizer.json").unlink()
    assert_both_refuse(settings_of("owner/model", other), "has no tokenizer")
    (other / "tokenizer.model").write_bytes(sentencepiece_model("bpe"))
    (other / "tokenizer_config.json").unlink()
    assert_both_refuse(settings_of("owner/model", draft=str(other)), "their vocabularies differ")
    (other / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="other has no weights"):
        ModelHost(settings_of("owner/model", other))
    assert fetched_weights(hub) == []


def test_a_model_that_does_not_fit_is_not_downloaded(hub):
    settings = settings_of("owner/model", kv_cache="F32", kv_cache_tokens=2**30)
    assert not plan(settings).fits
    with pytest.raises(ModelError, match="--kv-cache-tokens"):
        ModelHost(settings)
    assert fetched_weights(hub) == []


def test_a_clone_without_its_large_files_can_be_planned(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "clone")
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert plan(settings_of(folder)).models[0].weight_bytes == plan(settings_of(tiny_model)).models[0].weight_bytes
    with pytest.raises(ModelError, match="git lfs pull"):
        ModelHost(settings_of(folder))


@pytest.mark.parametrize(
    "spec",
    [
        '{"network_structure": {"type": "llama"}}',
        """version = 1\nextends = "llama"\n[blocks]\nnorm = "rms"\n[hf.blocks]\n"""
        """vocab_size = { formula = "rows('model.embed_tokens.weight')" }""",
    ],
    ids=["Inferflow's", "ours"],
)
def test_a_spec_that_needs_the_tensors_gets_them_even_from_pytorchs_files(hub, tmp_path, spec):
    configured(model_type="novel")(hub.files)
    (tmp_path / "spec").write_text(spec)
    settings = settings_of("owner/model", spec=tmp_path / "spec")
    parameters = plan(settings).models[0].parameters
    assert fetched_weights(hub) == []
    in_pytorch_files(hub.files)
    hub.main = "b" * 40
    with closing(ModelHost(settings)) as host:
        assert host.models["owner/model"].info.parameters == parameters

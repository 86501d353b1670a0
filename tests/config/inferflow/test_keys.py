"""From keys to settings. What the settings then do is tested in tests/cli/test_inferflow.py."""

import re
import shutil

import pytest

from support.inferflow import SHIPPED, needs_shipped_files, write_ini
from tokenmill.config.gpus import Gpu
from tokenmill.config.inferflow import load_inference_ini, load_perplexity_ini, load_service_ini
from tokenmill.config.inferflow.data_types import DataTypes
from tokenmill.config.inferflow.placement import Placement
from tokenmill.config.machine import usable_cores
from tokenmill.errors import SettingsError
from tokenmill.types.query import Query
from tokenmill.types.strategy import Strategy


@pytest.fixture
def load(tmp_path):
    def load(model=None, engine=None, flag=None, **sections):
        engine, model = {"models": "a", **(engine or {})}, {"model_dir": ".", **(model or {})}
        sections = {name.replace("__", "."): entries for name, entries in sections.items()}
        path = tmp_path / "service.ini"
        return load_service_ini(
            write_ini(path, {"transformer_engine": engine, "model.a": model, **sections}), devices=flag
        )

    return load


def test_defaults_are_the_documented_ones(load):
    ini = load({"device_weight_data_type": "", "decoding_strategy": "", "devices": ""})
    (model,) = ini.settings.models
    assert (model.weights, model.kv_cache, model.quant_threshold, model.delta_ratio) == ("F16", "F16", 4_000_000, 0)
    assert (model.strategy, model.max_context, model.max_concurrent) == (Strategy("top_p"), None, 10)
    assert (ini.placements["a"].device_types, ini.warnings) == (DataTypes("F16", {}, "F16"), [])


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("0", ((0,),)),
        ("0;1", ((0,), (1,))),
        ("0&1", ((0, 1),)),
        ("0&1;2&3", ((0, 1), (2, 3))),
        ("0 | 1, 2 | 3;", ((0, 1), (2, 3))),
        ("CPU", ()),
    ],
)
def test_device_grammar(load, text, groups):
    assert load(engine={"devices": text}).placements["a"].device_groups == groups


@pytest.mark.parametrize("text", ["0&1;2", "0&", "gpu", "-1", "0&0", ";", "0 1"])
def test_faulty_devices(load, text):
    with pytest.raises(SettingsError, match=r"ini:3: \[transformer_engine\] devices: "):
        load(engine={"devices": text})


def test_placement_is_kept_while_the_cpu_runs_the_host_types_and_says_so_once(load):
    model = {
        "devices": "0&1",
        "device_weight_data_type": "q3h_b64t1",
        "device_weight_data_type.ffn_w2": "Q8_B32T2",
        "device_kv_cache_data_type": "Q8",
        "host_weight_data_type": "Q6",
        "host_weight_data_type.ffn_w3": "fp16",
        "host_kv_cache_percent": 50,
        "be_host_embeddings": "false",
    }
    engine = {"models": "a; b", "devices": "2;3", "cpu_layer_count": 3, "decoder_cpu_layer_count": 5}
    ini = load(model, engine, model__b={"model_dir": "."})
    assert ini.placements["a"] == Placement(
        devices="cuda:0&cuda:1",
        device_groups=((0, 1),),
        device_types=DataTypes("Q3H", {"down": "Q8"}, "Q8"),
        encoder_cpu_layers=3,
        decoder_cpu_layers=5,
        host_kv_cache_percent=50,
        host_embeddings=False,
    )
    assert ini.placements["b"].device_groups == ((2,), (3,))
    first = ini.settings.models[0]
    assert (first.weights, first.weight_overrides, first.kv_cache) == ("Q6", {"up": "F16"}, "F16")
    (warning,) = ini.warnings
    assert "runs on the CPU" in warning
    assert not load(model | {"devices": "cpu"}).warnings


@pytest.mark.parametrize(
    ("has_gpu", "flag", "devices", "weights"),
    [
        (True, None, "cuda:1", "Q3H"),
        (False, None, "cpu", "Q6"),
        (False, "auto", "cpu", "Q6"),
        (False, "0", "0", "Q3H"),
        (True, "cpu", "cpu", "Q6"),
        (True, "cpu:0;cpu:1", "cpu:0;cpu:1", "Q6"),
    ],
)
def test_the_machine_and_the_flag_decide_which_types_apply(load, monkeypatch, has_gpu, flag, devices, weights):
    gpus = [Gpu(1, "A card", "GPU-1", 1, 1, is_interpreted=not has_gpu)]
    monkeypatch.setattr("tokenmill.config.inferflow.placement.find_gpus", lambda: gpus)
    keys = {"device_weight_data_type": "Q3H", "host_weight_data_type": "Q6", "host_kv_cache_percent": 50}
    keys |= {"device_kv_cache_data_type": "Q8", "host_kv_cache_data_type": "F32"}
    ini = load(keys, {"devices": "1", "decoder_cpu_layer_count": 5}, flag)
    (model,) = ini.settings.models
    assert (model.devices, model.weights, bool(ini.warnings)) == (devices, weights, not has_gpu and not flag)
    if weights == "Q3H":
        assert (model.kv_cache, model.host_weights, model.host_kv_cache) == ("Q8", "Q6", "F32")
        assert (model.cpu_layers, model.host_kv_cache_percent, model.host_embeddings) == (5, 50, True)


def test_the_log_rotates_as_the_file_says(load):
    keys = {"enable_logging": 1, "log_dir": "logs", "max_size_per_file": "3*1024*1024", "max_file_count": 4}
    server = load(app_env__logging=keys).settings.server
    assert (server.log_max_mib, server.log_backups) == (3, 3)


@pytest.mark.parametrize(
    ("key", "text", "field", "value", "warning"),
    [
        ("delta_tensor_ratio", "0.01", "delta_ratio", 0.01, None),
        ("delta_tensor_ratio", "0.02", "delta_ratio", 0.02, "between 0 and 0.01"),
        ("delta_tensor_ratio", "0.3", "delta_ratio", 0.05, "0.05 is used"),
        ("max_context_len", "0", "max_context", None, None),
        ("max_context_len", "-1", "max_context", None, None),
        ("max_context_len", "16", "max_context", 1024, "1024 is used"),
        ("host_kv_cache_data_type", "Q4", "kv_cache", "Q8", "Q4 becomes Q8"),
        ("encoder_input_template", "simple", "encoder_template", "simple", None),
        ("prompt_template", r"{query}\n", "decoder_template", r"{query}\n", r"Write {\n}"),
        ("prompt_template", "absent", "decoder_template", None, "lists no 'absent'"),
    ],
)
def test_values_at_the_edges(load, key, text, field, value, warning):
    ini = load({key: text})
    assert getattr(ini.settings.models[0], field) == value
    assert [warning in line for line in ini.warnings] == ([True] if warning else [])


def test_threads_never_exceed_the_cores(load):
    ini = load(engine={"cpu_threads": usable_cores() + 1})
    assert ini.settings.threads == usable_cores()
    assert "is lowered to" in ini.warnings[0]
    assert [load(engine={"cpu_threads": count}).settings.threads for count in (0, 1)] == [None, 1]


def test_named_templates_and_which_template_key_wins(load):
    index = {"prompt_template_count": 1, "prompt_template1": "two.lines"}
    lines = {"line_count": 2, "line1": "Q: {query}", "line2": "A:", "line3": "unused"}
    model = {"prompt_template": "two.lines", "decoder_input_template": "{query}"}
    ini = load(model, prompt_templates=index, prompt_template__two__lines=lines)
    assert ini.settings.models[0].decoder_template == "Q: {query}\nA:"
    with pytest.raises(SettingsError, match=r"(?s)is 5, but there is no line4.*must contain \{query\}"):
        load(model, prompt_templates=index, prompt_template__two__lines=lines | {"line_count": 5, "line1": "Q:"})


def test_a_listed_model_needs_its_section_and_a_folder(load):
    with pytest.raises(SettingsError, match=r"(?s)'\[model.lama\]'. Did you mean llama\?.*model_dir: is required"):
        load({"model_dir": ""}, {"models": "a, lama"}, model__llama={"model_dir": "."})


def test_where_a_models_files_are_looked_for(load, tmp_path, monkeypatch):
    def model(**keys):
        ini = load({"model_dir": "models\\a\\", **keys})
        return ini.settings.models[0].source, ini.settings.models[0].model_dir, " ".join(ini.warnings)

    folder = tmp_path / "models" / "a"
    assert f"{folder} does not exist" in model()[2]
    folder.mkdir(parents=True)
    assert model() == (str(folder), None, "")
    assert "read from its own files alone" in model(model_spec_file="spec.json")[2]
    (folder / "spec.json").touch()
    assert model(model_specification_file="spec.json") == (str(folder / "spec.json"), folder, "")
    assert model(model_dir="../models/a")[0] == str(folder)  # as seen from release/, where Inferflow's program was
    monkeypatch.setenv("HOME", str(folder.parent))
    assert model(model_dir="~/a")[0] == str(folder)


def test_a_second_file_supplies_the_environment(tmp_path):
    service = {"transformer_engine": {"models": "a"}, "model.a": {"model_dir": "${config_dir}"}}
    environment = {"app_env.base": {"data_root_dir": "data"}}
    ini = load_service_ini(write_ini(tmp_path / "s.ini", service), write_ini(tmp_path / "b" / "e.ini", environment))
    assert (ini.settings.models[0].source, ini.settings.server.data_dir) == (str(tmp_path / "b"), tmp_path / "b/data")


def test_query_lists(tmp_path):
    def load(main, engine, *queries):
        sections = {
            "main": {"query_list": "mine", **main},
            "mine": {"query_count": len(queries), **{f"query{i}": text for i, text in enumerate(queries, start=1)}},
            "transformer_engine": {"models": "a", **engine},
            "model.a": {"model_dir": "."},
        }
        return load_inference_ini(write_ini(tmp_path / "llm_inference.ini", sections))

    ini = load({}, {}, r"{\t}a{\n}b", r'{"res_prefix": "c\n", "system_prompt": "d"}')
    assert ini.queries == [Query(text="\ta\nb"), Query(res_prefix="c\n", system_prompt="d")]
    assert (ini.max_tokens, ini.seed, ini.temperature) == (300, None, 1)
    assert load({"long_context_test": "true"}, {}, "a").max_tokens == 50_000
    assert load({}, {"is_study_mode": "true"}, "a").max_tokens == 3
    with pytest.raises(
        SettingsError, match=r"(?s)query1: .*valid JSON.*query2: text must be a string.*query3: Give text"
    ):
        load({}, {}, "{text}", '{"text": 1}', "{}")


@needs_shipped_files
def test_every_model_of_the_shipped_service_file_is_accepted(tmp_path):
    shutil.copytree(SHIPPED.parent / "data", tmp_path / "data", copy_function=shutil.copyfile)
    text = (SHIPPED / "inferflow_service.ini").read_text(encoding="utf-8")
    names = [name for name in re.findall(r"^\[model\.(.*)\]", text, re.MULTILINE) if name != "test"]
    path = tmp_path / "bin" / "all.ini"
    path.parent.mkdir()
    path.write_text(text.replace("models = gemma_2b_it", f"models = {','.join(names)}"), encoding="utf-8")
    ini = load_service_ini(path)
    models = {model.name: model for model in ini.settings.models}
    assert len(models) == 33
    assert all(model.source.endswith(".json") for model in models.values())
    assert models["chatglm2_6b"].strategy == Strategy("fsd", {"top_p": 0.9})
    assert models["mistral_7b_instruct"].model_dir == tmp_path / "data/models/mistral_7b_instruct_v0.2"
    assert len([line for line in ini.warnings if "cpu_threads" not in line]) == 2  # no GPU, and InternLM's bare \n


@needs_shipped_files
def test_the_shipped_tool_files():
    first_models = {
        "llm_inference.ini": "gemma_2b_it",
        "llm_inference.tiny.ini": "stories_110m.llama2_c",
        "llm_inference.34b40b_on_24gb_vram.ini": "yi_34b_chat",
    }
    for name, model in first_models.items():
        ini = load_inference_ini(SHIPPED / name)
        assert (ini.settings.models[0].name, len(ini.queries), ini.seed, ini.temperature) == (model, 1, 1, 0.7)
    ini = load_perplexity_ini(SHIPPED / "perplexity.ini")
    assert (ini.test_data_file, ini.max_length, ini.stride) == (
        SHIPPED.parent / "data/datasets/wiki.test.raw",
        512,
        512,
    )

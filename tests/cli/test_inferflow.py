"""The commands on ini files, and what each key does once a model is loaded."""

import json
import socket
import sys
import threading
from contextlib import closing

import httpx
import psutil
import pytest

from support.inferflow import SHIPPED, needs_shipped_files, write_ini
from support.models import write_tiny_llama
from support.server import PATIENCE_S, run_tokenmill, running_server, wait_for
from tokenmill.cli.inferflow import load_service
from tokenmill.cli.options import Flags
from tokenmill.config.inferflow import load_inference_ini, load_service_ini
from tokenmill.llm.host import ModelHost
from tokenmill.server.app import create_app

INFERFLOW_SERVICE = (sys.executable, "-c", "from tokenmill.cli import inferflow_service; inferflow_service()")
SPECIFICATION = {
    "config_file": "config.json",
    "model_files": ["model.safetensors"],
    "model_file_format": "safetensors",
    "tokenizer_files": ["tokenizer.json"],
    "eos_token": "<file_sep>",
    "network_structure": {"type": "transformer.llama"},
}


def engine_sections(model_dir, engine=None, **model):
    return {
        "transformer_engine": {"models": "a", "cpu_threads": 1, **(engine or {})},
        "model.a": {"model_dir": model_dir, **model},
    }


@needs_shipped_files
@pytest.mark.parametrize("name", ["inferflow_service.ini", "inferflow_service.34b40b_on_24gb_vram.ini"])
def test_check_passes_on_the_shipped_files(name):
    result = run_tokenmill("serve", SHIPPED / name, "--check", "--api-key", "secret")
    assert result.returncode == 0, result.stderr
    settings = json.loads(result.stdout)
    assert (settings["server"]["port"], settings["server"]["api_key"]) == (8080, "(set)")
    assert settings["models"][0]["placement"]["device_types"]["kv_cache"] == "Q8"
    assert "cannot be loaded yet" in result.stderr


def test_check_lists_every_error_and_fails(tmp_path):
    path = write_ini(tmp_path / "a.ini", engine_sections(".", {"devices": "0&1;2"}, host_kv_cache_percent=101))
    result = run_tokenmill("serve", path, "--check")
    assert result.returncode == 1
    first, second, *_ = result.stderr.splitlines()
    assert first.startswith(f"Error: {path}:4: [transformer_engine] devices: groups must be of equal size")
    assert second.startswith(f"{path}:7: [model.a] host_kv_cache_percent: must be a whole number from 0 to 100")


def test_flags_beat_the_file_and_only_inferflow_service_listens_everywhere(tmp_path):
    path = write_ini(
        tmp_path / "a.ini", {"main": {"http_port": 81}, **engine_sections(".", host_weight_data_type="Q4")}
    )
    assert load_service(path, Flags({})).settings.server.host == "127.0.0.1"
    settings = load_service(path, Flags({"weights": "Q8"}), every_interface=True).settings
    assert (settings.server.host, settings.server.port, settings.models[0].weights) == ("0.0.0.0", 81, "Q8")


def test_role_tokens_are_resolved_and_unknown_tokens_reported(tmp_path):
    folder = write_tiny_llama(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"user_token_id": 195}')
    path = write_ini(tmp_path / "a.ini", engine_sections(folder, prompt_template="{user_token}{query}{<nothing>}"))
    result = run_tokenmill("serve", path, "--check")
    assert json.loads(result.stdout)["models"][0]["decoder_template"] == "{#195}{query}{<nothing>}"
    assert "the vocabulary lacks '{<nothing>}'" in result.stderr


def test_a_type_that_leaves_most_matrices_in_f16_gets_a_warning(tiny_model, tmp_path, caplog):
    path = write_ini(tmp_path / "a.ini", engine_sections(tiny_model, {"devices": "cpu"}, host_weight_data_type="Q8"))
    warning = "a: 14 of 14 matrices stay in F16, because they have fewer than 4,000,000 elements. To quantise them"
    assert warning in run_tokenmill("serve", path, "--check").stderr
    with closing(ModelHost(load_service_ini(path).settings)):
        assert [record.levelname for record in caplog.records if warning in record.getMessage()] == ["WARNING"]


def test_inferflow_service_on_the_file_in_the_working_directory(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engine = {"devices": "0&1;2&3", "max_concurrent_queries": 1, "is_study_mode": "true", "show_tensors": "true"}
    sections = {
        "main": {"http_port": port},
        **engine_sections(tiny_model, engine, host_weight_data_type="Q8", tensor_quant_threshold="96*96"),
        "app_env.base": {"data_root_dir": "${config_dir}data/", "require_enter_key_to_exit": "true"},
        "app_env.logging": {"enable_logging": 1, "log_dir": "${data_root_dir}logs", "log_name": "${app_name}"},
        "app_env.status_manager": {"enable_monitoring": 1, "status_file": "${data_root_dir}/up.status"},
    }
    write_ini(tmp_path / "inferflow_service.ini", sections)
    log, status = tmp_path / "data/logs/inferflow_service.log", tmp_path / "data/up.status"
    with (
        running_server("--max-queue", 0, command=INFERFLOW_SERVICE, cwd=tmp_path, env={"TOKENMILL_PORT": ""}) as server,
        httpx.Client(base_url=server.url, timeout=PATIENCE_S) as client,
    ):
        assert server.port == port
        assert server.log().count("runs on the CPU") == 1
        assert not psutil.Process(server.process.pid).children()
        assert "--allow-logits" in client.post("/", json={"text": "a", "return_logits": True}).json()["error_text"]

        with client.stream("POST", "/", json={"text": "a", "max_output_len": -1, "ignore_eos": True}) as running:
            lines = running.iter_lines()
            next(lines)
            assert client.post("/", json={"text": "a"}).json()["ret_code"] == "error.busy"
            refused = client.post("/chat/completions", json={"text": "a"})
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "error.busy")
        wait_for(lambda: "outcome=client_left" in log.read_text(), "the hang-up to be logged")
        assert "a step 1: 1 sequences" in log.read_text()
        assert "4 tensors have fewer than 9216 elements" in log.read_text()  # both layers' keys and values
        assert json.loads(status.read_text())["pid"] == server.process.pid
    assert server.process.returncode == 0
    assert (tmp_path / "tensor_dump.txt").stat().st_size
    assert any(path.is_file() for path in (tmp_path / "data").iterdir())  # the history
    assert not status.exists()


def test_a_models_temperature_applies_to_requests_that_give_none(tiny_model, tmp_path):
    path = write_ini(tmp_path / "a.ini", engine_sections(tiny_model, {"devices": "cpu"}, temperature=0))
    with running_server(path) as server, httpx.Client(base_url=server.url, timeout=PATIENCE_S) as client:
        for route, body, text_of in (
            ("/", {"text": "Hi", "stream": False}, lambda reply: reply["text"]),
            ("/v1/completions", {"prompt": "Hi"}, lambda reply: reply["choices"][0]["text"]),
        ):
            default, null, greedy, warm = (
                text_of(client.post(route, json={**body, "max_tokens": 16, "seed": 1, **own}).json())
                for own in ({}, {"temperature": None}, {"temperature": 0}, {"temperature": 1})
            )
            assert default == null == greedy != warm
        assert "temperature:" not in server.log()


def test_the_temperature_in_main_is_only_for_a_query_list(tmp_path):
    sections = {**engine_sections(".", {"devices": "cpu"}, temperature=0.2), "list": {"query_count": 1, "query1": "Hi"}}

    def file(**main):
        return write_ini(tmp_path / "a.ini", {"main": main, **sections})

    (warning,) = load_service_ini(file(temperature=0.5)).warnings
    assert "[main] temperature: has no effect on a server. Put it in [model.NAME]" in warning
    assert load_service_ini(file(temperature=0.5, query_list="list")).warnings == []
    assert load_inference_ini(file(temperature=0.5, query_list="list")).temperature == 0.5
    assert load_inference_ini(file(query_list="list")).temperature == 0.2


def test_generate_answers_a_query_list_as_one_batch(tiny_model, tmp_path):
    same_prompt = '{"text": "Hi", "decoder_input_template": "<|im_start|>{question}"}'
    queries = {"query_count": 3, "query1": "Hi", "query2": same_prompt, "query3": "Bye"}
    main = {"inference_engine_config": "${config_dir}/engine.ini", "query_list": "list", "query_random_seed": 5}
    write_ini(tmp_path / "engine.ini", engine_sections(tiny_model, prompt_template="{bos}{query}"))
    path = write_ini(tmp_path / "llm_inference.ini", {"main": main, "list": queries})
    first, second, third = json.loads(run_tokenmill("generate", path, "--json").stdout)["answers"]
    assert first["token_ids"] == second["token_ids"] != third["token_ids"]
    assert len(first["token_ids"]) == 300
    result = run_tokenmill("generate", path)
    assert result.stdout.split() == f"{first['text']} {second['text']} {third['text']}".split()
    assert "tokens/s" in result.stderr


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """One host with a model for each set of keys. The widths are whole numbers of every type's blocks."""
    folder = tmp_path_factory.mktemp("keys")
    write_tiny_llama(folder / "model", hidden_size=256, intermediate_size=512, num_attention_heads=4, vocab_size=512)
    (folder / "model" / "spec.json").write_text(json.dumps(SPECIFICATION))
    q4 = {"host_weight_data_type": "Q4", "tensor_quant_threshold": 0}
    models = {
        "default": {"device_weight_data_type": "Q2", "device_kv_cache_data_type": "Q8"},
        "q4": q4 | {"host_kv_cache_data_type": "Q8", "max_context_len": 100},
        "threshold": q4 | {"tensor_quant_threshold": "256*512", "max_context_len": 10_000},
        "override": q4 | {"host_weight_data_type.ffn_w2": "F16"},
        "delta": q4 | {"delta_tensor_ratio": 0.01},
        "specified": {"model_specification_file": "spec.json"},
    }
    sections = {
        "main": {"worker_count": 3},
        "transformer_engine": {"models": ",".join(models), "cpu_threads": 1, "max_concurrent_queries": 2},
        **{f"model.{name}": {"model_dir": "model", **keys} for name, keys in models.items()},
    }
    settings = load_service_ini(write_ini(folder / "service.ini", sections)).settings
    with closing(ModelHost(settings)) as host:
        yield host, settings


def test_data_type_keys(loaded):
    info = {name: model.info for name, model in loaded[0].models.items()}
    assert [(info[name].weights, info[name].kv_cache) for name in ("default", "q4")] == [("F16", "F16"), ("Q4", "Q8")]
    assert info["q4"].kv_bytes_per_token < 0.6 * info["default"].kv_bytes_per_token
    assert info["q4"].weight_bytes < 0.4 * info["default"].weight_bytes
    for name in ("threshold", "override", "delta"):
        assert info["q4"].weight_bytes < info[name].weight_bytes < info["default"].weight_bytes


def test_context_engine_and_specification_keys(loaded):
    models = loaded[0].models
    assert [models[name].info.max_context for name in ("default", "q4", "threshold")] == [8192, 100, 8192]
    assert (models["default"].info.threads, models["default"].info.max_concurrent) == (1, 2)
    assert models["specified"].tokenizer.eos_id == models["default"].tokenizer.token_id("<file_sep>")


def test_worker_count_is_the_number_of_request_threads(loaded):
    app = create_app(*loaded)
    all_busy = threading.Barrier(3, timeout=PATIENCE_S)

    def thread_id(_):
        all_busy.wait()
        return threading.get_ident()

    with closing(app.state.telemetry), app.state.traffic.workers as workers:
        assert len(set(workers.map(thread_id, range(12)))) == 3

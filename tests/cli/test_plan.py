import json
import platform
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import typer
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from support.models import SMOL, write_windowed_llama
from support.monitors import Scrape
from support.server import run_tokenmill, running_server, wait_for
from tokenmill.cli.plan import parse_size, plan
from tokenmill.errors import SettingsError

SHAPES = Path(__file__).parents[2] / "benchmarks/gpu/shapes"  # each is a config and nothing else
LARGE = SHAPES / "llama-3-8b"
ON_24_GB = [f"yi={SHAPES / 'yi-34b'}", "--devices", "0", "--memory", "24GB", "--host-memory", "64GB"]


def run_plan(*arguments):
    app = typer.Typer()
    app.command()(plan)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def figures(*arguments):
    return json.loads(run_plan(*arguments, "--json"))


def test_a_34b_model_fits_24_gb_with_q3h_and_with_whatever_else_is_advised():
    refused = figures(*ON_24_GB)
    assert (refused["fits"], refused["models"][0]["weights"]) == (False, "BF16")
    assert refused["models"][0]["parameters"] == 34_388_917_248
    dtype, layers = re.fullmatch(
        r"It would fit with --weights (\w+), or with --cpu-layers (\d+)\.", refused["advice"]
    ).groups()
    assert dtype == "Q3H"
    assert [figures(*ON_24_GB, "--cpu-layers", int(layers) - fewer)["fits"] for fewer in (0, 1)] == [True, False]
    found = figures(*ON_24_GB, "--weights", "Q3H", "--kv-cache", "Q8")
    assert found["max_users"] >= 4
    assert found["weight_bytes"] < found["memories"][1]["total_bytes"] <= found["memory_bytes"] == 24 * 10**9


def test_an_moe_model_fits_a_small_card_with_its_experts_on_the_cpu(tmp_path):
    config = json.loads((LARGE / "config.json").read_text())
    experts = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | experts | {"num_experts_per_tok": 2}))
    arguments = [tmp_path, "--devices", "0", "--memory", "12GB", "--host-memory", "64GB"]
    assert "--cpu-experts" in figures(*arguments)["advice"]
    found = figures(*arguments, "--cpu-experts")
    host, gpu = found["models"][0]["shares"]
    assert (found["fits"], host["has_all_experts"], host["kv_bytes_per_token"], gpu["layers"]) == (True, True, 0, 32)
    assert host["weight_bytes"] == 32 * 8 * 3 * 4096 * 14336 * 34 // 32 + 2 * 128256 * 4096  # in Q8, and the table
    assert re.search(r"cpu +all experts", run_plan(*arguments, "--cpu-experts"))


def test_placement_moves_bytes_from_the_gpus_table_to_the_hosts():
    def totals(*flags):
        arguments = [*ON_24_GB, "--weights", "Q3H", "--kv-cache-tokens", 4096, *flags]
        memories, text = figures(*arguments)["memories"], run_plan(*arguments)
        for memory, table in zip(memories, re.findall(r"Memory of .*?Available", text, re.DOTALL), strict=True):
            *parts, total = (float(size.replace(",", "")) for size in re.findall(r" ([\d,]+\.\d)\n", table))
            assert sum(parts) == pytest.approx(total, abs=0.3) == memory["total_bytes"] / 2**20
        return np.array([memory["total_bytes"] for memory in memories])

    plain, cache_bytes = totals(), 4096 * 2 * 60 * 8 * 128 * 2
    assert (totals("--host-kv-cache-percent", 25) - plain).tolist() == [cache_bytes // 4, -cache_bytes // 4]
    assert (totals("--swap-tokens", 4096) - plain).tolist() == [cache_bytes, 0]
    assert (totals("--host-embeddings") - plain)[1] == -64000 * 7168 * 34 // 32
    assert 0.45 < totals("--cpu-layers", 30)[1] / plain[1] < 0.6


@pytest.mark.parametrize("devices", ["0;1", "0&1", "cpu:0;cpu:1", "cpu:0&cpu:1"])
def test_each_of_two_devices_holds_about_half(devices):
    (model,) = figures(LARGE, "--devices", devices, "--memory", "80GB")["models"]
    (whole,) = figures(LARGE, "--devices", devices[: len(devices) // 2], "--memory", "80GB")["models"]
    for key in ("weight_bytes", "kv_bytes_per_token"):
        assert all(0.4 < share[key] / whole[key] < 0.6 for share in model["shares"])


def test_a_draft_model_is_planned_too():
    found = figures(f"big={LARGE}", "--draft", SMOL, "--memory", "24GiB", "--max-context", 1024)
    assert [(model["name"], model["max_context"]) for model in found["models"]] == [
        ("big", 1024),
        ("big's draft", 1024),
    ]


def test_the_json_for_one_model():
    found = json.loads(
        run_tokenmill("plan", SMOL, "--memory", "24GiB", "--weights", "F32", "--kv-cache", "F16", "--json").stdout
    )
    with Path(hf_hub_download(SMOL, "model.safetensors")).open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        stored_bytes = file.seek(0, 2) - 8 - header_bytes

    assert found["weight_bytes"] == 2 * stored_bytes, "the file is BF16"
    assert found["kv_bytes_per_token"] == 2 * 30 * 3 * 64 * 2 == 23_040
    assert found["max_users"] == (24 * 1024 - 128 - 513 - 19) // 180, "MiB: process, weights, buffers, a context"
    (model,) = found.pop("models")
    assert model["kv_bytes_per_token_by_type"] == {
        "F32": 46_080,
        "F16": 23_040,
        "Q16": 2 * 30 * 3 * (128 + 4),
        "Q8": 2 * 30 * 3 * 2 * (32 + 2),
    }
    assert " ".join(found) == (
        "version weight_bytes kv_bytes_per_token max_users memory_bytes process_bytes fits advice memories"
    )
    assert " ".join(model) == (
        "name family parameters layers kv_heads head_dim weights weight_bytes weight_bytes_by_type "
        "weight_conversions kv_cache kv_bytes_per_token kv_bytes_per_token_by_type user_bytes_by_type caches "
        "scratch_bytes swap_bytes max_context request_tokens max_concurrent kv_cache_tokens max_users devices shares "
        "vision_tower"
    )


@pytest.mark.parametrize(
    ("flags", "users"),
    [
        ([], 8),  # 15 GiB of weights leave 8.8, and a context takes 1
        (["--max-context", 4096], 17),
        (["--kv-cache", "Q8"], 16),
        (["--swap-tokens", 16384], 6),
        (["--kv-cache-tokens", 20000], 2),
    ],
)
def test_users_follow_the_flags_of_serve(flags, users):
    found = figures(LARGE, "--memory", "24GiB", "--weights", "F16", "--port", 9000, *flags)
    assert found["models"][0]["parameters"] == 8_030_261_248
    assert found["max_users"] == users


def test_several_models_share_the_memory():
    found = figures(f"a={LARGE}", f"b={LARGE}", "--memory", "48GiB", "--weights", "F16")
    assert [(model["name"], model["max_users"]) for model in found["models"]] == [("a", 8), ("b", 8)]
    assert "max_users" not in found


def test_an_ini_file_is_planned_as_it_would_be_served(tiny_model, tmp_path):
    ini = tmp_path / "service.ini"
    ini.write_text(
        f"[transformer_engine]\nmodels = small\n[model.small]\nmodel_dir = {tiny_model}/\n"
        "host_weight_data_type = F32\nmax_context_len = 512\n"
    )
    (model,) = figures(ini, "--kv-cache", "Q8")["models"]
    assert [model[key] for key in ("name", "weights", "max_context", "kv_cache")] == ["small", "F32", 512, "Q8"]


def test_the_table_shows_the_figures_of_the_json_and_its_assumptions():
    arguments = (f"big={LARGE}", "--memory", "24GiB")
    text, (model,) = run_plan(*arguments), figures(*arguments)["models"]
    for dtype, size in [*model["weight_bytes_by_type"].items(), *model["kv_bytes_per_token_by_type"].items()]:
        assert re.search(rf"^  {dtype}( \(chosen\))? +{size:,} ", text, re.MULTILINE)
    assert re.findall(r"(\w+) \(chosen\)", text) == ["Q8", "Q16" if platform.machine() == "x86_64" else "F16"]
    assert "big fits, for 15 users of 8,192 tokens.\n  With these flags it runs 3 at once." in text
    assert "For more, raise --kv-cache-tokens.\n" in text
    assert "A user is one request that fills the whole context" in text


@pytest.mark.parametrize(
    ("memory", "fits", "verdict"),
    [("8GiB", False, "This does not fit. It would fit with --weights Q6."), ("9GiB", True, "cannot hold one context")],
)
def test_too_little_memory_is_an_answer_with_a_remedy(memory, fits, verdict):
    found = figures(LARGE, "--memory", memory)
    assert (found["fits"], found["max_users"]) == (fits, 0)
    assert verdict in run_plan(LARGE, "--memory", memory)


def test_the_largest_cache_that_can_be_asked_for_gets_a_smaller_one_as_its_remedy():
    assert "--kv-cache-tokens 65536" in run_plan(LARGE, "--memory", "24GiB", "--kv-cache-tokens", str(2**31))


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GiB", 24 << 30), ("24G", 24 << 30), ("24Gi", 24 << 30), ("1.5 gb", 1_500_000_000), ("2000000", 2_000_000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "24", "0GiB", "-1GiB", "GiB", "24XB", "1e9", "inf", "24iB", "9" * 5000])
def test_a_bad_size_is_refused_with_examples(text):
    with pytest.raises(SettingsError, match="such as 24GiB"):
        parse_size(text)


@given(st.integers(1, 10**6))
def test_binary_and_decimal_units(number):
    assert parse_size(f"{number}TiB") == 1024 * parse_size(f"{number}GiB") == 2**20 * parse_size(f"{number}MiB")
    assert parse_size(f"{number}TB") == parse_size(f"{number}000GB") == number * 10**12


@pytest.mark.parametrize(
    ("real", "weights", "kv_cache"), [(True, "Q8", "F16"), (False, "Q4", "Q8"), (False, "F16", "F32")]
)
def test_a_server_allocates_what_the_plan_says(tiny_model, real, weights, kv_cache):
    arguments = [SMOL if real else tiny_model, "--weights", weights, "--kv-cache", kv_cache, "--threads", 1]
    arguments += ["--max-context", 1024, "--max-concurrent", 3]
    planned = figures(*arguments)
    (model,) = planned["models"]

    def post(first_id, max_tokens):
        return {"prompt": list(range(first_id, first_id + 160)), "max_tokens": max_tokens, "ignore_eos": True}

    with running_server(*arguments) as server, ExitStack() as connections:
        server.post("/v1/completions", post(1000, 1)).raise_for_status()
        cached = Scrape(server.get("/metrics").text)
        for user in range(3):
            connections.enter_context(server.send("/v1/completions", post(2000 + user, 800)))
        busy = wait_for(lambda: (now := Scrape(server.get("/metrics").text))("vllm:prompt_tokens_total") == 640 and now)
        resident_bytes = psutil.Process(server.process.pid).memory_info().rss

    used = {sample.labels["use"]: sample.value for sample in busy.select("tokenmill_memory_bytes")}
    (cache,) = busy.select("vllm:cache_config_info")
    assert used["weights"] == planned["weight_bytes"]
    assert used["scratch"] <= model["scratch_bytes"]
    assert cached("tokenmill_memory_bytes", use="kv_cached") == 160 * planned["kv_bytes_per_token"]
    assert int(cache.labels["num_gpu_blocks"]) * int(cache.labels["block_size"]) == model["kv_cache_tokens"]
    in_use = used["weights"] + used["kv_live"] + used["kv_cached"]
    assert in_use < resident_bytes <= in_use + 200e6


def test_windows_fit_five_times_the_users(tmp_path):
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": sizes}))  # Gemma 3 4B
    found = figures(tmp_path, "--max-context", 32768, "--memory", "24GiB", "--kv-cache", "F16")
    (model,) = found["models"]
    assert [(each["kind"], each["layers"]) for each in model["caches"]] == [("full", 5), ("window", 29)]
    layer_bytes = 2 * 4 * 256 * 2
    assert model["user_bytes_by_type"]["F16"] == layer_bytes * (5 * 32768 + 29 * 2 * (1024 + 32))
    assert found["max_users"] == 23


def test_a_server_allocates_each_kind_of_cache_as_planned(tmp_path):
    source, spec = write_windowed_llama(tmp_path).values()
    arguments = source, "--spec", spec, "--max-context", 1024, "--max-concurrent", 3
    planned = {each["kind"]: each["bytes_by_memory"]["cpu"] for each in figures(*arguments)["models"][0]["caches"]}
    with running_server(*arguments) as server:
        scrape = Scrape(server.get("/metrics").text)
    assert {
        kind: scrape("tokenmill_cache_bytes", kind=kind, state="capacity") for kind in ("full", "window")
    } == planned

"""What telemetry says of ops, drafts, GPUs and the two KV pools. A stand-in plays the NVIDIA driver."""

import sys
from types import SimpleNamespace

import pytest

from support.monitors import Scrape
from support.server import wait_for
from support.telemetry import finished_request, still_model
from tokenmill.telemetry.reports import Scope
from tokenmill.telemetry.sampler import Sampler
from tokenmill.types.observation import EngineSnapshot


class NotSupportedError(Exception):
    pass


@pytest.fixture
def driver(monkeypatch):
    def utilization(card):
        if card == "GPU-slice":
            raise NotSupportedError
        return SimpleNamespace(gpu=80)

    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: uuid,
        nvmlDeviceGetName=lambda _: "Some card",
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=3000, total=8000),
        nvmlDeviceGetUtilizationRates=utilization,
        NVMLError_NotSupported=NotSupportedError,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)


def last_point(telemetry):
    (series,) = wait_for(lambda: telemetry.reports.series(Scope())["series"], "a sample")
    return {key: values[-1] for key, values in series["points"].items()}


@pytest.mark.usefixtures("driver")
def test_with_gpus_the_figures_are_the_cards_and_the_two_real_pools(start_telemetry):
    cards = ("GPU-whole", "GPU-whole", "GPU-slice")
    model = still_model(gpu_uuids=cards, host_cache_bytes=25 * 4096, swap_bytes=100 * 3072)
    model.state = EngineSnapshot(kv_usage=0.5, swap_usage=0.1)
    telemetry = start_telemetry(model)
    point = last_point(telemetry)
    # A quarter of the host's KV memory belongs to the cache and is half full. The rest is the swap pool.
    assert (point["gpu_kv_cache_percent"], point["cpu_kv_cache_percent"]) == (50, 20)
    assert (point["gpu_memory_used_bytes"], point["gpu_memory_total_bytes"]) == (6000, 16_000)
    assert point["gpu_utilization_percent"] == 80
    assert telemetry.reports.stats(Scope())["models"][0]["cpu_kv_cache_percent"] == pytest.approx(20)
    scrape = wait_for(
        lambda: (now := Scrape(telemetry.metrics().decode())).select("tokenmill_gpu_utilization_ratio") and now
    )
    assert scrape("vllm:cpu_cache_usage_perc") == pytest.approx(0.2)
    assert scrape("tokenmill_gpu_utilization_ratio") == 0.8
    assert scrape("tokenmill_gpu_memory_used_bytes", uuid="GPU-slice") == 3000


def test_without_the_drivers_library_a_gpu_has_no_readings_and_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Sampler(still_model()).take().gpus == ()
    assert not caplog.records
    sampler = Sampler(still_model(gpu_uuids=("GPU-whole",)))
    assert [sampler.take().gpus for _ in range(2)] == [(), ()]
    assert caplog.text.count("Cannot read the GPU") == 1


def test_a_steps_time_is_split_by_op_and_adds_up(start_telemetry):
    model = still_model()
    model.state = EngineSnapshot(op_seconds_total={"prefill": {"product": 7}, "decode": {"product": 1}})
    telemetry = start_telemetry(model)
    ops = {"prefill": {"product": 7}, "decode": {"attention": 0.5, "product": 2.25}}
    model.state = EngineSnapshot(decode_steps_total=100, decode_seconds_total=2, op_seconds_total=ops)
    (decode,) = wait_for(lambda: telemetry.reports.stats(Scope())["steps"], "a sample")
    assert (decode["kind"], decode["count"], decode["mean_ms"]) == ("decode", 100, 20)
    assert [tuple(op.values()) for op in decode["ops"]] == [
        ("product", 12.5, 0.625),
        ("attention", 5, 0.25),
        ("outside_ops", 2.5, 0.125),
    ]
    assert Scrape(telemetry.metrics().decode())("tokenmill_op_seconds_total", kind="decode", op="product") == 2.25


def test_drafts_are_counted_under_vllms_names_and_in_the_workload(start_telemetry):
    model = still_model()
    model.state = EngineSnapshot(drafts_total=5, drafted_tokens_total=20, accepted_tokens_total=15)
    telemetry = start_telemetry(model)
    assert telemetry.reports.stats(Scope())["workload"]["acceptance_rate"] is None
    telemetry.record(finished_request(drafted_tokens=20, accepted_tokens=15))
    assert telemetry.reports.stats(Scope())["workload"]["acceptance_rate"] == 0.75
    scrape = Scrape(telemetry.metrics().decode())
    names = ("drafts", "draft_tokens", "accepted_tokens")
    assert [scrape(f"vllm:spec_decode_num_{name}_total", engine="0") for name in names] == [5, 20, 15]

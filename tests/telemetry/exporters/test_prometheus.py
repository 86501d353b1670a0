import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.monitors import Scrape
from support.programs import require
from support.telemetry import finished_request, still_model
from tokenmill.errors import ERROR_CLASSES
from tokenmill.telemetry.exporters.opensearch.outbox import Outbox, Parcel
from tokenmill.telemetry.exporters.prometheus import render_metrics
from tokenmill.telemetry.exporters.tally import Tally
from tokenmill.telemetry.roster import Roster
from tokenmill.types.observation import EngineSnapshot, Sample
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import STAGES, Timeline

VLLM_CURRENT = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
    "counter": "prompt_tokens generation_tokens num_preemptions prefix_cache_queries prefix_cache_hits request_success",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds request_time_per_output_token_seconds
        e2e_request_latency_seconds request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
        request_inference_time_seconds request_prompt_tokens request_generation_tokens request_max_num_generation_tokens
        request_params_max_tokens request_params_n iteration_tokens_total""",
}
VLLM_OLDER = {
    "gauge": """gpu_cache_usage_perc cpu_cache_usage_perc num_requests_swapped avg_prompt_throughput_toks_per_s
        avg_generation_throughput_toks_per_s gpu_prefix_cache_hit_rate cpu_prefix_cache_hit_rate""",
    "histogram": "time_per_output_token_seconds",
}


def render(*records, models=None, outbox=None):
    models = models or [still_model()]
    tally = Tally([model.info for model in models])
    for record in records:
        tally.on_request(record)
    return render_metrics(Roster(models), tally, outbox)


def scrape_after(*records, **options):
    return Scrape(render(*records, **options).decode())


def refused(**fields):
    timeline = Timeline(started=0.0, received=0.001, sent=0.002)
    return finished_request(timeline=timeline, finish_reason=None, params=None, output_tokens=0, **fields)


@pytest.mark.parametrize(("names", "engine"), [(VLLM_CURRENT, "0"), (VLLM_OLDER, None)])
def test_vllms_metrics_exist_before_any_request_with_their_types_and_labels(names, engine):
    families = {family.name: family for family in scrape_after().families}
    for kind, words in names.items():
        for word in words.split():
            family = families[f"vllm:{word}"]
            assert family.type == kind
            assert {(each.labels["model_name"], each.labels.get("engine")) for each in family.samples} == {
                ("mill", engine)
            }


def test_engine_figures_are_read_at_each_scrape():
    model = still_model(swap_tokens=64)
    tally = Tally([model.info])
    model.state = EngineSnapshot(
        running=3, waiting=5, swapped=2, kv_usage=0.75, swap_usage=0.5, memory_bytes={"weights": 900, "kv_live": 70},
        prompt_tokens_total=400, generation_tokens_total=41, prefix_queries_total=400, prefix_hits_total=100,
        preemptions_total=7, step_tokens_total={1: 30, 100: 3},
    )  # fmt: skip
    tally.on_sample(
        Sample(
            model_name="mill", start_unix=0, end_unix=1, snapshot=model.state,
            prompt_tokens_per_s=300.0, generation_tokens_per_s=12.5,
        )
    )  # fmt: skip
    busy = Scrape(render_metrics(Roster([model]), tally, None).decode())
    gauges = {
        "num_requests_running": 3, "num_requests_waiting": 5, "num_requests_swapped": 2, "kv_cache_usage_perc": 0.75,
        "gpu_cache_usage_perc": 0.75, "cpu_cache_usage_perc": 0.5,
    }  # fmt: skip
    expected = gauges | {
        "prompt_tokens_total": 400, "generation_tokens_total": 41, "num_preemptions_total": 7,
        "prefix_cache_queries_total": 400, "prefix_cache_hits_total": 100, "gpu_prefix_cache_hit_rate": 0.25,
        "avg_prompt_throughput_toks_per_s": 300, "avg_generation_throughput_toks_per_s": 12.5,
        "iteration_tokens_total_count": 33, "iteration_tokens_total_sum": 330,
    }  # fmt: skip
    assert {name: busy(f"vllm:{name}") for name in expected} == expected
    assert busy("tokenmill_memory_bytes", use="kv_live") == 70
    assert busy("vllm:cache_config_info", block_size="16", num_gpu_blocks="256", num_cpu_blocks="4") == 1

    model.state = EngineSnapshot()
    idle = Scrape(render_metrics(Roster([model]), tally, None).decode())
    assert [idle(f"vllm:{name}") for name in gauges] == [0] * len(gauges)


def test_a_request_gives_one_sample_per_gap_and_stages_that_add_up():
    scrape = scrape_after(
        finished_request(receive_s=0.5, queue_s=2, prefill_s=1, gaps_s=(0.125, 0.125, 0.5)),
        finished_request(prefill_s=0.25, gaps_s=(), params=SamplingParams(max_tokens=10**400)),
    )
    counts_and_sums = {
        "time_to_first_token_seconds": (2, 3.75),
        "inter_token_latency_seconds": (3, 0.75),
        "time_per_output_token_seconds": (3, 0.75),
        "request_time_per_output_token_seconds": (2, 0.25),
        "e2e_request_latency_seconds": (2, 4.5),
        "request_queue_time_seconds": (2, 2),
        "request_prefill_time_seconds": (2, 1.25),
        "request_decode_time_seconds": (2, 0.75),
        "request_inference_time_seconds": (2, 2),
        "request_prompt_tokens": (2, 20),
        "request_generation_tokens": (2, 5),
        "request_params_max_tokens": (2, 2 * (2048 - 10)),
    }
    for name, expected in counts_and_sums.items():
        assert (scrape(f"vllm:{name}_count"), scrape(f"vllm:{name}_sum")) == expected, name
    assert scrape("vllm:inter_token_latency_seconds_bucket", le="0.15") == 2
    assert sum(scrape("tokenmill_request_stage_seconds_sum", stage=stage) for stage in STAGES) == 4.5


def test_each_error_class_starts_at_zero_and_a_client_that_left_is_none_of_them():
    def errors(scrape):
        return [scrape("tokenmill_request_errors_total", model_name="mill", error_class=name) for name in ERROR_CLASSES]

    assert errors(scrape_after()) == [0, 0, 0, 0]
    scrape = scrape_after(
        *[refused(outcome="overload")] * 2,
        finished_request(outcome="timeout", finish_reason="error"),
        *[finished_request(outcome="client_left", finish_reason="abort")] * 3,
    )
    assert errors(scrape) == [0, 2, 1, 0]
    assert scrape("tokenmill_clients_left_total", model_name="mill") == 3
    assert scrape("tokenmill_requests_total", model_name="mill") == 6
    assert scrape("vllm:request_success_total", finished_reason="abort") == 3
    assert scrape("vllm:e2e_request_latency_seconds_count") == 4, "refusals would flatter the latency"


def test_no_request_creates_a_series():
    scrape = scrape_after(
        refused(model_name=None, outcome="validation"),
        refused(model_name="made-up", outcome="validation"),
        finished_request(),
    )
    assert scrape.series() == scrape_after().series()
    assert scrape("tokenmill_request_errors_total", model_name="", error_class="validation") == 2


@settings(max_examples=10)
@given(st.text('a"\\\n}{,= #ž🙂', min_size=1))
def test_a_model_name_stays_one_label_value(name):
    scrape = scrape_after(finished_request(model_name=name), models=[still_model(name), still_model("other")])
    assert {sample.labels.get("model_name") for sample in scrape.samples} == {name, "other", "", None}
    assert scrape("tokenmill_requests_total", model_name=name) == 1
    assert scrape("tokenmill_requests_total", model_name="other") == 0


def test_shipping_counts_appear_only_with_opensearch():
    outbox = Outbox()
    for _ in range(3):
        outbox.put(Parcel("mill", b"entry"))
    outbox.settle(outbox.take()[0], "rejected")
    scrape = scrape_after(outbox=outbox)
    fates = scrape.select("tokenmill_opensearch_documents_total", model_name="mill")
    assert {sample.labels["result"]: sample.value for sample in fates} == {"indexed": 0, "rejected": 1, "dropped": 0}
    assert scrape("tokenmill_opensearch_pending_documents", model_name="mill") == 2
    assert b"opensearch" not in render()


def test_promtool_objects_to_nothing_but_vllms_names():
    model = still_model('a "b"\n\\')
    model.state = EngineSnapshot(memory_bytes={"weights": 1})
    text = render(finished_request(), models=[still_model(), model], outbox=Outbox())
    result = subprocess.run([require("promtool"), "check", "metrics"], input=text, capture_output=True)

    complaints = set((result.stdout + result.stderr).decode().splitlines())
    names = {line.split()[2] for line in text.decode().splitlines() if line.startswith("# TYPE vllm:")}
    assert complaints == {f"{name} metric names should not contain ':'" for name in names} | {
        # No server that keeps these three names can avoid these.
        'vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix',
        "vllm:avg_prompt_throughput_toks_per_s metric names should not contain abbreviated units",
        "vllm:avg_generation_throughput_toks_per_s metric names should not contain abbreviated units",
    }

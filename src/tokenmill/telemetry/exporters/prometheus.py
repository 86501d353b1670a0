"""The text of /metrics: vLLM's series, current and older, then our own under `tokenmill_`.

Prometheus's linter frowns on some of vLLM's names. They stay, because dashboards and autoscalers query them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from tokenmill.errors import ERROR_CLASSES
from tokenmill.telemetry.exporters.histogram import STEP_TOKEN_BOUNDS, Histogram
from tokenmill.telemetry.exporters.opensearch.outbox import Fate, Outbox, ShippingCounts
from tokenmill.telemetry.exporters.tally import ModelTally, Tally
from tokenmill.types.observation import EngineSnapshot, ModelInfo, ObservedModel, Outcome
from tokenmill.types.request import FinishReason

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # every version of Prometheus reads it, colons included
NO_PREFIX_CACHE = -1  # vLLM's hit rate for a pool that keeps no prefixes


def render_metrics(models: Sequence[ObservedModel], tally: Tally, outbox: Outbox | None) -> bytes:
    """Reads each engine now, so a gauge is never stale."""
    page = _Page()
    tallies, outcomes = tally.read()
    for model in models:
        info, snapshot, requests = model.info, model.snapshot(), tallies[model.info.name]
        by_engine, by_model = _Writer(page, model_name=info.name, engine="0"), _Writer(page, model_name=info.name)
        _vllm_engine(by_engine, info, snapshot)
        _vllm_requests(by_engine, requests)
        _vllm_older(by_model, snapshot, requests)
        _own_engine(by_model, info, snapshot)
        for stage, seconds in requests.stages.items():
            by_model.histogram("tokenmill_request_stage_seconds", "Time per stage of a request.", seconds, stage=stage)
    for name, counts in outcomes.items():
        _own_outcomes(_Writer(page, model_name=name), counts)
    if outbox:
        shipping = outbox.counts()
        for name in outcomes:
            _own_shipping(_Writer(page, model_name=name), name, shipping)
    return generate_latest(page)


class _Page(Collector):
    """One scrape. The format wants each metric's series together, whichever model they belong to."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        yield from self.metrics.values()
        yield from ProcessCollector(registry=None).collect()


class _Writer:
    """Adds series that share some labels."""

    def __init__(self, page: _Page, **labels: str) -> None:
        self._page = page
        self._labels = labels

    def gauge(self, name: str, about: str, value: float, **labels: str) -> None:
        self._metric(name, about, "gauge").add_sample(name, self._labels | labels, value)

    def counter(self, name: str, about: str, value: float, **labels: str) -> None:
        self._metric(name.removesuffix("_total"), about, "counter").add_sample(name, self._labels | labels, value)

    def histogram(self, name: str, about: str, histogram: Histogram, **labels: str) -> None:
        metric, labels, buckets = self._metric(name, about, "histogram"), self._labels | labels, histogram.cumulative()
        for bound, count in buckets:
            metric.add_sample(f"{name}_bucket", labels | {"le": "+Inf" if bound == np.inf else str(bound)}, count)
        metric.add_sample(f"{name}_count", labels, buckets[-1][1])
        metric.add_sample(f"{name}_sum", labels, histogram.sum)

    def _metric(self, name: str, about: str, kind: str) -> Metric:
        return self._page.metrics.setdefault(name, Metric(name, about, kind))


def _vllm_engine(out: _Writer, info: ModelInfo, now: EngineSnapshot) -> None:
    out.gauge("vllm:num_requests_running", "Requests in the running batch.", now.running)
    out.gauge("vllm:num_requests_waiting", "Requests waiting for a place in the batch.", now.waiting)
    out.gauge("vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1.", now.kv_usage)
    out.gauge(
        "vllm:cache_config_info",
        "Always 1; the labels describe the KV cache.",
        1,
        block_size=str(info.block_tokens),
        cache_dtype=info.kv_cache,
        num_gpu_blocks=str(info.kv_cache_tokens // info.block_tokens),
        num_cpu_blocks=str(info.swap_tokens // info.block_tokens),
        enable_prefix_caching="True",
    )
    out.counter("vllm:prompt_tokens_total", "Prompt tokens, cached or not.", now.prompt_tokens_total)
    out.counter("vllm:generation_tokens_total", "Generated tokens.", now.generation_tokens_total)
    out.counter("vllm:num_preemptions_total", "Times a request lost its place in the cache.", now.preemptions_total)
    out.counter("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.", now.prefix_queries_total)
    out.counter("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.", now.prefix_hits_total)
    out.histogram("vllm:iteration_tokens_total", "Tokens per engine step.", _step_sizes(now.step_tokens_total))


def _step_sizes(steps_by_size: Mapping[int, int]) -> Histogram:
    histogram = Histogram(STEP_TOKEN_BOUNDS)
    histogram.observe(np.fromiter(steps_by_size, np.int64), np.fromiter(steps_by_size.values(), np.int64))
    return histogram


def _vllm_requests(out: _Writer, tally: ModelTally) -> None:
    for reason in get_args(FinishReason):
        count = tally.finish_reasons[reason]
        out.counter("vllm:request_success_total", "Accepted requests that ended.", count, finished_reason=reason)
    out.histogram("vllm:time_to_first_token_seconds", "From a request's arrival to its first token.", tally.first_token)
    out.histogram("vllm:inter_token_latency_seconds", "Every gap between two tokens.", tally.gaps)
    out.histogram("vllm:request_time_per_output_token_seconds", "Each request's mean gap.", tally.mean_gap)
    out.histogram("vllm:e2e_request_latency_seconds", "From arrival to the reply's last byte.", tally.end_to_end)
    out.histogram("vllm:request_queue_time_seconds", "From acceptance to the first step.", tally.stages["queue"])
    out.histogram("vllm:request_prefill_time_seconds", "From first step to first token.", tally.stages["prefill"])
    out.histogram("vllm:request_decode_time_seconds", "From first token to last token.", tally.stages["decode"])
    out.histogram("vllm:request_inference_time_seconds", "Prefill plus decode.", tally.inference)
    out.histogram("vllm:request_prompt_tokens", "Prompt tokens per request.", tally.prompt_tokens)
    out.histogram("vllm:request_generation_tokens", "Generated tokens per request.", tally.output_tokens)
    out.histogram("vllm:request_max_num_generation_tokens", "Tokens in the longest choice.", tally.output_tokens)
    out.histogram("vllm:request_params_max_tokens", "The token limit of each request.", tally.max_tokens)
    out.histogram("vllm:request_params_n", "Choices per request.", tally.choices)


def _vllm_older(out: _Writer, now: EngineSnapshot, tally: ModelTally) -> None:
    hit_rate = now.prefix_hits_total / max(1, now.prefix_queries_total)
    out.gauge("vllm:gpu_cache_usage_perc", "Share of the primary KV pool in use, 0 to 1.", now.kv_usage)
    out.gauge("vllm:cpu_cache_usage_perc", "Share of the swap pool in use, 0 to 1.", now.swap_usage)
    out.gauge("vllm:num_requests_swapped", "Requests whose KV cache is in the swap pool.", now.swapped)
    out.gauge("vllm:avg_prompt_throughput_toks_per_s", "Latest prefill rate.", tally.prompt_tokens_per_s)
    out.gauge("vllm:avg_generation_throughput_toks_per_s", "Latest generation rate.", tally.generation_tokens_per_s)
    out.gauge("vllm:gpu_prefix_cache_hit_rate", "Prefix cache hit rate since start, 0 to 1.", hit_rate)
    out.gauge("vllm:cpu_prefix_cache_hit_rate", "Always -1: the swap pool keeps no prefixes.", NO_PREFIX_CACHE)
    out.histogram("vllm:time_per_output_token_seconds", "Every gap between two tokens.", tally.gaps)


def _own_engine(out: _Writer, info: ModelInfo, now: EngineSnapshot) -> None:
    out.gauge(
        "tokenmill_model_info",
        "Always 1; the labels say what runs on what.",
        1,
        family=info.family,
        weights=info.weights,
        kv_cache=info.kv_cache,
        device=info.device,
        hardware=info.hardware,
        instruction_set=info.instruction_set,
        threads=str(info.threads),
    )
    for use, size in now.memory_bytes.items():
        out.gauge("tokenmill_memory_bytes", "Memory by use.", size, use=use)
    out.gauge("tokenmill_memory_bandwidth_bytes_per_second", "Read bandwidth, measured at load.", info.read_bytes_per_s)
    out.counter(
        "tokenmill_decode_read_bytes_total", "Bytes that decode-only steps had to read.", now.decode_bytes_total
    )
    for kind, seconds in (("prefill", now.prefill_seconds_total), ("decode", now.decode_seconds_total)):
        out.counter("tokenmill_step_seconds_total", "Time in engine steps.", seconds, kind=kind)
    out.counter("tokenmill_prefill_tokens_total", "Prompt tokens really computed.", now.prefill_tokens_total)
    out.counter("tokenmill_swap_outs_total", "Times a request moved to the swap pool.", now.swap_outs_total)


def _own_outcomes(out: _Writer, counts: Counter[Outcome]) -> None:
    out.counter("tokenmill_requests_total", "Requests that are over, refused ones included.", counts.total())
    for name in ERROR_CLASSES:
        out.counter("tokenmill_request_errors_total", "Failed requests by class.", counts[name], error_class=name)
    out.counter("tokenmill_clients_left_total", "Requests whose client left; not errors.", counts["client_left"])


def _own_shipping(out: _Writer, model_name: str, counts: ShippingCounts) -> None:
    for fate in get_args(Fate):
        count = counts.fates[model_name, fate]
        out.counter("tokenmill_opensearch_documents_total", "Documents by what became of them.", count, result=fate)
    out.gauge("tokenmill_opensearch_pending_documents", "Documents not yet confirmed.", counts.pending[model_name])

"""Writes the text of /metrics, which has vLLM's series, both current and older, and our own under `tokenmill_`.

Prometheus's linter frowns on some of vLLM's names. They stay, because dashboards and autoscalers query them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from tokenmill.errors import ERROR_CLASSES
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.exporters.histogram import STEP_TOKEN_BOUNDS, Histogram
from tokenmill.telemetry.exporters.opensearch.outbox import Fate, Outbox, ShippingCounts
from tokenmill.telemetry.exporters.tally import ModelTally, Tally
from tokenmill.telemetry.roster import Roster
from tokenmill.telemetry.sampler import host_kv_usage
from tokenmill.telemetry.viewer import ADMIN, Viewer
from tokenmill.types.observation import EngineSnapshot, GpuReading, ModelInfo, Outcome
from tokenmill.types.request import FinishReason

NO_PREFIX_CACHE = -1  # vLLM reports this hit rate for a pool that keeps no prefixes.


def render_metrics(
    roster: Roster,
    tally: Tally,
    outbox: Outbox | None,
    only_replica: str | None = None,
    usage: Sequence[Document] = (),
    viewer: Viewer = ADMIN,
) -> bytes:
    """Returns the text for one scrape. It reads each engine's state at this moment, so a gauge is never stale."""
    page = _Page()
    models = [model for model in roster.recent() if viewer.sees_model(model.info.name)]
    live = {model.info.replica for model in roster.live()}
    tallies, outcomes = tally.read()
    outcomes = {names: counts for names, counts in outcomes.items() if viewer.sees_model(names[0])}
    for model in models:
        info = model.info
        if only_replica in (None, info.replica) and (requests := tallies.get((info.name, info.replica))):
            _model(page, info, model.snapshot(), requests, is_live=info.replica in live)
    for (name, replica), counts in outcomes.items():
        if only_replica in (None, replica):
            _own_outcomes(_Writer(page, model_name=name, replica=replica), counts)
    if outbox and not only_replica:
        shipping = outbox.counts()
        for name in dict.fromkeys(name for name, _ in outcomes):
            _own_shipping(_Writer(page, model_name=name), name, shipping)
    for row in usage:
        _own_usage(_Writer(page, key_name=row["key_name"], model_name=row["model_name"]), row)
    for key_name, count in tally.rate_limited().items():
        if viewer.key_name in (None, key_name) and not only_replica:
            about = "Requests that a key's limits refused."
            _Writer(page, key_name=key_name).counter("tokenmill_key_rate_limited_total", about, count)
    return generate_latest(page)


class _Page(Collector):
    """Collects one scrape by metric, because the format wants a metric's series together, whatever their model."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        yield from self.metrics.values()
        yield from ProcessCollector(registry=None).collect()


class _Writer:
    """Adds series that share some labels."""

    def __init__(self, page: _Page, **labels: str | None) -> None:
        self._page = page
        self._labels = {name: value for name, value in labels.items() if value is not None}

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
        if name not in self._page.metrics:
            self._page.metrics[name] = Metric(name, about, kind)
        return self._page.metrics[name]


def _model(page: _Page, info: ModelInfo, now: EngineSnapshot, tally: ModelTally, *, is_live: bool) -> None:
    by_model = _Writer(page, model_name=info.name, replica=info.replica)
    by_engine = _Writer(page, model_name=info.name, replica=info.replica, engine="0")
    if not is_live:  # The tally is this scrape's own copy, so it may be changed.
        tally.prompt_tokens_per_s = tally.generation_tokens_per_s = 0.0
        tally.gpus = ()
    _vllm_engine(by_engine, info, now)
    _vllm_speculation(by_engine, now)
    _vllm_requests(by_engine, tally)
    _vllm_older(by_model, info, now, tally)
    _own_engine(by_model, info, now)
    _own_gpus(by_model, tally.gpus)
    for stage, seconds in tally.stages.items():
        by_model.histogram("tokenmill_request_stage_seconds", "Time per stage of a request.", seconds, stage=stage)
    if info.task == "generate":
        _own_retrieval(by_model, tally)
    if info.replica:
        by_model.gauge("tokenmill_replica_up", "1 while the replica serves, 0 for a while after it is gone.", is_live)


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


def _vllm_speculation(out: _Writer, now: EngineSnapshot) -> None:
    out.counter("vllm:spec_decode_num_drafts_total", "Drafts verified.", now.drafts_total)
    out.counter("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.", now.drafted_tokens_total)
    out.counter("vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens kept.", now.accepted_tokens_total)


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


def _vllm_older(out: _Writer, info: ModelInfo, now: EngineSnapshot, tally: ModelTally) -> None:
    hit_rate = now.prefix_hits_total / max(1, now.prefix_queries_total)
    out.gauge("vllm:gpu_cache_usage_perc", "Share of the primary KV pool in use, 0 to 1.", now.kv_usage)
    out.gauge("vllm:cpu_cache_usage_perc", "Share of the host KV pool in use, 0 to 1.", host_kv_usage(info, now))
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
    for kind, states in now.cache_bytes.items():
        for state, size in states.items():
            out.gauge("tokenmill_cache_bytes", "Each kind of cache, by state.", size, kind=kind, state=state)
    for tier, tokens in now.prefix_hits_by_tier.items():
        out.counter(
            "tokenmill_prefix_cache_hits_total", "Tokens found in each tier of the prefix cache.", tokens, tier=tier
        )
    if now.disk_cache_bytes is not None:
        out.gauge("tokenmill_disk_cache_bytes", "Size of the prefix cache on disk.", now.disk_cache_bytes)
    out.gauge("tokenmill_memory_bandwidth_bytes_per_second", "Read bandwidth, measured at load.", info.read_bytes_per_s)
    out.counter(
        "tokenmill_decode_read_bytes_total", "Bytes that decode-only steps had to read.", now.decode_bytes_total
    )
    for kind, seconds in (("prefill", now.prefill_seconds_total), ("decode", now.decode_seconds_total)):
        out.counter("tokenmill_step_seconds_total", "Time in engine steps.", seconds, kind=kind)
    for kind, count in (("prefill", now.prefill_steps_total), ("decode", now.decode_steps_total)):
        out.counter("tokenmill_steps_total", "Engine steps.", count, kind=kind)
    for kind, by_op in now.op_seconds_total.items():
        for op, seconds in by_op.items():
            out.counter(
                "tokenmill_op_seconds_total", "Time in each op of the engine's steps.", seconds, kind=kind, op=op
            )
    out.counter("tokenmill_prefill_tokens_total", "Prompt tokens really computed.", now.prefill_tokens_total)
    out.counter("tokenmill_swap_outs_total", "Times a request moved to the swap pool.", now.swap_outs_total)


def _own_gpus(out: _Writer, gpus: Sequence[GpuReading]) -> None:
    for gpu in gpus:
        card = {"uuid": gpu.uuid, "card": gpu.name}
        out.gauge("tokenmill_gpu_memory_used_bytes", "The card's memory in use by any process.", gpu.used_bytes, **card)
        out.gauge("tokenmill_gpu_memory_total_bytes", "The card's memory.", gpu.total_bytes, **card)
        if gpu.utilization_percent is not None:
            about = "Share of the time in which a kernel ran, 0 to 1."
            out.gauge("tokenmill_gpu_utilization_ratio", about, gpu.utilization_percent / 100, **card)


def _own_retrieval(out: _Writer, tally: ModelTally) -> None:
    for stage, timing in tally.retrieval_timings.items():
        for statistic, seconds in vars(timing).items():
            about = "The timings of the latest answer from documents, as its reply gave them."
            out.gauge("tokenmill_retrieval_timing_seconds", about, seconds, stage=stage, statistic=statistic)
    for stage, histogram in tally.retrieval_steps.items():
        about = "Time per stage of an answer from documents."
        out.histogram("tokenmill_retrieval_stage_seconds", about, histogram, stage=stage)


def _own_outcomes(out: _Writer, counts: Counter[Outcome]) -> None:
    out.counter("tokenmill_requests_total", "Requests that are over, refused ones included.", counts.total())
    for name in ERROR_CLASSES:
        out.counter("tokenmill_request_errors_total", "Failed requests by class.", counts[name], error_class=name)
    out.counter("tokenmill_clients_left_total", "Requests whose client left; not errors.", counts["client_left"])


def _own_usage(out: _Writer, row: Document) -> None:
    out.counter("tokenmill_key_requests_total", "A key's requests that were not refused.", row["requests"])
    out.counter("tokenmill_key_prompt_tokens_total", "A key's prompt tokens, cached or not.", row["prompt_tokens"])
    out.counter("tokenmill_key_cached_tokens_total", "A key's prompt tokens that were cached.", row["cached_tokens"])
    out.counter("tokenmill_key_output_tokens_total", "Tokens generated for a key.", row["output_tokens"])
    out.counter("tokenmill_key_engine_seconds_total", "A key's share of the engine's steps.", row["engine_s"])


def _own_shipping(out: _Writer, model_name: str, counts: ShippingCounts) -> None:
    for fate in get_args(Fate):
        count = counts.fates[model_name, fate]
        out.counter("tokenmill_opensearch_documents_total", "Documents by what became of them.", count, result=fate)
    out.gauge("tokenmill_opensearch_pending_documents", "Documents not yet confirmed.", counts.pending[model_name])

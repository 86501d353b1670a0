"""Finds the limits in the engine and its queue, which any kind of request can meet."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.telemetry.breakdowns import ACCEPTED
from tokenmill.telemetry.diagnosis.words import MIN_EVIDENCE_S, Severity, Words, times
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.sampler import SAMPLE_INTERVAL_S
from tokenmill.telemetry.selection import Selection
from tokenmill.telemetry.viewer import ADMIN
from tokenmill.wording import counted

FULL_CACHE_PERCENT = 90
HALF_CACHE_PERCENT = 50
QUEUE_SHARE = 0.15  # Waiting is a finding once it takes this fraction of the requests' time.
# The queue is growing if it holds this many more requests than at its peak in the window's first half.
QUEUE_GROWTH = 2
DOMINANT_SHARE = 0.5
LONG_TOKENS = 256  # Prompts or answers are long if their mean length reaches this.
BANDWIDTH_SHARE = 0.7  # Decode is at its limit once it reaches this fraction of the bandwidth measured at load.

_SMALLER_WEIGHTS = {"F32": "Q8", "F16": "Q8", "BF16": "Q8", "Q8": "Q4", "Q6": "Q4", "Q5": "Q4"}

_ENGINE_FACTS = f"""
    total(preemptions) AS preemptions, total(swap_outs) AS swap_outs,
    total(prefill_seconds) AS prefill_s, total(decode_seconds) AS decode_s, total(decode_bytes) AS decode_bytes,
    total(pending > 0 AND gpu_kv_cache_percent >= {FULL_CACHE_PERCENT}) AS blocked_samples,
    ifnull(max(gpu_kv_cache_percent), 0) AS peak_cache_percent, ifnull(max(running), 0) AS peak_running,
    ifnull(max(pending), 0) AS peak_pending,
    ifnull(max(iif(end_unix < (:start + :end) / 2, pending, 0)), 0) AS earlier_pending"""

# The engine's figures cover every key, so these must too, whoever is looking.
_SHARING_FACTS = "total(priority = 'batch') AS batch_requests, count(DISTINCT key_name || ' ' || priority) AS callers"

_REQUEST_FACTS = f"""
    total(iif({ACCEPTED} AND priority IS NOT 'batch', queue_ms, 0)) AS interactive_queue_ms,
    total(iif({ACCEPTED} AND priority IS NOT 'batch', end_to_end_ms, 0)) AS interactive_ms,
    total(error_code = 'queue_full' AND priority IS NOT 'batch') AS refused, total(ttft_ms IS NOT NULL) AS answered,
    total(finish_reason = 'length') AS cut_off, ifnull(max(concurrency), 0) AS peak_concurrency,
    total(iif({ACCEPTED}, end_to_end_ms, 0)) / 1000 AS request_s,
    ifnull(max(iif({ACCEPTED}, queue_ms, 0)), 0) / 1000 AS longest_queue_s,
    total(outcome IN ('timeout', 'client_left') AND queue_ms > 0 AND image_encoding_ms + prefill_ms = 0)
        AS ended_in_queue,
    total(decode_ms) / 1000 AS request_decode_s, total(prefill_ms) / 1000 AS request_prefill_s,
    total(iif(outcome = 'ok' AND timings IS NULL, receive_ms + validation_ms + post_processing_ms + transmit_ms, 0))
        / 1000 AS outside_s,
    total(image_tokens) AS image_tokens, total(image_tokens > 0) AS image_requests,
    total(iif(image_encoding_ms > 0, image_encoding_ms + prefill_ms, 0)) / 1000 AS image_prompt_s,
    total(iif(ttft_ms IS NULL, 0, prompt_tokens)) AS prompt_tokens,
    total(iif(ttft_ms IS NULL, 0, cached_tokens)) AS cached_tokens, total(output_tokens) AS output_tokens"""


@dataclass(frozen=True)
class Case:
    """Holds what is known about one model in one window."""

    info: Document  # This is the model's `ModelInfo`.
    facts: dict[str, float]
    spent: Document | None  # This is the model's entry under `time_spent` in /stats.

    def __getitem__(self, name: str) -> float:
        return self.facts[name]

    def ratio(self, part: str, *whole: str) -> float:
        """Divides one fact by the sum of others, and returns 0 if that sum is 0."""
        total = sum(self[name] for name in whole)
        return self[part] / total if total else 0.0

    def time_share(self, *stages: str) -> float:
        """Returns these stages' fraction of the requests' time, exactly as the dashboard's bar shows it."""
        mean_ms = self.spent["mean_ms"] if self.spent else {}
        if not mean_ms.get("end_to_end"):
            return 0.0
        return float(sum(mean_ms[stage] for stage in stages) / mean_ms["end_to_end"])


def case_of(selection: Selection, info: Document, spent: Document | None) -> Case:
    facts = selection.rows(f"SELECT {_ENGINE_FACTS} FROM {selection.samples}")[0]
    facts |= selection.rows(f"SELECT {_REQUEST_FACTS} FROM {selection.requests}")[0]
    facts |= selection.rows(f"SELECT {_SHARING_FACTS} FROM {replace(selection, viewer=ADMIN).requests}")[0]
    return Case(info, facts | {"last_pending": _last_pending(selection)}, spent)


def _last_pending(selection: Selection) -> int:
    """Returns the length of the longest queue among the replicas that still served at the end of the window."""
    # SQLite takes `pending` from the row that has the maximum.
    last = selection.execute(f"SELECT max(end_unix), pending FROM {selection.samples} GROUP BY replica").fetchall()
    newest_unix = max((end_unix for end_unix, _ in last), default=0)
    return max((pending for end_unix, pending in last if newest_unix - end_unix < 2 * SAMPLE_INTERVAL_S), default=0)


def _cache_full(case: Case) -> Words:
    if _shares_places(case) or not (case["preemptions"] or _cache_holds_back(case)):
        return None
    tokens, dtype = case.info["kv_cache_tokens"], case.info["kv_cache"]
    recomputed = case["preemptions"] - case["swap_outs"]
    evidence = f"The cache holds {tokens:,} tokens. "
    if case["preemptions"]:
        evidence += f"For lack of room, a running request was put aside {times(case['preemptions'])}."
    else:
        evidence += f"It was up to {case['peak_cache_percent']:.0f}% full while requests waited for room."
    advice = f"Raise --kv-cache-tokens above {tokens:,}"
    advice += "." if dtype == "Q8" else ", or fit more tokens in the same memory with --kv-cache Q8."
    if recomputed:
        advice += " With more --swap-tokens, a request that is put aside need not be computed again."
    return "The KV cache is full", evidence, advice


def _shares_places(case: Case) -> bool:
    """Returns whether requests were put aside to give their place to another caller, while the cache had room."""
    return case["callers"] > 1 and not _had_free_places(case) and case["peak_cache_percent"] < FULL_CACHE_PERCENT


def _cache_holds_back(case: Case) -> bool:
    """Returns whether requests waited for room in the KV cache, as opposed to a place in the batch."""
    waited = case["peak_pending"] and case.time_share("queue") >= QUEUE_SHARE
    # A long prompt waits well before the cache is full, since all of it must fit.
    crowded = case["blocked_samples"] or (waited and case["peak_cache_percent"] >= HALF_CACHE_PERCENT)
    return bool(crowded) and _had_free_places(case)


def _had_free_places(case: Case) -> bool:
    return bool(max(case["peak_running"], case["peak_concurrency"]) < case.info["max_concurrent"])


def _swapping(case: Case) -> Words:
    if not case["swap_outs"] or _shares_places(case):
        return None
    return (
        "Requests are swapped out",
        f"A request was moved to the swap pool {times(case['swap_outs'])}. Its answer pauses meanwhile.",
        f"Raise --kv-cache-tokens above {case.info['kv_cache_tokens']:,}, "
        f"or lower --max-concurrent from {case.info['max_concurrent']} so that fewer answers share the cache.",
    )


def _queue_growing(case: Case) -> Words:
    interactive_suffer = case["refused"] or case.ratio("interactive_queue_ms", "interactive_ms") >= QUEUE_SHARE
    if case["batch_requests"] and not interactive_suffer:
        return None  # Batch work is meant to wait.
    growing = case["last_pending"] >= case["earlier_pending"] + QUEUE_GROWTH
    share = case.time_share("queue")
    waited = share >= QUEUE_SHARE and case["longest_queue_s"] >= MIN_EVIDENCE_S
    evidence = [
        growing and f"Pending requests rose from {case['earlier_pending']:,} to {case['last_pending']:,}.",
        waited and f"Requests spent {share:.0%} of their time in the queue, at worst {case['longest_queue_s']:.1f} s.",
        waited and case["ended_in_queue"] and f"{case['ended_in_queue']:,.0f} timed out or lost their client there.",
        case["refused"] and f"A full queue turned away {counted(case['refused'], 'request')}.",
    ]
    if not any(evidence):
        return None
    title = "The queue is growing" if growing else "Requests wait in the queue"
    return title, " ".join(sentence for sentence in evidence if sentence), _queue_advice(case)


def _queue_advice(case: Case) -> str:
    if _cache_full(case):
        advice = "Raise --kv-cache-tokens first: more requests can run at once only if the cache has room for them."
    elif _had_free_places(case):
        advice = "Prompts arrive faster than they can be read: raise --threads if cores are free, or add a replica."
    else:
        advice = (
            f"Every place was taken: raise --max-concurrent above {case.info['max_concurrent']}. "
            "If answers are slow too, add a replica."
        )
    if case["refused"]:
        advice += f" To let more requests wait, raise --max-queue above {case.info['max_queue']}."
    return advice


def _images(case: Case) -> Words:
    if case["image_prompt_s"] < MIN_EVIDENCE_S or case.ratio("image_prompt_s", "request_s") < DOMINANT_SHARE:
        return None
    return (
        "Images dominate",
        f"Encoding images took {case.time_share('image_encoding'):.0%} of the requests' time, and reading prompts "
        f"{case.time_share('prefill'):.0%}. A request with images had "
        f"{case.ratio('image_tokens', 'image_requests'):,.0f} image tokens on average.",
        "Set a lower --max-image-tokens, which shrinks each image and so shortens both. Small print may then be lost. "
        "Put an image before the question, so that the next question finds it in the prefix cache.",
    )


def _long_prompts(case: Case) -> Words:
    computed = (case["prompt_tokens"] - case["cached_tokens"]) / max(1, case["answered"])
    share = case.ratio("prefill_s", "prefill_s", "decode_s")
    if computed < LONG_TOKENS or share < DOMINANT_SHARE:
        return None
    return (
        "Long prompts dominate",
        f"Reading prompts took {share:.0%} of the engine's time, and {case.time_share('prefill'):.0%} of the "
        f"requests' time. A prompt had {computed:,.0f} new tokens on average, "
        f"and {case.ratio('cached_tokens', 'prompt_tokens'):.0%} of prompt tokens came from the prefix cache.",
        "Shorten the prompts, and put the part they share first so that it is cached. "
        f"A --max-context below {case.info['max_context']:,} refuses the longest ones.",
    )


def _long_answers(case: Case) -> Words:
    length = case.ratio("output_tokens", "answered")
    share = case.ratio("request_decode_s", "request_prefill_s", "request_decode_s")
    if length < LONG_TOKENS or share < DOMINANT_SHARE:
        return None
    return (
        "Long answers dominate",
        f"An answer had {length:,.0f} tokens on average, and writing took {case.time_share('decode'):.0%} of the "
        "requests' time. "
        f"{case['cut_off']:,.0f} of {case['answered']:,.0f} ran until their length limit.",
        "Lower max_tokens in the requests, or ask for brief answers. Streaming lets users read from the first token.",
    )


def _bandwidth_limit(case: Case) -> Words:
    rate, limit = case.ratio("decode_bytes", "decode_s"), case.info["read_bytes_per_s"]
    decode_dominates = case["decode_s"] >= max(MIN_EVIDENCE_S, case["prefill_s"])
    is_near_limit = limit > 0 and rate >= BANDWIDTH_SHARE * limit
    if not (decode_dominates and is_near_limit):
        return None
    smaller = _SMALLER_WEIGHTS.get(case.info["weights"])
    remedy = (
        f"--weights {smaller} instead of {case.info['weights']}" if smaller else "smaller --weights or a smaller model"
    )
    return (
        "Decode runs at the memory-bandwidth limit",
        f"Decode steps read {rate / 1e9:.1f} GB/s of weights and cache. "
        f"At load, the same threads could read {limit / 1e9:.1f} GB/s from memory.",
        f"Each token reads all the weights, so read fewer bytes: use {remedy}.",
    )


def _outside_the_engine(case: Case) -> Words:
    share = case.ratio("outside_s", "request_s")
    if share < DOMINANT_SHARE or case.ratio("outside_s", "answered") < MIN_EVIDENCE_S:
        return None
    # Retrieval has its own findings and does not count towards this one, but the bar shows it as validation.
    shown = case.time_share("receive", "validation", "post_processing", "transmit")
    return (
        "Most time is spent outside the engine",
        f"Receiving, validating and sending took {shown:.0%} of the requests' time.",
        "See which stage is long. Receive and transmit wait for the client or the network; "
        "validation grows with the prompt, which --max-context bounds.",
    )


CONDITIONS: tuple[tuple[str, Severity, Callable[[Case], Words]], ...] = (
    ("cache_full", "problem", _cache_full),
    ("swapping", "problem", _swapping),
    ("queue_growing", "problem", _queue_growing),
    ("images", "limit", _images),
    ("long_prompts", "limit", _long_prompts),
    ("long_answers", "limit", _long_answers),
    ("bandwidth_limit", "limit", _bandwidth_limit),
    ("outside_the_engine", "limit", _outside_the_engine),
)

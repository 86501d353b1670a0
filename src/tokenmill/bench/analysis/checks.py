"""Warns of everything about a level that would make a reader misjudge its figures."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean

from tokenmill.bench.analysis.definitions import FIGURES, show
from tokenmill.bench.analysis.samples import answered, output_tokens
from tokenmill.bench.results import Level, Notice, Workload

LAG_FLOOR_S = 0.003  # Timers are rounded up to whole milliseconds, so less than this is no lag.
# With one open request the load tester is idle. If the server's threads fill every core, the kernel still wakes it up
# to a tick late, which is 1 to 10 ms, as it would any client on that machine.
IDLE_LAG_FLOOR_S = 0.012
LAG_SHARE = 0.1  # Lag taints a figure once it reaches this fraction of it.
STALL_S = 0.05
BUSY_CPU_SHARE = 0.9
BATCHED_TOKENS_PER_CHUNK = 1.2  # Any server joins a few tokens into one chunk, when a character spans them.
UNPLANNED_HIT_RATE = 0.5  # A chat template alone can be a good part of a short prompt.
SPECULATED_SHARE = 0.05  # A smaller fraction of accepted drafts in the output moves no figure much.
MAX_MESSAGES = 3


def level_warnings(level: Level, workload: Workload) -> list[Notice]:
    return [Notice(code=code, message=text) for code, check in _CHECKS.items() if (text := check(level, workload))]


def _failures(level: Level, _: Workload) -> str | None:
    causes = Counter(f"{record.error}: {record.error_message}" for record in level.raw_requests if record.error)
    if not causes:
        return None
    listed = "; ".join(f"{count} × {cause.rstrip('.')}" for cause, count in causes.most_common(MAX_MESSAGES))
    line = next(record.trace_line for record in level.raw_requests if record.error)
    where = f" The first is at line {line} of the trace." if line else ""
    return f"{level.failures} of {level.requests} requests failed and enter no latency figure. {listed}.{where}"


def _no_usage(level: Level, _: Workload) -> str | None:
    if all(record.output_tokens is not None for record in answered(level.raw_requests)):
        return None
    outcome = (
        "Token counts and token rates are unknown, since a chunk need not be a token; the times stand."
        if level.output_tokens_per_s is None
        else "Every such answer ran to its length limit, which is taken as its token count."
    )
    return f"The server sent no `usage`, so prompt lengths are unchecked. {outcome}"


def _input_lengths(level: Level, _: Workload) -> str | None:
    pairs = [(record.asked_input_tokens, record.input_tokens) for record in answered(level.raw_requests)]
    # The server adds passages to a question about documents, so its length is never as asked.
    if level.stages_s or not (means := _mismatch(pairs)):
        return None
    return f"Prompts were not as long as asked: {means}, chat template included."


def _output_lengths(level: Level, workload: Workload) -> str | None:
    pairs = [(record.asked_output_tokens, output_tokens(record)) for record in answered(level.raw_requests)]
    # For the user's own prompts, the length that was asked for is only a limit.
    if workload.prompts_sha256 or not (means := _mismatch(pairs)):
        return None
    return f"Answers were not as long as asked: {means}. The server may not honour ignore_eos, or its context is full."


def _mismatch(pairs: list[tuple[int | None, int | None]]) -> str | None:
    known = [(asked, actual) for asked, actual in pairs if asked is not None and actual is not None]
    if all(asked == actual for asked, actual in known):
        return None
    asked_mean, actual_mean = map(fmean, zip(*known, strict=True))
    return f"{show(actual_mean, 'count')} tokens on average instead of {show(asked_mean, 'count')}"


def _single_chunks(level: Level, _: Workload) -> str | None:
    if not level.single_chunk_answers:
        return None
    return (
        f"{level.single_chunk_answers} answers were one token, or came all at once. They have no latency to divide by, "
        "so latency, throughput per user and system throughput leave them out."
    )


def _batched_chunks(level: Level, _: Workload) -> str | None:
    good = answered(level.raw_requests)
    chunks, tokens = sum(len(record.chunks_s) for record in good), sum(output_tokens(record) or 0 for record in good)
    if not chunks or tokens < BATCHED_TOKENS_PER_CHUNK * chunks:
        return None
    return f"A chunk held {tokens / chunks:.1f} tokens on average, so inter-token latency is the gap between chunks."


def _cache(level: Level, workload: Workload) -> str | None:
    if repeats := sum(record.repeated_prompt for record in level.raw_requests):
        return (
            f"The prompt file ran out: {repeats} of {level.requests} prompts had been sent before, "
            "and a prefix cache would flatter them."
        )
    if workload.turns or (workload.trace and workload.trace.block_tokens):
        return None  # These workloads are meant to hit the cache.
    planned = workload.prefix_tokens / (level.input_tokens.mean or 1)
    if level.cache_hit_rate is None or level.cache_hit_rate <= planned + (1 - planned) * UNPLANNED_HIT_RATE:
        return None
    if level.stages_s:
        cause = "The questions may all find the same passages."
    else:
        cause = "The prompts may be mostly chat template, or their --seed may have been used before."
    return (
        f"{level.cache_hit_rate:.0%} of prompt tokens came from the server's cache, which flatters its first tokens. "
        + cause
    )


def _speculation(level: Level, workload: Workload) -> str | None:
    natural = workload.prompts_sha256 and not workload.body.get("ignore_eos")
    if natural or (level.speculated_share or 0.0) < SPECULATED_SHARE:
        return None
    return (
        f"{show(level.speculated_share, 'share')} of the output tokens were accepted drafts. Answers to synthetic "
        "prompts, or past their natural end, tend to loop, which flatters speculative decoding. "
        "Use your own --prompts without ignore_eos, or serve with --draft none."
    )


def _no_search(level: Level, _: Workload) -> str | None:
    if not level.stages_s or any(record.stages_s.get("hybrid_query_search") for record in level.raw_requests):
        return None
    return (
        "No request searched any documents. Add some with `tokenmill ingest`, "
        "or give a long rawText among the `sources` in --extra-body."
    )


def _found_nothing(level: Level, _: Workload) -> str | None:
    count = sum(bool(record.stages_s) and record.output_tokens == 0 for record in answered(level.raw_requests))
    if not count:
        return None
    return (
        f"{count} of {level.requests} questions found no relevant passage, so the model did not run, which flatters "
        """every time. Use your own --prompts, or add --extra-body '{"min_similarity": -1}'."""
    )


def _client_lag(level: Level, _: Workload) -> str | None:
    usual, longest = level.client.lag_s.p95 or 0.0, level.client.lag_s.max or 0.0
    floor_s = IDLE_LAG_FLOOR_S if level.peak_in_flight <= 1 else LAG_FLOOR_S
    tainted = [
        FIGURES[key].title.lower()
        for key, figure in (("ttft_s", level.ttft_s), ("itl_s", level.itl_s), ("total_s", level.total_s))
        if figure.p50 is not None
        and figure.p99 is not None
        and (usual > max(floor_s, LAG_SHARE * figure.p50) or longest > max(STALL_S, figure.p99 / 2))
    ]
    if not tainted and level.client.cpu_share < BUSY_CPU_SHARE:
        return None
    return (
        f"The load tester itself ran late (p95 {show(usual, 's')}, at worst {show(longest, 's')}, using "
        f"{level.client.cpu_share:.0%} of a core), which taints {', '.join(tainted) or 'throughput'}. "
        "Give it a core of its own."
    )


def _backlog(level: Level, workload: Workload) -> str | None:
    waited_s = level.client_wait_s.p95 or 0.0
    if waited_s <= max(STALL_S, LAG_SHARE * (level.ttft_s.p50 or 0.0)):
        return None
    cause = f"behind --max-in-flight {workload.max_in_flight}" if workload.max_in_flight else "as it fell behind"
    return (
        f"Requests waited in the load tester {cause}: {show(waited_s, 's')} at p95, and only "
        f"{show(level.sent_per_s, 'requests/s')} went out a second. Counted from when it was due, "
        f"the first token took {show(level.ttft_from_due_s.p95, 's')} at p95."
    )


def _saturation(level: Level, _: Workload) -> str | None:
    if level.saturated:
        return "Saturated: open requests and time to first token both kept climbing, so a longer run would look worse."
    if level.output_tokens_per_s and level.steady_tokens_per_s is None and level.users is None:
        return "The level was mostly ramp-up and ramp-down, so it understates capacity. Run it for longer."
    return None


def _short_conversations(level: Level, workload: Workload) -> str | None:
    if not level.turns or not workload.turns or level.turns[-1].turn == workload.turns:
        return None
    return (
        f"No conversation got past turn {level.turns[-1].turn} of {workload.turns}. One ends early if a request "
        "fails, the context is full, the file's chat has no more questions, or the level is over."
    )


def _other_traffic(level: Level, _: Workload) -> str | None:
    if level.server_view is None or level.server_view.requests <= level.requests:
        return None
    return f"The server finished {level.server_view.requests - level.requests} other requests during this level."


_CHECKS: dict[str, Callable[[Level, Workload], str | None]] = {
    "failures": _failures,
    "no_usage": _no_usage,
    "input_lengths": _input_lengths,
    "output_lengths": _output_lengths,
    "single_chunk": _single_chunks,
    "batched_chunks": _batched_chunks,
    "cache": _cache,
    "speculation": _speculation,
    "no_search": _no_search,
    "found_nothing": _found_nothing,
    "client_lag": _client_lag,
    "client_backlog": _backlog,
    "saturation": _saturation,
    "short_conversations": _short_conversations,
    "other_traffic": _other_traffic,
}

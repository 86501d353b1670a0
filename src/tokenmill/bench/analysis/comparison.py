"""Compares two runs. It first warns of what makes them unlike, and then gives the ratios of their figures."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from tokenmill.bench.analysis.definitions import figure_value, show
from tokenmill.bench.analysis.uncertainty import ratio_interval
from tokenmill.bench.results import Level, Notice, Results

COMPARED = (
    ("output_tokens_per_s", None),
    ("system_tokens_per_s", None),
    ("user_tokens_per_s", "mean"),
    ("ttft_s", "p50"),
    ("ttft_s", "p95"),
    ("latency_s", "mean"),
    ("itl_s", "p95"),
)
LENGTH_TOLERANCE = 0.02
SHARE_TOLERANCE = 0.05
ROUND_TRIP_TOLERANCE_S = 0.002
_NOT_SAMPLING = ("ignore_eos", "stream_options")


@dataclass(frozen=True, kw_only=True)
class Ratio:
    """Holds one figure of the other run divided by the baseline's.

    `low` and `high` bound it with 95% confidence, or are None if there were too few requests.
    """

    level: str
    key: str
    statistic: str | None
    baseline: float
    other: float
    ratio: float
    low: float | None
    high: float | None

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "too few samples"
        if self.low <= 1 <= self.high:
            return "no clear difference"
        higher_is_better = self.key.endswith("_per_s")
        return "better" if (self.ratio > 1) == higher_is_better else "worse"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    baseline: str
    other: str
    predicted: list[str]  # This names those of the two runs that were simulated.
    warnings: list[Notice]
    ratios: list[Ratio]


def compare(baseline: Results, other: Results, names: tuple[str, str]) -> Comparison:
    others = {level.label: level for level in other.levels}
    pairs = [(level, others[level.label]) for level in baseline.levels if level.label in others]
    warnings = [
        Notice(code=code, message=f"{subject}: {first} in {names[0]}, {second} in {names[1]}.")
        for code, subject, first, second in (*_setup_differences(baseline, other), *_level_differences(pairs))
    ]
    if not pairs:
        warnings.append(Notice(code="levels", message="The runs share no level of load, so there are no ratios."))
    ratios = [ratio for pair in pairs for key, statistic in COMPARED if (ratio := _ratio(*pair, key, statistic))]
    predicted = [name for name, run in zip(names, (baseline, other), strict=True) if run.prediction]
    return Comparison(baseline=names[0], other=names[1], predicted=predicted, warnings=warnings, ratios=ratios)


def _ratio(baseline: Level, other: Level, key: str, statistic: str | None) -> Ratio | None:
    first, second = figure_value(baseline, key, statistic), figure_value(other, key, statistic)
    if not first or not second:
        return None
    spread = ratio_interval(baseline, other, key, statistic)
    ratio = second / first
    low, high = (ratio * spread[0], ratio * spread[1]) if spread else (None, None)
    return Ratio(
        level=baseline.label,
        key=key,
        statistic=statistic,
        baseline=first,
        other=second,
        ratio=ratio,
        low=low,
        high=high,
    )


def _sampler(results: Results) -> str:
    sent = {name: value for name, value in results.workload.body.items() if name not in _NOT_SAMPLING}
    fields = results.server.sampler | sent
    return json.dumps(fields, sort_keys=True, ensure_ascii=False) if fields else "the server's defaults"


def _prompts(results: Results) -> str:
    workload = results.workload
    if trace := workload.trace:
        blocks = f" in blocks of {trace.block_tokens}" if trace.block_tokens else ""
        return f"a trace with fingerprint {trace.sha256[:12]} from {trace.start_s:g} s on{blocks}"
    if workload.prompts_sha256:
        return f"a file with fingerprint {workload.prompts_sha256[:12]}"
    # Random words and random token ids of one length are the same work.
    kind = workload.prompts.replace("token ids", "text")
    return f"{kind} of length {workload.input_tokens} with {workload.prefix_tokens} shared"


def _images(results: Results) -> str:
    workload = results.workload
    return f"{workload.images} of {workload.image_size}" if workload.images else "none"


def _pacing(results: Results) -> str:
    workload = results.workload
    if workload.arrivals:
        return f"{workload.arrivals} arrivals, {workload.max_in_flight or 'any number'} in flight"
    turns = f", {workload.turns} turns" if workload.turns else ""
    return f"think time {show(workload.think_time_s, 's')}{turns}"


def _seed(results: Results) -> object:
    """Returns the seed only if it changes the work.

    Other words of the same length are the same work, but other lengths, rows or arrival times are not.
    """
    workload = results.workload
    drawn = ":" in f"{workload.input_tokens}{workload.output_tokens}" or workload.arrivals == "poisson"
    has_drawn_pauses = workload.turns and workload.think_time_s
    return f"--seed {results.seed}" if drawn or has_drawn_pauses or workload.prompts_sha256 else "nothing"


_SETUP: tuple[tuple[str, str, Callable[[Results], object]], ...] = (
    ("requests", "The protocol differs", lambda run: run.workload.protocol),
    ("requests", "The prompts differ", _prompts),
    ("requests", "The images differ", _images),
    ("requests", "The pacing differs", _pacing),
    ("requests", "The requests were drawn differently", _seed),
    ("model", "The model differs", lambda run: run.server.model),
    ("data_type", "The weights' data type differs", lambda run: run.server.weights),
    ("data_type", "The KV cache's data type differs", lambda run: run.server.kv_cache),
    (
        "tokenizer",
        "The tokenizer or chat template differs, by the tokens in one fixed prompt",
        lambda run: run.server.probe_tokens,
    ),
    ("sampler", "The sampler or extra fields differ", _sampler),
    ("output_lengths", "The output length asked for differs", lambda run: run.workload.output_tokens),
)

_Difference = tuple[str, str, object, object]  # A difference is a code, a subject and the two runs' values.


def _setup_differences(baseline: Results, other: Results) -> Iterator[_Difference]:
    is_predicted = bool(baseline.prediction or other.prediction)
    for code, subject, read in _SETUP:
        first, second = read(baseline), read(other)
        if is_predicted and (first is None or second is None):
            continue  # A prediction leaves out what it does not simulate.
        if first is None or second is None:
            if first != second:
                yield code, subject.replace("differs", "may differ"), first or "not told", second or "not told"
        elif first != second:
            yield code, subject, first, second
    near, far = sorted(run.server.round_trip_s or 0.0 for run in (baseline, other))
    if far - near > max(ROUND_TRIP_TOLERANCE_S, near / 2):
        times = [show(run.server.round_trip_s, "s") for run in (baseline, other)]
        yield "round_trip", "The network round trip differs", times[0], times[1]


def _level_differences(pairs: list[tuple[Level, Level]]) -> Iterator[_Difference]:
    """Yields the differences in what really happened, over the levels that both runs have."""
    sides = list(zip(*pairs, strict=True))
    if not sides:
        return

    def means(read: Callable[[Level], float | None]) -> list[float | None]:
        known = [[value for level in side if (value := read(level)) is not None] for side in sides]
        return [fmean(values) if values else None for values in known]

    for code, subject, (first, second) in (
        ("requests", "The mean input length differs", means(lambda level: level.input_tokens.mean)),
        ("output_lengths", "The mean output length differs", means(lambda level: level.output_tokens.mean)),
    ):
        if first != second and (not first or not second or abs(second / first - 1) > LENGTH_TOLERANCE):
            yield code, subject, show(first, "count"), show(second, "count")
    for code, subject, (first, second) in (
        ("cache_hits", "The prefix cache's hit rate differs", means(lambda level: level.cache_hit_rate)),
        ("speculation", "The output's share of accepted drafts differs", means(lambda level: level.speculated_share)),
    ):
        if abs((first or 0.0) - (second or 0.0)) > SHARE_TOLERANCE:
            yield code, subject, show(first, "share"), show(second, "share")
    if any(one.requests != two.requests and "requests" in (one.ended_by, two.ended_by) for one, two in pairs):
        counts = [", ".join(str(level.requests) for level in side) for side in sides]
        yield "requests", "The number of requests per level differs", counts[0], counts[1]
    failures = [sum(level.failures for level in side) for side in sides]
    if any(failures):
        yield "failures", "Requests failed, and the latency figures leave them out", failures[0], failures[1]
    late = [sum(any(note.code == "client_lag" for note in level.warnings) for level in side) for side in sides]
    if any(late):
        yield "client_lag", "Levels tainted by the load tester's own lag", late[0], late[1]

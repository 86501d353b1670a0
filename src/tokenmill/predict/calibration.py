"""Times steps of many sizes on a model's miniature, and fits the cost of a step to them."""

import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from threading import BrokenBarrierError
from time import perf_counter

import numpy as np

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu.memory import matrix_bytes
from tokenmill.config.machine import available_memory
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import ModelError
from tokenmill.ops.backend import ModelRunner
from tokenmill.ops.batch import SAMPLING_ROW, Batch
from tokenmill.ops.cache import NO_BLOCK, BlockCopy, CacheGroup, PoolSizes, blocks_for
from tokenmill.predict.miniature import OUTPUTS, TOKENS, Miniature, Part, make_miniature
from tokenmill.predict.step_cost import Curve, MixerCost, Span, StepCost
from tokenmill.runner.blueprint import Blueprint, make_blueprint

TIMING_S = 8.0  # Rounds of timing go on for this long, so that a passing disturbance touches only some of them.
_MIN_ROUNDS = 3
# The decoding probes are numbers of sequences, each with its context. Kernels work in tiles of a few tokens, so small
# numbers lie close together.
_DECODING = (
    *((1, 64), (1, 512), (1, 4096), (2, 512), (3, 128), (4, 2048), (5, 256), (6, 64), (7, 512), (8, 1024)),
    *((9, 256), (10, 128), (12, 256), (14, 64), (16, 512), (20, 256), (24, 128), (32, 256), (64, 64)),
)
_PROMPTS = ((512, 4), (1024, 16), (4096, 32), (256, 48), (2048, 64), (0, 96), (512, 160), (0, 256), (0, 512))
_COPIED_BLOCKS = 16
_USUAL_CACHE_BYTES = 32 << 20  # This is assumed where the system does not give the size of the processor's caches.
_CACHE_MULTIPLE = 4  # On Ice Lake, weights as large as the caches decode a third too fast, and these no longer do.


@dataclass(frozen=True)
class Calibration:
    cost: StepCost
    instruction_set: str
    layers_timed: int
    longest_context: int
    steps_timed: int
    unsteadiness: float  # The slowest round of timing took this fraction longer than the fastest.
    contention: float  # The threads waited for a core for this fraction of the time in which they had work.


def calibrate(blueprint: Blueprint, threads: int, replicas: int = 1) -> Calibration:
    """With several `replicas`, as many processes are timed side by side, so that they compete as replicas would."""
    if replicas == 1:
        return _calibrate(blueprint, threads, TIMING_S)
    _require_memory(_miniature(blueprint), replicas)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(replicas, context) as pool:
        barrier = manager.Barrier(replicas)
        arguments = blueprint.settings, threads, TIMING_S, barrier.wait
        runs = [pool.submit(_calibrate_beside_others, *arguments) for _ in range(replicas)]
        for run in runs:
            run.add_done_callback(lambda done: barrier.abort() if done.exception() else None)
        faults = [fault for run in runs if (fault := run.exception()) and not isinstance(fault, BrokenBarrierError)]
        if faults:
            raise faults[0]
        return runs[0].result()


def _calibrate_beside_others(
    settings: ModelSettings, threads: int, timing_s: float, wait_for_others: Callable[[], object]
) -> Calibration:
    return _calibrate(make_blueprint(settings, weights=False), threads, timing_s, wait_for_others)


def _calibrate(
    blueprint: Blueprint, threads: int, timing_s: float, wait_for_others: Callable[[], object] = lambda: None
) -> Calibration:
    miniature, backend, probes = _miniature(blueprint), CpuBackend(threads), _probes(blueprint.max_context)
    _require_memory(miniature, 1)
    groups = miniature.graph.cache_groups
    blocks = tuple(max(_blocks_needed(group, spans) for spans in probes) for group in groups)
    pools = PoolSizes(dtype=blueprint.settings.kv_cache, tokens=0, blocks=blocks, swap_blocks=(0,) * len(groups))
    timer = _Timer(miniature, backend.load(miniature.graph, miniature.encodings, pools))
    timer.warm_up(max(probes, key=_tokens), blocks)
    wait_for_others()

    rounds: list[list[dict[Part, float]]] = []
    deadline, times_before = perf_counter() + timing_s, _thread_times()
    while len(rounds) < _MIN_ROUNDS or perf_counter() < deadline:
        rounds.append([timer.time_step(spans) for spans in probes])
    contention = _contention_since(times_before)
    typical = [{part: median(each[part] for each in runs) for part in runs[0]} for runs in zip(*rounds, strict=True)]
    totals = [_total(each) for each in rounds]
    # Medians give the curves their shape. A server suffers the machine's hiccups too, so the mean sets their height.
    height = fmean(totals) / _total(typical)

    def timings(part: Part) -> list[tuple[list[Span], float]]:
        return [(spans, seconds[part] * height) for spans, seconds in zip(probes, typical, strict=True)]

    cost = StepCost(
        Curve.through((_tokens(spans), seconds) for spans, seconds in timings(TOKENS)),
        Curve.through((len(spans), seconds) for spans, seconds in timings(OUTPUTS)),
        tuple(
            MixerCost.fit(_keys_seen(group), timings(index), timer.time_copy(index) * len(group.layers))
            for index, group in enumerate(blueprint.graph.cache_groups)
        ),
    )
    return Calibration(
        cost=cost,
        instruction_set=backend.instruction_set,
        layers_timed=miniature.layers,
        longest_context=max(first + tokens for spans in probes for first, tokens in spans),
        steps_timed=len(rounds) * len(probes),
        unsteadiness=max(totals) / min(totals) - 1,
        contention=contention,
    )


class _Timer:
    """Runs steps at any position, without computing what comes before it."""

    def __init__(self, miniature: Miniature, runner: ModelRunner) -> None:
        self._miniature, self._runner, self._groups = miniature, runner, miniature.graph.cache_groups
        self._random = np.random.default_rng(0)

    def warm_up(self, largest: Sequence[Span], blocks: Sequence[int]) -> None:
        """Fills every block, because untouched memory is one page of zeros, which is read from the cache."""
        self.time_step(largest)
        for group, size in enumerate(blocks):
            self._runner.copy_blocks([BlockCopy("clone", group, 0, block) for block in range(1, size)])

    def time_step(self, spans: Sequence[Span]) -> dict[Part, float]:
        """Gives the seconds that each part of this step would take in the whole model."""
        self._runner.run(self._batch(spans))
        *traces, sampling = self._runner.traces()
        seconds = defaultdict[Part, float](float, {OUTPUTS: sampling.seconds})
        for trace, part, ops in zip(traces, self._miniature.parts, self._miniature.stands_for, strict=True):
            seconds[part] += trace.seconds * ops
        return seconds

    def time_copy(self, group: int) -> float:
        """Gives the seconds that it takes to copy one layer's share of a block."""
        copies = [BlockCopy("clone", group, block, _COPIED_BLOCKS + block) for block in range(_COPIED_BLOCKS)]
        start = perf_counter()
        self._runner.copy_blocks(copies)
        return (perf_counter() - start) / _COPIED_BLOCKS / len(self._groups[group].layers)

    def _batch(self, spans: Sequence[Span]) -> Batch:
        firsts, counts = np.array(spans, np.int32).T
        entries = np.array([blocks_for(first + tokens) for first, tokens in spans], np.int32)
        blocks = np.arange(entries.sum(), dtype=np.int32)
        rows = [np.full_like(blocks, NO_BLOCK) if group.kind == "recurrent" else blocks for group in self._groups]
        batch = Batch(
            self._random.integers(self._miniature.num_token_ids, size=counts.sum(), dtype=np.int32),
            np.stack([firsts, counts, entries.cumsum() - entries], axis=1, dtype=np.int32),
            np.stack(rows),
            counts.cumsum(dtype=np.int32) - np.int32(1),
            np.array([(self._random.random(), 1.0, 1.0, 0, 0.0, -1) for _ in spans], SAMPLING_ROW),
        )
        if any(group.kind == "recurrent" for group in self._groups):
            batch.states = np.stack([np.arange(len(spans)), firsts, firsts + counts], axis=1, dtype=np.int32)
        return batch


def _probes(max_context: int) -> list[list[Span]]:
    decoding = [[(min(context, max_context - 1), 1)] * sequences for sequences, context in _DECODING]
    prompts = [(first, min(tokens, max_context)) for first, tokens in _PROMPTS]
    return [*decoding, *([(min(first, max_context - tokens), tokens)] for first, tokens in prompts)]


def _total(steps: Sequence[dict[Part, float]]) -> float:
    return sum(sum(step.values()) for step in steps)


def _tokens(spans: Sequence[Span]) -> int:
    return sum(tokens for _, tokens in spans)


def _blocks_needed(group: CacheGroup, spans: Sequence[Span]) -> int:
    return len(spans) if group.kind == "recurrent" else sum(blocks_for(first + tokens) for first, tokens in spans)


def _keys_seen(group: CacheGroup) -> int | None:
    return None if group.kind == "full" else group.window


def _miniature(blueprint: Blueprint) -> Miniature:
    return make_miniature(blueprint.graph, blueprint.precision.encodings, _CACHE_MULTIPLE * _cache_bytes())


def _cache_bytes() -> int:
    """Adds up the processor's caches. Each group of cores may have a last-level cache of its own."""
    sizes = {}
    for file in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size"):
        cache = file.parent.name, file.with_name("shared_cpu_list").read_text()
        sizes[cache] = int(file.read_text().strip().removesuffix("K")) << 10
    return sum(sizes.values()) or _USUAL_CACHE_BYTES


def _thread_times() -> dict[Path, list[int]]:
    """Gives the nanoseconds for which each thread has run, and has waited for a core. Only Linux tells."""
    times = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has just ended.
            times[file] = [int(each) for each in file.read_text().split()[:2]]
    return times


def _contention_since(before: dict[Path, list[int]]) -> float:
    """A program that runs all along slows every round alike, so the rounds' spread cannot show it."""
    ran = waited = 0
    for thread, (ran_now, waited_now) in _thread_times().items():
        ran_before, waited_before = before.get(thread, (0, 0))
        ran, waited = ran + ran_now - ran_before, waited + waited_now - waited_before
    return waited / max(1, ran + waited)


def _require_memory(miniature: Miniature, copies: int) -> None:
    needed = copies * sum(matrix_bytes(weight, each.dtype) for weight, each in miniature.encodings.items())
    if needed > (free := available_memory()):
        raise ModelError(
            f"Timing this model takes {needed >> 20:,} MiB for the weights of a few layers, and this machine has "
            f"{free >> 20:,} MiB free. Free some memory, or choose a narrower --weights."
        )

"""Searches the settings that leave answers unchanged for those that serve the most load within the objective."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from tokenmill.bench.results import Results
from tokenmill.config.devices import HOST
from tokenmill.errors import ModelError
from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.predict.deployment import Deployment
from tokenmill.predict.predictor import Predictor
from tokenmill.runner import budget
from tokenmill.runner.blueprint import make_blueprint

# The best settings tend to lie at the very edge of the objective, where the least error would make a real server miss
# it. So all settings are judged as if steps took this many times as long as they were timed to.
HEADROOM = 1.05

_CONCURRENCIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_NEARBY = (0.85, 0.92, 1.08, 1.17, 1.25, 1.35)  # These multiples of the best so far fill the gaps between those.
_LEAST_GAIN = 1.02  # A smaller gain in goodput is no reason to leave a default.
_MOST_MEMORY = 0.85  # A larger cache leaves the rest of a replica's memory to the system.
_MOST_SPLITS = 8  # Each replica of a machine is timed in a process of its own.
_PASSES = 2
_LOSSY_TYPES = (("weights", "Q8"), ("weights", "Q6"), ("weights", "Q4"), ("kv_cache", "Q8"))


@dataclass(frozen=True)
class Trial:
    deployment: Deployment
    load: float  # This is the highest level that met the objective, or 0.
    load_label: str
    goodput: float  # This is in requests a second at that level, or at the best one if none met it.
    longest_request: int  # These are the tokens of its prompt and its answer.
    is_cache_full: bool
    had_queue: bool

    def gain_over(self, other: "Trial") -> float | None:
        """Compares the loads, or else the goodputs. It gives None if the other has nothing to compare with."""
        mine, theirs = (self.load, other.load) if self.load != other.load else (self.goodput, other.goodput)
        return mine / theirs - 1 if theirs else None

    def beats(self, other: "Trial") -> bool:
        if self.load != other.load:
            return self.load > other.load
        if self.load and self.deployment.machines != other.deployment.machines:
            return self.deployment.machines < other.deployment.machines
        return self.goodput > _LEAST_GAIN * other.goodput


def judge(deployment: Deployment, results: Results) -> Trial:
    verdicts = [(level, level.slo) for level in results.levels if level.slo]
    met = [(level, verdict) for level, verdict in verdicts if verdict.outcome == "met"][-1:]
    views = [level.server_view for level in results.levels if level.server_view]
    records = (record for level in results.levels for record in level.raw_requests)
    return Trial(
        deployment,
        load=met[0][0].load if met else 0,
        load_label=met[0][0].label if met else "no level",
        goodput=max(verdict.goodput_requests_per_s or 0.0 for _, verdict in met or verdicts),
        longest_request=max((each.input_tokens or 0) + (each.output_tokens or 0) for each in records),
        is_cache_full=any((view.kv_usage_peak or 0) > 0.9 for view in views),
        had_queue=any(view.waiting_peak for view in views),
    )


class Tuner:
    """Changes one setting at a time, and keeps each change that helps. What the user has set stays as it is."""

    def __init__(self, predictor: Predictor, start: Deployment, fixed: Collection[str], fewest_replicas: int) -> None:
        """`fixed` names fields of the settings. With "replicas" among them, it tries down to `fewest_replicas`."""
        self._predictor, self._fixed, self._fewest_replicas = predictor, fixed, fewest_replicas
        self.trials: dict[tuple[int | None, ...], Trial | None] = {}  # None stands for settings that do not fit.
        self.baseline = self.best = self.trials[_choices(start)] = self._judge(start)

    def search(self) -> Trial:
        """Each way to divide the cores gets a search of its own, since it changes what the other settings are worth."""
        for layout in self._layouts(self.baseline.deployment):
            if (trial := self._try(layout)) and (trial := self._improve(trial)).beats(self.best):
                self.best = trial
        if self.best.load and "replicas" in self._fixed:
            self._shrink_fleet()
        return self.best

    def lossy_trials(self) -> Iterator[tuple[str, str, Trial]]:
        """Tries narrower data types on the best settings. Gives the field, its value and the result for each."""
        deployment = self.best.deployment
        present = deployment.blueprint
        for name, dtype in _LOSSY_TYPES:
            blueprint = make_blueprint(replace(deployment.settings, **{name: dtype}), weights=False)  # type: ignore[arg-type]
            if blueprint.weight_bytes < present.weight_bytes or sum(blueprint.block_bytes) < sum(present.block_bytes):
                narrower = replace(deployment, blueprint=blueprint)
                yield name, dtype, self._judge(narrower)

    def _improve(self, best: Trial) -> Trial:
        searches: dict[str, Callable[[Trial], Iterator[int]]] = {
            "max_concurrent": _concurrencies,
            "kv_cache_tokens": _cache_sizes,
            "swap_tokens": _swap_sizes,
        }
        for _ in range(_PASSES):
            for name in [name for name in searches if name not in self._fixed]:
                start = best
                for value in searches[name](start):
                    trial = self._try(start.deployment.with_settings(**{name: value}))
                    best = trial if trial and trial.beats(best) else best
        return best

    def _layouts(self, start: Deployment) -> Iterator[Deployment]:
        yield start
        for split in (split for split in range(2, _MOST_SPLITS + 1) if start.cores % split == 0):
            if "threads" not in self._fixed:
                replicas = start.replicas if "replicas" in self._fixed else split
                yield replace(start, threads=start.cores // split, replicas=replicas)
        if "threads" in self._fixed and "replicas" not in self._fixed and start.cores >= 2 * start.threads:
            yield replace(start, replicas=min(start.cores // start.threads, _MOST_SPLITS))

    def _shrink_fleet(self) -> None:
        """Finds the fewest replicas that serve the same load."""
        too_few, load = self._fewest_replicas - 1, self.best.load
        while (enough := self.best.deployment.replicas) - too_few > 1:
            trial = self._try(replace(self.best.deployment, replicas=(too_few + enough) // 2))
            if trial and trial.load >= load:
                self.best = trial
            else:
                too_few = (too_few + enough) // 2

    def _try(self, deployment: Deployment) -> Trial | None:
        if (key := _choices(deployment)) not in self.trials:
            self.trials[key] = None
            with suppress(ModelError):  # It does not fit in memory.
                if deployment.max_length >= self.baseline.longest_request:  # Otherwise it would cut answers short.
                    self.trials[key] = self._judge(deployment)
        return self.trials[key]

    def _judge(self, deployment: Deployment) -> Trial:
        return judge(deployment, self._predictor.run(deployment, HEADROOM))


def _choices(deployment: Deployment) -> tuple[int | None, ...]:
    settings = deployment.settings
    sizes = settings.max_concurrent, settings.kv_cache_tokens, settings.swap_tokens
    return deployment.threads, deployment.replicas, *sizes


def _concurrencies(start: Trial) -> Iterator[int]:
    """Goes outwards from the present value, so that of equally good values the nearest is kept."""
    present = start.deployment.settings.max_concurrent
    values = {*_CONCURRENCIES, *(round(present * factor) for factor in _NEARBY)}
    worth_trying = (each for each in sorted(values) if each < present or start.had_queue)
    return iter(sorted(worth_trying, key=lambda each: max(each / present, present / each)))


def _cache_sizes(start: Trial) -> Iterator[int]:
    """A larger cache can help even if requests never fill it, because it keeps more prefixes."""
    deployment = start.deployment
    most = deployment.pools.tokens + _spare_tokens(deployment)
    sizes = (min(deployment.pools.tokens * factor, most) for factor in (2, 4, 16))
    return (size for size in dict.fromkeys(sizes) if size > deployment.pools.tokens)


def _swap_sizes(start: Trial) -> Iterator[int]:
    if start.is_cache_full and (size := min(start.deployment.pools.tokens, _spare_tokens(start.deployment))):
        yield size


def _spare_tokens(deployment: Deployment) -> int:
    """Gives about how many more tokens of cache a replica's memory could hold."""
    blueprint, tokens = deployment.blueprint, deployment.pools.tokens
    room = deployment.memory_bytes // deployment.replicas_per_machine * _MOST_MEMORY
    spare = room - budget.taken_bytes([blueprint], [tokens])[HOST]
    return max(0, int(spare * tokens / budget.cache_bytes(blueprint, tokens)[HOST])) // BLOCK_TOKENS * BLOCK_TOKENS

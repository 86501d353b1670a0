"""Parses service-level objectives such as `ttft.p95<2s,itl.p95<100ms`, and judges whether a level meets them."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean

from tokenmill.bench.analysis.definitions import FIGURES, Unit, figure_value, show
from tokenmill.bench.analysis.samples import SAMPLES, answered, output_tokens, samples
from tokenmill.bench.results import ClauseVerdict, Level, Outcome, Record, Verdict
from tokenmill.bench.settings import NUMBER, SECONDS_PER_UNIT
from tokenmill.errors import ERROR_CLASSES, SettingsError
from tokenmill.stats import nearest_rank, samples_needed, throughput

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CLAUSE = re.compile(rf"([a-z_]+)(?:\.([a-z]+|p\d+(?:\.\d+)?))?(<=|>=|<|>)({NUMBER})([a-z%]*)")
_COUNTS = ("users", "requests", "errors")
_FROM_DUE = {"ttft_s": "ttft_from_due_s", "total_s": "total_from_due_s"}


@dataclass(frozen=True)
class Clause:
    text: str
    key: str
    statistic: str | None  # This names a statistic of a distribution, or a class of errors.
    comparison: str
    limit: float
    percent: bool = False  # If set, a limit on errors is a fraction of the requests instead of a count.

    @property
    def judged_key(self) -> str:
        """Times are judged from when a request was due, since a user would also have waited in the load tester."""
        return _FROM_DUE.get(self.key, self.key)

    @property
    def unit(self) -> Unit:
        if self.key in FIGURES:
            return FIGURES[self.key].unit
        return "share" if self.percent else "count"

    @property
    def quantile(self) -> float | None:
        is_percentile = self.key in SAMPLES and self.statistic and self.statistic.startswith("p")
        return float(Fraction((self.statistic or "")[1:]) / 100) if is_percentile else None

    @property
    def samples_needed(self) -> int:
        """Returns how many samples the percentile needs to be more than just the largest or the smallest."""
        if self.quantile is None:
            return 1
        return samples_needed(max(self.quantile, round(1 - self.quantile, 12)))

    def holds(self, value: float) -> bool:
        return bool(_COMPARISONS[self.comparison](value, self.limit))

    def of(self, values: Sequence[float]) -> float:
        if self.quantile is not None:
            return nearest_rank(sorted(values), self.quantile)
        if self.statistic == "min":
            return min(values)
        return max(values) if self.statistic == "max" else fmean(values)


@dataclass(frozen=True)
class Objective:
    clauses: tuple[Clause, ...]

    @classmethod
    def parse(cls, text: str) -> "Objective":
        return cls(tuple(_parse_clause("".join(part.split()).lower()) for part in text.strip(", ").split(",")))

    def __str__(self) -> str:
        return ", ".join(clause.text for clause in self.clauses)

    @property
    def requests_needed(self) -> int:
        # A request brings many gaps between tokens, but only one sample of everything else.
        return max((clause.samples_needed for clause in self.clauses if clause.key != "itl_s"), default=1)

    def judge(self, level: Level) -> Verdict:
        verdicts = [self._judge_clause(clause, level) for clause in self.clauses]
        outcomes = {verdict.outcome for verdict in verdicts}
        good = [record for record in answered(level.raw_requests) if self._is_good(record)]
        good_tokens = sum(output_tokens(record) or 0 for record in good)
        return Verdict(
            outcome="missed" if "missed" in outcomes else "undecided" if "undecided" in outcomes else "met",
            clauses=verdicts,
            good_requests=len(good),
            goodput_requests_per_s=throughput(len(good), 0, level.duration_s),
            goodput_tokens_per_s=level.output_tokens_per_s and throughput(good_tokens, 0, level.duration_s),
        )

    def lacks_only_throughput(self, level: Level) -> bool:
        """Returns whether it would take more users, not fewer, to meet the objective."""
        return level.slo is not None and all(
            verdict.outcome == "met"
            or (clause.key not in SAMPLES and clause.comparison[0] == ">" and not level.failures)
            for clause, verdict in zip(self.clauses, level.slo.clauses, strict=True)
        )

    def _is_good(self, record: Record) -> bool:
        """Returns whether a request keeps every limit by itself. Its own gaps are judged by the clause's statistic."""
        own = [(clause, SAMPLES[clause.judged_key](record)) for clause in self.clauses if clause.key in SAMPLES]
        return bool(record.chunks_s) and all(clause.holds(clause.of(values)) for clause, values in own if values)

    def _judge_clause(self, clause: Clause, level: Level) -> ClauseVerdict:
        if clause.key in SAMPLES:
            values = samples(clause.judged_key, level.raw_requests)
            value = clause.of(values) if values else None
        else:
            values, value = [], _single_value(clause, level)
        name = clause.text.partition(clause.comparison)[0]
        reason = f"{name} was {show(value, clause.unit, with_unit=True)}"
        failed = f"{level.failures} of {level.requests} requests failed"
        outcome: Outcome
        if level.failures == level.requests:
            outcome, reason = "missed", failed
        elif value is None:
            outcome, reason = "undecided", f"{name} could not be measured"
        elif clause.quantile is not None:
            outcome = _judge_tail(clause, values, level)
            if outcome == "undecided":
                reason = f"{name} needs {clause.samples_needed} samples and had {len(values)}"
            elif level.failures:
                reason += f", and {failed}"
        elif not clause.holds(value):
            outcome = "missed"
        elif level.failures and all(other.key != "errors" for other in self.clauses):
            outcome, reason = "missed", failed
        else:
            outcome = "met"
        return ClauseVerdict(clause=clause.text, outcome=outcome, value=value, reason=reason)


def _judge_tail(clause: Clause, values: list[float], level: Level) -> Outcome:
    """A failed request counts as samples on the wrong side of the limit, as many as an average answer brings."""
    worst = math.inf if clause.comparison[0] == "<" else -math.inf
    misses = math.ceil(level.failures * len(values) / (level.requests - level.failures))
    missing = max(0, clause.samples_needed - len(values) - misses)
    # The missing samples are taken as perfect: if it is a miss even so, more of them would change nothing.
    hopeful = [*values, *[worst] * misses, *[-worst] * missing]
    if not clause.holds(clause.of(hopeful)) or misses * clause.samples_needed > len(hopeful):
        return "missed"
    return "undecided" if missing else "met"


def _single_value(clause: Clause, level: Level) -> float | None:
    if clause.key != "errors":
        return figure_value(level, clause.key)
    count = level.errors[clause.statistic] if clause.statistic else level.failures
    return count / level.requests if clause.percent else count


def _parse_clause(text: str) -> Clause:
    def fault(message: str) -> SettingsError:
        return SettingsError(f"--slo {text!r}: {message}.")

    if not (match := _CLAUSE.fullmatch(text)):
        raise fault("write each limit like ttft.p95<2s or output_tokens_per_s>100, inside quotes for the shell")
    name, statistic, comparison, number, unit = match.groups()
    keys = [*FIGURES, *_COUNTS]
    if not (key := next((key for key in (name, f"{name}_s", f"{name}_per_s") if key in keys), None)):
        raise fault(f"the figure must be one of {', '.join(keys)}")
    if key in SAMPLES:
        is_percentile = re.fullmatch(r"p\d\d?(\.\d{1,3})?", statistic or "") and float(statistic[1:]) > 0
        if not is_percentile and statistic not in ("mean", "min", "max"):
            raise fault(f"name a statistic, as in {name}.p95: mean, min, max or a percentile between p0 and p100")
    elif statistic is not None and (key != "errors" or statistic not in ERROR_CLASSES):
        raise fault(f"the classes are {', '.join(ERROR_CLASSES)}" if key == "errors" else f"{key} has no statistics")
    if key in FIGURES and FIGURES[key].unit == "s":
        scales = {"": 1.0, **SECONDS_PER_UNIT}
    else:
        scales = {"": 1.0, "%": 0.01} if key == "errors" else {"": 1.0}
    if unit not in scales:
        raise fault(f"the unit must be {' or '.join(name or 'none' for name in scales)}")
    return Clause(text, key, statistic, comparison, float(Fraction(number) * Fraction(str(scales[unit]))), unit == "%")

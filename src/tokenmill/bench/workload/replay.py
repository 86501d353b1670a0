"""Turns a trace's requests into prompts that have their lengths and share their prefixes."""

import hashlib
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tokenmill.bench.analysis.definitions import show_span
from tokenmill.bench.results import Notice, Record, TraceFacts
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.prompt import Content, Prompt, TokenIds
from tokenmill.bench.workload.synthetic import Ruler
from tokenmill.bench.workload.trace import Trace, TracedRequest
from tokenmill.bench.workload.users import answer_of, continued
from tokenmill.errors import SettingsError
from tokenmill.wording import counted

# A level keeps the time of every token, so these limits bound its memory. Each is above an hour of Mooncake or Azure.
MAX_LEVEL_REQUESTS = 100_000
MAX_LEVEL_OUTPUT_TOKENS = 5_000_000
# A chat template puts about five tokens after the text, so they cannot count towards a shared prefix. Taking a few too
# many is harmless, while one too few would cost the server a whole block of its cache.
TEMPLATE_TAIL_TOKENS = 8


class Replay:
    """Gives a level the trace's requests at their times. As a source of prompts, it gives them one after another."""

    def __init__(self, trace: Trace, settings: BenchSettings, ruler: Ruler, max_context: int | None, seed: int) -> None:
        self._trace, self._settings, self._ruler, self._max_context = trace, settings, ruler, max_context
        self._passes = (f"{seed} {number}" for number in itertools.count())
        self._exchanges: dict[int, _Exchange] = {}  # The keys are lines of the trace.
        self.warnings = list(trace.warnings)
        self.level_requests, total = self._check_requests()
        self.facts = TraceFacts(
            name=trace.path.name,
            sha256=trace.sha256,
            requests=total,
            start_s=settings.trace_start_s,
            span_s=trace.span_s - settings.trace_start_s if settings.replays else None,
            block_tokens=trace.block_tokens,
        )
        self._endless = (prompt for _ in itertools.count() for _, prompt in self.one_pass())

    def next(self) -> Prompt:
        return next(self._endless).build()

    def one_pass(self) -> Iterator[tuple[float, "PlannedPrompt"]]:
        """Yields each request with its seconds since the first.

        Every pass has other words, so that no level finds the prompts of an earlier one in the server's cache.
        """
        salt, first_s, block_tokens = next(self._passes), None, self._trace.block_tokens or 0
        self._exchanges.clear()
        for request in self._trace.requests(self._settings.trace_start_s):
            if fitted := self._fit(request):
                first_s = request.time_s if first_s is None else first_s
                yield request.time_s - first_s, PlannedPrompt(fitted, block_tokens, self._ruler, salt, self._exchanges)

    def hear(self, record: Record) -> None:
        """Keeps an answer for the requests that will quote it."""
        if not record.error and (exchange := self._exchanges.get(record.trace_line or 0)):
            exchange.answer = answer_of(record)
            if record.input_tokens and record.output_tokens:
                exchange.tokens = record.input_tokens + record.output_tokens
        record.answer_text = record.answer_ids = None

    def _fit(self, request: TracedRequest) -> TracedRequest | None:
        """Returns the request within the server's context, or None if it is to be left out."""
        context = self._max_context
        if not context or request.input_tokens + request.output_tokens <= context:
            return request
        if request.input_tokens < context:  # The server would end this answer at its context too.
            return request._replace(output_tokens=context - request.input_tokens)
        if self._settings.too_long != "cut":
            return None
        output_tokens = min(request.output_tokens, context // 2)
        return request._replace(input_tokens=context - output_tokens, output_tokens=output_tokens)

    def _check_requests(self) -> tuple[int, int]:
        """Checks the requests that a level can reach. Returns their number, and that of all from the start on."""
        settings, context = self._settings, self._max_context
        most = (settings.requests if settings.replays else None) or MAX_LEVEL_REQUESTS
        fastest = max(settings.speeds, default=math.inf if settings.slo else 1.0)
        reach_s = settings.duration_s * fastest if settings.duration_s and settings.replays else math.inf
        requests = self._trace.requests(settings.trace_start_s)
        too_long, shortened = _Tally(), _Tally()
        seen = sent = output_tokens = 0
        first_s, last_s, is_capped = None, 0.0, False
        for request in requests:
            seen += 1
            if first_s is not None and request.time_s - first_s >= reach_s:
                break
            if settings.replays and (
                sent == most or (output_tokens >= MAX_LEVEL_OUTPUT_TOKENS and not settings.requests)
            ):
                is_capped = not settings.requests
                break
            if (fitted := self._fit(request)) != request:
                (shortened if context and request.input_tokens < context else too_long).add(request)
            if fitted:
                sent, output_tokens = sent + 1, output_tokens + fitted.output_tokens
                first_s, last_s = request.time_s if first_s is None else first_s, request.time_s
        if not seen:
            raise SettingsError(f"--trace-start lies past the trace's end, at {show_span(self._trace.span_s)}.")
        self._report_lengths(too_long, shortened, sent)
        total = seen + sum(1 for _ in requests)
        if is_capped:
            self._report_cap(sent, total, last_s - (first_s or 0.0))
        return sent, total

    def _report_lengths(self, too_long: "_Tally", shortened: "_Tally", sent: int) -> None:
        context, choice = f"the context of {self._max_context or 0:,} tokens", self._settings.too_long
        if first := too_long.first:
            found = (
                f"has {counted(too_long.count, 'prompt')} too long for {context}, "
                f"the first at line {first.line} with {first.input_tokens:,}"
            )
            if not choice or not sent:
                advice = "--too-long cut" if choice else "--too-long cut or --too-long skip"
                raise SettingsError(f"The trace {self._trace.path} {found}. Add {advice}.")
            fate = "cut to fit" if choice == "cut" else "left out"
            self._warn("trace_lengths", f"The trace {found}. They are {fate}, so the load is lighter than recorded.")
        if first := shortened.first:
            self._warn(
                "trace_lengths",
                f"The trace has {counted(shortened.count, 'answer')} that would pass {context}, "
                f"the first at line {first.line}. They end there.",
            )

    def _report_cap(self, sent: int, total: int, span_s: float) -> None:
        start_s, count = self._trace.busiest(3600)
        self._warn(
            "trace_part",
            f"A level replays at most {sent:,} of the trace's {total:,} requests, which span {show_span(span_s)}. "
            f"--requests raises that. The busiest hour, with {count:,}, is at --trace-start {start_s / 3600:.0f}h.",
        )

    def _warn(self, code: str, message: str) -> None:
        self.warnings.append(Notice(code=code, message=message))


@dataclass(slots=True)
class _Exchange:
    """A request that has been sent, and that later ones will quote."""

    prompt: Content
    answer: str | TokenIds  # This is made up until the real one has come, as it may not have in a fast replay.
    tokens: int  # This counts both.
    follow_ups_left: int


@dataclass(frozen=True, slots=True)
class PlannedPrompt:
    """Stands for a prompt until it is sent, since requests that wait in the load tester should take little memory."""

    request: TracedRequest
    block_tokens: int
    ruler: Ruler
    salt: str
    exchanges: dict[int, _Exchange]

    def build(self) -> Prompt:
        """A follow-up quotes the answer that the server really gave, since only that is in the server's cache."""
        request, ruler = self.request, self.ruler
        units, spare_tokens = self._units()
        length: int | None = request.input_tokens
        if (earlier := self._take_parent()) and earlier.tokens < request.input_tokens:
            count = max(1, (request.input_tokens - earlier.tokens - ruler.turn_overhead) // ruler.unit_tokens)
            # An answer's text need not encode to the tokens that made it, so the prompt's length is not known.
            content, length = continued(earlier.prompt, earlier.answer, ruler.write(units[-count:])), None
        else:
            content = ruler.write(units, spare_tokens)
        if request.follow_ups:
            made_up = ruler.write([ruler.units[0]] * (request.output_tokens // ruler.unit_tokens))
            tokens = request.input_tokens + request.output_tokens
            self.exchanges[request.line] = _Exchange(content, made_up, tokens, request.follow_ups)
        is_quoted = request.follow_ups > 0
        return Prompt(content, request.output_tokens, length, keeps_answer=is_quoted, trace_line=request.line)

    def _take_parent(self) -> _Exchange | None:
        line = self.request.parent_line or 0
        if earlier := self.exchanges.get(line):
            earlier.follow_ups_left -= 1
            if not earlier.follow_ups_left:
                del self.exchanges[line]
        return earlier

    def _units(self) -> tuple[list[str | int], int]:
        """Gives the prompt's units, and the tokens that are too few for another.

        A block's units follow from its hash id and those before it, so equal leading ids give equal prefixes.
        """
        request, ruler = self.request, self.ruler
        count, spare_tokens = divmod(request.input_tokens - ruler.overhead, ruler.unit_tokens)
        count = max(count, 1 if ruler.uses_ids else 0)
        # The template takes up the start of the first block. What no id covers is this request's own.
        head_tokens = ruler.overhead if ruler.uses_ids else max(0, ruler.overhead - TEMPLATE_TAIL_TOKENS)
        ends = ((n * self.block_tokens - head_tokens) // ruler.unit_tokens for n in itertools.count(1))
        blocks = [*zip(request.hash_ids.split(), ends, strict=False), (f"line {request.line}", count)]
        stream, draws = hashlib.shake_128(self.salt.encode()), array("H")
        for name, end in blocks:
            stream.update(f" {name}".encode())
            draws.frombytes(stream.digest(draws.itemsize * max(0, min(end, count) - len(draws))))
        by_draw = _units_by_draw(ruler.units if ruler.uses_ids else tuple(ruler.units))
        return [by_draw[draw] for draw in draws], spare_tokens


@lru_cache(maxsize=1)
def _units_by_draw(units: Sequence[str | int]) -> list[str | int]:
    """An hour of a trace can have a hundred million tokens, and a table is the quickest way to each."""
    return list(itertools.islice(itertools.cycle(units), 2**16))


@dataclass
class _Tally:
    count: int = 0
    first: TracedRequest | None = None

    def add(self, request: TracedRequest) -> None:
        self.count, self.first = self.count + 1, self.first or request

"""Defines the format of `results.json`.

Later releases must open today's files, so give each new field a default, and never rename a field. Raise the version
when an earlier release would misread a file: version 2 added replays and predictions, which it would take for real.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from tokenmill.errors import ErrorClass, SettingsError
from tokenmill.stats import Distribution
from tokenmill.wording import counted

FORMAT = "tokenmill-bench"
VERSION = 2
RESULTS_FILE = "results.json"

Outcome = Literal["met", "missed", "undecided"]


@dataclass(slots=True, kw_only=True)
class Record:
    """Says what became of one request. Its times are seconds since its level began."""

    user: int | None = None  # A request has no user under --rate or in a replay.
    due_s: float  # This is when the request should have been sent.
    sent_s: float
    ended_s: float = 0.0
    chunks_s: list[float] = field(default_factory=list)  # This has the arrival time of each chunk that held text.
    status: int | None = None
    error: ErrorClass | None = None
    error_message: str | None = None
    asked_input_tokens: int | None = None
    asked_output_tokens: int | None = None
    input_tokens: int | None = None  # These counts are the server's, and None where it gave none.
    output_tokens: int | None = None
    cached_tokens: int | None = None
    drafted_tokens: int | None = None  # These two are the server's counts of speculative decoding.
    accepted_tokens: int | None = None
    stages_s: dict[str, float] = field(default_factory=dict)  # Only an answer from documents has these timings.
    output_chars: int = 0
    finish_reason: str | None = None
    repeated_prompt: bool = False
    turn: int | None = None  # This is its place in a conversation, counted from 1.
    trace_line: int | None = None  # This line of the trace asked for it.
    # A conversation needs the answer for its next turn. It is kept only if the prompt asks for that, and never stored.
    answer_text: Annotated[str | None, Field(exclude=True)] = None
    answer_ids: Annotated[list[int] | None, Field(exclude=True)] = None


@dataclass(frozen=True, kw_only=True)
class Notice:
    """Says something that the reader must know before trusting the figures."""

    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class ClientLoad:
    """Shows how busy the load tester itself was, since a busy one distorts the times that it records."""

    lag_s: Distribution = field(default_factory=Distribution)  # This is how late its event loop ran a timer.
    cpu_s: float = 0.0
    cpu_share: float = 0.0  # This is a fraction of one core.


@dataclass(frozen=True, kw_only=True)
class Finding:
    title: str
    evidence: str
    advice: str


@dataclass(frozen=True, kw_only=True)
class ServerView:
    """Holds a Tokenmill server's own account of one level."""

    requests: int
    stages_s: dict[str, float]  # These are means per request.
    kv_usage_peak: float | None = None
    running_peak: float | None = None
    waiting_peak: float | None = None
    diagnosis: list[Finding] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ClauseVerdict:
    clause: str
    outcome: Outcome
    value: float | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Says whether one level met the objective."""

    outcome: Outcome
    clauses: list[ClauseVerdict]
    good_requests: int
    goodput_requests_per_s: float | None
    goodput_tokens_per_s: float | None


def load_label(users: int | None, rate_per_s: float | None, speed: float | None) -> str:
    if speed is not None:
        return f"{speed:g}× traffic"
    if users is None:
        return f"{rate_per_s:g} request{'s' * (rate_per_s != 1)}/s"
    return counted(users, "user")


@dataclass(frozen=True, kw_only=True)
class TurnFigures:
    """Holds the figures of the answered requests that had one place in their conversations."""

    turn: int
    ttft_s: Distribution
    input_tokens: Distribution
    cache_hit_rate: float | None


@dataclass(kw_only=True)
class Level:
    """Holds the figures of one level of load, which `analysis/definitions.py` defines."""

    users: int | None
    rate_per_s: float | None
    speed: float | None = None  # A trace was replayed this many times as fast as it was recorded.
    requests: int
    errors: dict[str, int]
    ended_by: str
    duration_s: float
    ttft_s: Distribution
    total_s: Distribution
    latency_s: Distribution
    itl_s: Distribution
    user_tokens_per_s: Distribution
    system_tokens_per_s: float | None
    output_tokens_per_s: float | None
    steady_tokens_per_s: float | None
    peak_tokens_per_s: float | None
    output_chars_per_s: float | None
    requests_per_s: float | None
    sent_per_s: float | None
    client_wait_s: Distribution
    ttft_from_due_s: Distribution
    total_from_due_s: Distribution
    input_tokens: Distribution
    output_tokens: Distribution
    cache_hit_rate: float | None
    acceptance_rate: float | None = None  # This is the fraction of drafted tokens that were accepted.
    speculated_share: float | None = None  # This is the fraction of output tokens that were accepted drafts.
    stages_s: dict[str, Distribution] = field(default_factory=dict)
    turns: list[TurnFigures] = field(default_factory=list)
    messages_per_user_hour: float | None = None  # This is the pace of one person in a conversation.
    single_chunk_answers: int
    mean_in_flight: float
    peak_in_flight: int
    saturated: bool
    client: ClientLoad
    warnings: list[Notice] = field(default_factory=list)
    slo: Verdict | None = None
    server_view: ServerView | None = None
    raw_requests: list[Record]

    def __post_init__(self) -> None:
        if self.load <= 0:
            raise ValueError("a level needs users or a rate, or the speed of a trace")

    @property
    def load(self) -> float:
        return self.users or self.rate_per_s or self.speed or 0

    @property
    def load_flag(self) -> str:
        """Names the flag that sets this kind of load."""
        return "--users" if self.users else "--speed" if self.speed else "--rate"

    @property
    def label(self) -> str:
        return load_label(self.users, self.rate_per_s, self.speed)

    @property
    def failures(self) -> int:
        return sum(self.errors.values())


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """Holds what the server says of itself. What it does not say is None."""

    url: str
    model: str | None = None
    software: str | None = None
    hardware: str | None = None
    weights: str | None = None
    kv_cache: str | None = None
    max_context: int | None = None
    max_concurrent: int | None = None
    sampler: dict[str, Any] = field(default_factory=dict)  # These are the server's default sampling parameters.
    # The length of one fixed prompt serves as a fingerprint of the tokenizer and the chat template.
    probe_tokens: int | None = None
    round_trip_s: float | None = None

    @property
    def place(self) -> str:
        return f"on {self.hardware}" if self.hardware else f"at {self.url}"


@dataclass(frozen=True, kw_only=True)
class TraceFacts:
    """Describes a trace, from the point at which its replay starts."""

    name: str
    sha256: str  # The same requests give the same hash, whatever the file's layout.
    requests: int
    start_s: float = 0.0
    span_s: float | None = None  # This is the time from the start to the last request, if the times were used.
    block_tokens: int | None = None  # Each hash id stands for this many tokens. Without ids, no prefix is shared.


@dataclass(frozen=True, kw_only=True)
class Workload:
    protocol: str
    prompts: str  # This is "synthetic text", "synthetic token ids", "synthetic questions" or a file's name.
    prompts_sha256: str | None = None
    input_tokens: str | None
    output_tokens: str
    prefix_tokens: int = 0
    images: int = 0  # Each prompt has so many, whose tokens come on top of `input_tokens`.
    image_size: str | None = None
    body: dict[str, Any] = field(default_factory=dict)  # These fields were laid over the protocol's own.
    requests: int | None = None
    duration_s: float | None = None
    think_time_s: float = 0.0
    turns: int | None = None
    trace: TraceFacts | None = None
    arrivals: str | None = None
    max_in_flight: int | None = None
    timeout_s: float
    warm_up: int


@dataclass(frozen=True, kw_only=True)
class Answer:
    """Names the most load that met the objective, and what kept more from meeting it."""

    objective: str
    met: bool
    users: int | None = None
    rate_per_s: float | None = None
    speed: float | None = None
    messages_per_user_hour: float | None = None
    headline: str
    limited_by: str

    @property
    def load(self) -> float | None:
        return self.users or self.rate_per_s or self.speed


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Marks results that come from a simulation, and says in sentences what they rest on."""

    measured: list[str]
    assumed: list[str]


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(kw_only=True)
class Results:
    format: str = FORMAT
    version: int = VERSION
    prediction: Prediction | None = None
    tokenmill_version: str
    started: str  # This is in ISO 8601.
    status: Literal["running", "complete", "interrupted", "failed"] = "running"
    ended_because: str | None = None
    seed: int
    server: ServerFacts
    workload: Workload
    answer: Answer | None = None
    warnings: list[Notice] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)  # The levels are sorted by rising load.


_ADAPTER = TypeAdapter(Results)
_NUMBER_LIST = re.compile(r"\[\n[-+\d.e,\s]+\]")


def dump_results(results: Results) -> str:
    """Returns indented JSON in which each request's times share one line, to keep the file short."""
    text = _ADAPTER.dump_json(results, indent=2).decode()
    return _NUMBER_LIST.sub(lambda match: "".join(match[0].split()), text) + "\n"


def load_results(path: Path) -> Results:
    """Reads a results file, or the one in a report's folder."""
    file = path / RESULTS_FILE if path.is_dir() else path
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is damaged, or not the results.json of a load test: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise SettingsError(f"{file} is not the results.json of a load test: `format` is not {FORMAT!r}.")
    if type(version := document.get("version")) is not int or version < 1:
        raise SettingsError(f"{file} is damaged at version: it must be a whole number from 1.")
    if version > VERSION:
        raise SettingsError(
            f"{file} has format version {version}, and this release reads up to {VERSION}. Upgrade Tokenmill."
        )
    try:
        return _ADAPTER.validate_python(document)
    except ValidationError as error:
        fault = error.errors()[0]
        raise SettingsError(f"{file} is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None

"""What the engine and the server tell telemetry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tokenmill.errors import ErrorClass
from tokenmill.types.request import FinishReason
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

Outcome = Literal["ok", "client_left"] | ErrorClass
Task = Literal["generate", "embed", "rerank", "fill-mask"]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Facts about a loaded model that do not change while it is served."""

    name: str
    family: str
    task: Task = "generate"
    is_encoder_decoder: bool = False
    parameters: int
    weights: str  # the data type of most weights
    kv_cache: str
    device: str  # "cpu": the primary KV pool is in RAM
    hardware: str  # the processor's name
    instruction_set: str
    threads: int
    vocab_size: int
    max_context: int
    max_concurrent: int
    max_queue: int
    block_tokens: int
    kv_cache_tokens: int
    swap_tokens: int
    weight_bytes: int
    kv_bytes_per_token: int
    read_bytes_per_s: float  # memory bandwidth, measured at load on the same threads
    load_s: float
    warm_up_s: float  # the warm-up step, which no other figure includes


@dataclass(frozen=True, kw_only=True)
class EngineSnapshot:
    """One model's state between two steps. Names that end in `_total` count since start."""

    running: int = 0
    waiting: int = 0
    swapped: int = 0
    kv_usage: float = 0.0  # 0 to 1; blocks kept only for the prefix cache count as free
    swap_usage: float = 0.0  # 0 to 1
    memory_bytes: Mapping[str, int] = field(default_factory=dict)  # weights, kv_live, kv_cached, swap, scratch

    prompt_tokens_total: int = 0  # whole prompts, cached or not, counted at their first token
    prefill_tokens_total: int = 0  # prompt tokens really computed, counted step by step
    generation_tokens_total: int = 0
    prefix_queries_total: int = 0  # in tokens
    prefix_hits_total: int = 0  # in tokens
    preemptions_total: int = 0  # swapped out or dropped for recomputation
    swap_outs_total: int = 0
    step_tokens_total: Mapping[int, int] = field(default_factory=dict)  # tokens in a step -> such steps
    prefill_seconds_total: float = 0.0  # in steps that held any prompt tokens
    decode_seconds_total: float = 0.0  # in steps that only decoded
    decode_bytes_total: int = 0  # weights and KV cache that those steps had to read


class ObservedModel(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def snapshot(self) -> EngineSnapshot:
        """Cheap and safe from any thread. It already reflects every output that has been delivered."""


@dataclass(frozen=True, kw_only=True)
class RequestRecord:
    """A request that is over. It never holds a prompt or an answer."""

    id: str
    model_name: str | None  # None if the request named no served model
    route: str
    stream: bool
    status: int
    outcome: Outcome
    timeline: Timeline
    finish_reason: FinishReason | None = None
    error_code: str | None = None  # a short fixed word; messages may quote the user's text
    params: SamplingParams | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    concurrency: int = 0


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One model over one sampling interval."""

    model_name: str
    start_unix: float
    end_unix: float
    snapshot: EngineSnapshot  # at the end of the interval
    prompt_tokens_per_s: float
    generation_tokens_per_s: float


class TelemetrySink(Protocol):
    """A consumer of telemetry. Calls may come from any thread and must never wait for I/O."""

    def on_request(self, record: RequestRecord) -> None: ...

    def on_sample(self, sample: Sample) -> None: ...

    def close(self) -> None: ...

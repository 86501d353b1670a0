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

# The steps of an answer from documents, in order. No two overlap, so together they explain `overall`.
SEARCH_STEPS = (
    "check_indexed_documents",
    "injest_and_index_documents",  # Layar spells it so
    "query_embedding",
    "hybrid_query_search",
    "reranking",
)
ANSWER_STEPS = ("process_input_data", "create_prompt", "queue", "prefill", "decode", "process_raw_response")
RETRIEVAL_TIMINGS = (*SEARCH_STEPS, "index_and_retrieve", *ANSWER_STEPS, "overall")  # the sums follow their parts


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Facts about a loaded model that do not change while it is served."""

    name: str
    family: str
    task: Task = "generate"
    is_encoder_decoder: bool = False
    has_chat_template: bool = False  # its own, or one that the settings give it
    parameters: int
    weights: str  # the data type of most weights
    kv_cache: str
    device: str  # as --devices names it; without `gpu_uuids`, the primary KV pool is in RAM
    hardware: str  # the processor's or the card's name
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
    gpu_uuids: tuple[str, ...] = ()  # "GPU-...", as the driver names the cards that the model uses
    cache_bytes: int = 0  # The pools of all kinds of cache take this much when they are full.
    host_cache_bytes: int = 0  # With a GPU, this much of that lies in the host's memory.
    swap_bytes: int = 0
    replica: str | None = None  # in a cluster, the replica that serves it
    # These are the publisher's settings for requests that choose none, unless the operator has overruled them.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def usable_context(self) -> int:
        """The most tokens that one request can hold: the model's context, unless the KV cache is smaller."""
        if self.task != "generate":
            return self.max_context
        # An encoder's input must leave the answer a block.
        return min(self.max_context, self.kv_cache_tokens - (self.block_tokens if self.is_encoder_decoder else 0))


@dataclass(frozen=True, kw_only=True)
class EngineSnapshot:
    """One model's state between two steps. Names that end in `_total` count since start."""

    running: int = 0
    waiting: int = 0
    swapped: int = 0
    kv_usage: float = 0.0  # From 0 to 1, of the fullest pool. Blocks kept only for the prefix cache count as free.
    swap_usage: float = 0.0  # 0 to 1
    memory_bytes: Mapping[str, int] = field(default_factory=dict)  # weights, kv_live, kv_cached, swap, scratch
    # Each kind of cache that the model has ("full", "window", "recurrent") maps to its bytes that are "live", "cached"
    # for later prompts or "swapped", and to its pool's "capacity".
    cache_bytes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    disk_cache_bytes: int | None = None  # This counts all of --cache-dir, and is None without one.

    prompt_tokens_total: int = 0  # whole prompts, cached or not, counted at their first token
    prefill_tokens_total: int = 0  # prompt tokens really computed, counted step by step
    generation_tokens_total: int = 0
    prefix_queries_total: int = 0  # in tokens
    prefix_hits_total: int = 0  # in tokens
    prefix_disk_hits_total: int = 0  # These of them were read from the disk.
    preemptions_total: int = 0  # swapped out or dropped for recomputation
    swap_outs_total: int = 0
    step_tokens_total: Mapping[int, int] = field(default_factory=dict)  # tokens in a step -> such steps
    prefill_steps_total: int = 0  # steps that held any prompt tokens
    prefill_seconds_total: float = 0.0
    decode_steps_total: int = 0  # steps that only decoded
    decode_seconds_total: float = 0.0
    decode_bytes_total: int = 0  # weights and KV cache that those steps had to read
    drafts_total: int = 0  # times that a sequence's step verified at least one drafted token
    drafted_tokens_total: int = 0
    accepted_tokens_total: int = 0  # of the drafted ones
    op_seconds_total: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # "prefill" or "decode" -> op

    @property
    def prefix_hits_by_tier(self) -> dict[str, int]:
        return {"memory": self.prefix_hits_total - self.prefix_disk_hits_total, "disk": self.prefix_disk_hits_total}


class ObservedModel(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def snapshot(self) -> EngineSnapshot:
        """This is cheap, and safe from any thread. It already reflects every output that has been delivered."""


@dataclass(frozen=True)
class Timing:
    """Seconds that one step took in this request, and in all of the model's requests since start."""

    current: float
    min: float
    max: float
    mean: float


@dataclass(frozen=True, kw_only=True)
class RetrievalRecord:
    """Says how an answer from documents was made."""

    timings: Mapping[str, Timing]  # one for each of RETRIEVAL_TIMINGS
    num_hits: int  # as asked, or the default
    chunk_size: int  # likewise, in tokens per hit
    chunks_used: int = 0
    raw_text_tokens: int = 0  # of the sources that came with the request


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
    error_param: str | None = None  # the field at fault; the client may have chosen its name, of any length
    params: SamplingParams | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    concurrency: int = 0
    choices: int = 1  # sequences generated for it; the token counts are their sums, the timeline is the last to end
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    retrieval: RetrievalRecord | None = None
    replica: str | None = None


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    uuid: str
    name: str
    used_bytes: int  # by every process
    total_bytes: int
    utilization_percent: float | None  # share of the time in which a kernel ran; a MIG slice does not say


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Describes one model over one sampling interval."""

    model_name: str
    start_unix: float
    end_unix: float
    snapshot: EngineSnapshot  # at the end of the interval
    prompt_tokens_per_s: float
    generation_tokens_per_s: float
    host_kv_usage: float = 0.0  # 0 to 1, of all the KV memory that is in the host's RAM beside the primary pool
    counted: Mapping[str, float] = field(default_factory=dict)  # how far the snapshot's totals moved
    op_seconds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # likewise
    gpus: tuple[GpuReading, ...] = ()
    replica: str | None = None


class TelemetrySink(Protocol):
    """A consumer of telemetry. Calls may come from any thread and must never wait for I/O."""

    def on_request(self, record: RequestRecord) -> None: ...

    def on_sample(self, sample: Sample) -> None: ...

    def close(self) -> None: ...

"""What the engine and the server tell telemetry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tokenmill.errors import ErrorClass
from tokenmill.types.caller import Priority
from tokenmill.types.request import FinishReason
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline
from tokenmill.types.usage import Usage

Outcome = Literal["ok", "client_left"] | ErrorClass
Task = Literal["generate", "embed", "rerank", "fill-mask"]

RATE_LIMITED = "rate_limit_exceeded"  # This is the error code of a request that its key's limits refused.

# The steps of an answer from documents, in order. No two overlap, so together they explain `overall`.
SEARCH_STEPS = (
    "check_indexed_documents",
    "injest_and_index_documents",  # Layar spells it so.
    "query_embedding",
    "hybrid_query_search",
    "reranking",
)
ANSWER_STEPS = ("process_input_data", "create_prompt", "queue", "prefill", "decode", "process_raw_response")
RETRIEVAL_TIMINGS = (*SEARCH_STEPS, "index_and_retrieve", *ANSWER_STEPS, "overall")  # Each sum follows its parts.


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Facts about a loaded model that do not change while it is served."""

    name: str
    family: str
    task: Task = "generate"
    is_encoder_decoder: bool = False
    has_chat_template: bool = False  # The template may be the model's own, or come from the settings.
    takes_images: bool = False
    parameters: int
    weights: str  # Most weights have this data type.
    kv_cache: str
    device: str  # It is named as in --devices. Without `gpu_uuids`, the primary KV pool is in RAM.
    hardware: str  # This names the processor or the card.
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
    read_bytes_per_s: float  # This is the memory bandwidth, measured at load on the model's own threads.
    load_s: float
    warm_up_s: float  # The warm-up step took this long, and no other figure includes it.
    gpu_uuids: tuple[str, ...] = ()  # The driver gives these names, "GPU-...", to the cards that the model uses.
    cache_bytes: int = 0  # The pools of all kinds of cache take this much when they are full.
    host_cache_bytes: int = 0  # With a GPU, this much of that lies in the host's memory.
    swap_bytes: int = 0
    replica: str | None = None  # In a cluster, this replica serves the model.
    # These are the publisher's settings for requests that choose none, unless the operator has overruled them.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def usable_context(self) -> int:
        """Gives the most tokens that one request can hold: the model's context, unless the KV cache is smaller."""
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
    swap_usage: float = 0.0  # This is a fraction from 0 to 1.
    # The keys are weights, kv_live, kv_cached, swap and scratch.
    memory_bytes: Mapping[str, int] = field(default_factory=dict)
    # Each kind of cache that the model has ("full", "window", "recurrent") maps to its bytes that are "live", "cached"
    # for later prompts or "swapped", and to its pool's "capacity".
    cache_bytes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    disk_cache_bytes: int | None = None  # This counts all of --cache-dir, and is None without one.

    prompt_tokens_total: int = 0  # Each whole prompt, cached or not, is counted at its first token.
    prefill_tokens_total: int = 0  # The prompt tokens that are really computed are counted step by step.
    generation_tokens_total: int = 0
    prefix_queries_total: int = 0  # Queries and hits are counted in tokens.
    prefix_hits_total: int = 0
    prefix_disk_hits_total: int = 0  # These of them were read from the disk.
    preemptions_total: int = 0  # A preempted sequence is swapped out, or dropped to be computed again.
    swap_outs_total: int = 0
    # It maps a number of tokens to how many steps had that many.
    step_tokens_total: Mapping[int, int] = field(default_factory=dict)
    prefill_steps_total: int = 0  # These steps held at least one prompt token.
    prefill_seconds_total: float = 0.0
    decode_steps_total: int = 0  # These steps only decoded.
    decode_seconds_total: float = 0.0
    decode_bytes_total: int = 0  # Those steps had to read this much of the weights and the KV cache.
    drafts_total: int = 0  # This often, a sequence's step verified at least one drafted token.
    drafted_tokens_total: int = 0
    accepted_tokens_total: int = 0  # This many of the drafted tokens were right.
    # The outer keys are "prefill" and "decode", and the inner ones name the ops.
    op_seconds_total: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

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
    """Holds the seconds that one step took in this request, and in all of the model's requests since start."""

    current: float
    min: float
    max: float
    mean: float


@dataclass(frozen=True, kw_only=True)
class RetrievalRecord:
    """Says how an answer from documents was made."""

    timings: Mapping[str, Timing]  # Each of RETRIEVAL_TIMINGS has an entry.
    num_hits: int  # This and the chunk size are as the request asked, or else the defaults.
    chunk_size: int  # It counts the tokens of each hit.
    chunks_used: int = 0
    raw_text_tokens: int = 0  # The sources that came with the request had this many tokens.


@dataclass(frozen=True, kw_only=True)
class Parting:
    """Says where a long prompt left an earlier one of the same caller, and so missed the prefix cache."""

    token: int  # Tokens and messages are counted from 0, and a system prompt is a message.
    message: int | None = None
    within: str | None = None  # This is that message's role, or "tools".
    repeated_tokens: int = 0  # About this many of the later tokens were in the earlier prompt too.


@dataclass(frozen=True, kw_only=True)
class RequestRecord:
    """A request that is over. It never holds a prompt or an answer."""

    id: str
    model_name: str | None  # It is None if the request named no served model.
    route: str
    stream: bool
    status: int
    outcome: Outcome
    timeline: Timeline
    finish_reason: FinishReason | None = None
    error_code: str | None = None  # A short fixed word stands in for the message, which may quote the user's text.
    error_param: str | None = None  # This field was at fault. The client may have chosen its name, of any length.
    params: SamplingParams | None = None
    prompt_tokens: int = 0
    image_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    concurrency: int = 0
    choices: int = 1  # The token counts are sums over the choices, and the timeline is that of the last to end.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    retrieval: RetrievalRecord | None = None
    parting: Parting | None = None
    prefix_hashes: bytes | None = None  # They are keyed, and only the history keeps them, for `tokenmill trace`.
    key_name: str | None = None  # It is None if the request was refused for want of a key.
    user: str | None = None  # The client says whom it asks for, in words of its own.
    priority: Priority | None = None  # It is None if the request was refused before its body was understood.
    usage: Usage | None = None  # A request that was refused has none.
    replica: str | None = None


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    uuid: str
    name: str
    used_bytes: int  # This counts what all processes use.
    total_bytes: int
    utilization_percent: float | None  # A kernel ran for this part of the time. A MIG slice does not say.


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Describes one model over one sampling interval."""

    model_name: str
    start_unix: float
    end_unix: float
    snapshot: EngineSnapshot  # It was taken at the end of the interval.
    prompt_tokens_per_s: float
    generation_tokens_per_s: float
    # This fraction is in use of all the KV memory that the host's RAM holds beside the primary pool.
    host_kv_usage: float = 0.0
    counted: Mapping[str, float] = field(default_factory=dict)  # The snapshot's totals grew by this much.
    op_seconds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # The ops' totals grew by this much.
    gpus: tuple[GpuReading, ...] = ()
    replica: str | None = None


class TelemetrySink(Protocol):
    """A consumer of telemetry. Calls may come from any thread and must never wait for I/O."""

    def on_request(self, record: RequestRecord) -> None: ...

    def on_sample(self, sample: Sample) -> None: ...

    def close(self) -> None: ...

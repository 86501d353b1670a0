"""The bodies of successful replies, unstreamed. These models only describe; a test holds real replies to them."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from tokenmill.rag.search.query import Hit
from tokenmill.rag.store.documents import DocumentInfo
from tokenmill.server.openai.schema import JsonObject
from tokenmill.types.completion import AnswerEnd
from tokenmill.types.observation import EngineSnapshot, Task, Timing
from tokenmill.types.predictions import MaskCandidate

_MAY_LACK: Any = Field(default_factory=dict)  # with a factory, the schema states no default
Timings = dict[str, float | None]


class PromptUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Usage(PromptUsage):
    completion_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class _Reply(BaseModel):
    id: str
    model: str


class Logits(BaseModel):
    shape: tuple[int, int]
    dtype: Literal["float32"]
    base64: str


class _Choice(BaseModel):
    index: int
    finish_reason: AnswerEnd
    token_ids: list[int] = _MAY_LACK
    logits: Logits = _MAY_LACK


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionReply(_Reply):
    object: Literal["text_completion"]
    created: int
    choices: list[CompletionChoice]
    usage: Usage
    timings: Timings


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ScoredToken]
    refusal: None


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = _MAY_LACK
    tool_calls: list[ToolCall] = _MAY_LACK


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class UsedChunk(BaseModel):
    document_id: str = Field(alias="documentId")
    chunk_id: str = Field(alias="chunkId")
    provider: str
    text: str
    start: int
    end: int
    score: float | None
    number: int


class ChatReply(_Reply):
    """The fields that may be absent, and the timings that are objects, belong to answers from documents."""

    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage
    timings: dict[str, float | Timing | None]
    chunks_used: list[UsedChunk] = Field(default_factory=list, alias="chunksUsed")
    citations: list[str] = _MAY_LACK
    warnings: list[str] = _MAY_LACK


class OutputText(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: list[JsonObject] = _MAY_LACK
    logprobs: list[ScoredToken] = _MAY_LACK


class _Output(BaseModel):
    id: str
    status: Literal["completed", "incomplete"]


class TextOutput(_Output):
    type: Literal["message", "reasoning"]
    content: list[OutputText]
    role: Literal["assistant"] = _MAY_LACK
    summary: list[JsonObject] = _MAY_LACK


class CallOutput(_Output, CalledFunction):
    type: Literal["function_call"]
    call_id: str


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponsesReply(_Reply, _Output):
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    error: None
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[TextOutput | CallOutput]
    usage: ResponseUsage
    timings: Timings
    store: Literal[False]
    previous_response_id: None
    instructions: str | None
    max_output_tokens: int | None
    metadata: JsonObject
    parallel_tool_calls: bool
    temperature: float
    text: JsonObject
    tool_choice: str | JsonObject
    tools: list[JsonObject]
    top_logprobs: int
    top_p: float


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel, extra="allow"):
    """With any other named token, such as mask_token."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    vocab_size: int
    model_max_length: int


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    task: Task
    info: JsonObject


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class _EncoderReply(_Reply):
    object: Literal["list"]
    usage: PromptUsage
    timings: Timings


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingReply(_EncoderReply):
    data: list[Embedding]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    logit: float
    document: dict[Literal["text"], str] = _MAY_LACK


class RerankReply(_EncoderReply):
    results: list[Ranked]


class Mask(BaseModel):
    object: Literal["mask"]
    index: int
    candidates: list[MaskCandidate]


class FillMaskReply(_EncoderReply):
    data: list[Mask]


@dataclass(frozen=True, kw_only=True)
class ListedDocument(DocumentInfo):
    object: Literal["document"]


@dataclass(frozen=True, kw_only=True)
class WholeDocument(ListedDocument):
    text: str


@dataclass(frozen=True, kw_only=True)
class StoredDocument(ListedDocument):
    status: Literal["created", "replaced", "unchanged"]
    embedded_chunks: int
    durable: bool
    warnings: list[str]


class StoredFiles(BaseModel):
    """For a form with several files."""

    object: Literal["list"]
    data: list[StoredDocument]
    skipped: list[dict[Literal["id", "message"], str]]


class DocumentPage(BaseModel):
    object: Literal["list"]
    data: list[ListedDocument]
    has_more: bool
    total: int
    total_chunks: int


class DeletedDocument(BaseModel):
    id: str
    object: Literal["document"]
    deleted: Literal[True]


class SearchReply(BaseModel):
    hits: list[Hit]
    seconds: dict[str, float]


class GenerateReply(_Reply):
    content: str
    type: Literal["system"]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    draft_n: int
    draft_n_accepted: int
    sources_used: list[str] = Field(alias="sourcesUsed")
    documents_used: list[dict[Literal["id", "provider"], str]] = Field(alias="documentsUsed")
    chunks_used: list[UsedChunk] = Field(alias="chunksUsed")
    warnings: list[str]
    timings: dict[str, Timing]


class InferflowStat(BaseModel):
    ret_code: Literal["succ"]
    models: dict[str, EngineSnapshot]


class Health(BaseModel):
    status: Literal["ok"]

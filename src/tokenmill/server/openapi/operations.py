"""What the document says of each route. A test holds this table to the app's routes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from tokenmill.rag.library import MAX_PAGE
from tokenmill.server import monitoring
from tokenmill.server.encoders.schema import EmbeddingBody, FillMaskBody, RerankBody
from tokenmill.server.inferflow.requests import DEFAULT_MAX_TOKENS
from tokenmill.server.openai.responses.schema import ResponsesBody
from tokenmill.server.openai.schema import ChatBody, CompletionBody, Message
from tokenmill.server.openai.tokenizing import DetokenizeBody, TokenizeChatBody, TokenizeTextBody
from tokenmill.server.openapi import replies
from tokenmill.server.retrieval.schema import DocumentBody, GenerateBody, SearchBody
from tokenmill.telemetry.lookup import ORDERS

Schema = dict[str, Any]
Access = Literal["open", "key", "reader", "admin"]

JSON = "application/json"
_JSON_OR_STREAM = (JSON, "text/event-stream")
_TEXT: Schema = {"type": "string"}
_SCOPE: Mapping[str, Schema] = {
    "model_name": _TEXT,
    "replica": _TEXT,
    "window": {"type": "number", "exclusiveMinimum": 0, "maximum": monitoring.MAX_WINDOW_S},
    "until": {"anyOf": [{"type": "number"}, {"type": "string", "format": "date-time"}]},
}
_SELECTION: Mapping[str, Schema] = {
    "order": {"enum": list(ORDERS)},
    "outcome": {"enum": list(monitoring.OUTCOMES)},
    "limit": {"type": "integer", "minimum": 1, "maximum": monitoring.MAX_LIMIT},
}
_PAGE: Mapping[str, Schema] = {"after": _TEXT, "limit": {"type": "integer", "minimum": 1, "maximum": MAX_PAGE}}
_UPLOAD: Schema = {
    "type": "object",
    "properties": {"file": {"type": "string", "format": "binary"}, "id": _TEXT, "metadata": _TEXT},
    "required": ["file"],
}
_STORED = replies.StoredDocument | replies.StoredFiles


class InferflowQuery(BaseModel):
    """The usual fields. The routes are as lenient as Inferflow's: they take numbers in quotes, and other names."""

    text: str = ""
    system_prompt: str = ""
    res_prefix: str = ""
    messages: list[Message] | None = None
    encoder_input_template: str = ""
    decoder_input_template: str = ""
    decoding_alg: str = ""
    max_output_len: int = DEFAULT_MAX_TOKENS
    random_seed: int = 0
    temperature: float = 1.0
    is_streaming_mode: bool | None = None


@dataclass(frozen=True)
class Operation:
    methods: str  # separated by spaces
    paths: str
    summary: str
    body: Any = None  # a pydantic model, or a union of them
    reply: Any = None  # likewise, for the JSON that it gives
    access: Access = "key"
    gives: tuple[str, ...] = (JSON,)
    query: Mapping[str, Schema] = field(default_factory=dict)
    form: Schema | None = None  # accepted in place of the body
    names_model: bool = False  # whether the body takes `model`, which is read before its other fields


def _to_model(paths: str, summary: str, body: Any, reply: Any, gives: tuple[str, ...] = (JSON,)) -> Operation:
    return Operation("POST", paths, summary, body, reply, gives=gives, names_model=True)


OPERATIONS: Mapping[str, tuple[Operation, ...]] = {
    "OpenAI": (
        _to_model("/v1/chat/completions", "Answer a conversation", ChatBody, replies.ChatReply, _JSON_OR_STREAM),
        _to_model("/v1/completions", "Continue a prompt", CompletionBody, replies.CompletionReply, _JSON_OR_STREAM),
        _to_model(
            "/v1/responses",
            "Answer in the form of the Responses API",
            ResponsesBody,
            replies.ResponsesReply,
            _JSON_OR_STREAM,
        ),
        _to_model(
            "/tokenize",
            "Turn a prompt or a conversation into token ids",
            TokenizeTextBody | TokenizeChatBody,
            replies.Tokens,
        ),
        _to_model("/detokenize", "Turn token ids into text", DetokenizeBody, replies.Detokenized),
        Operation(
            "GET",
            "/tokenizer_info",
            "Get a model's special tokens and chat template",
            reply=replies.TokenizerInfo,
            query={"model": _TEXT},
        ),
        Operation("GET", "/v1/models", "List the served models", reply=replies.ModelList),
        Operation("GET", "/v1/models/{name}", "Describe one model", reply=replies.ModelCard),
    ),
    "Encoders": (
        _to_model("/v1/embeddings", "Embed texts", EmbeddingBody, replies.EmbeddingReply),
        _to_model(
            "/v1/rerank /v2/rerank", "Order texts by their relevance to a query", RerankBody, replies.RerankReply
        ),
        _to_model("/v1/fill-mask", "Fill in masked tokens", FillMaskBody, replies.FillMaskReply),
    ),
    "Documents": (
        Operation("GET", "/v1/documents", "List documents", reply=replies.DocumentPage, access="reader", query=_PAGE),
        Operation("POST", "/v1/documents", "Store a document", DocumentBody, _STORED, "admin", form=_UPLOAD),
        Operation("GET", "/v1/documents/{id}", "Get a document", reply=replies.WholeDocument, access="reader"),
        Operation(
            "PUT", "/v1/documents/{id}", "Store or replace a document", DocumentBody, _STORED, "admin", form=_UPLOAD
        ),
        Operation("DELETE", "/v1/documents/{id}", "Delete a document", reply=replies.DeletedDocument, access="admin"),
        Operation("POST", "/v1/search", "Search the documents", SearchBody, replies.SearchReply, "reader"),
        Operation(
            "POST",
            "/generate /layar/gpt/generate",
            "Answer from documents",
            GenerateBody,
            replies.GenerateReply,
            "reader",
            _JSON_OR_STREAM,
        ),
    ),
    "Inferflow": (
        # No reply is described: by default it is a series of JSON objects, under the same content type.
        Operation("GET POST PUT", "/ /process_query", "Answer a query", InferflowQuery, names_model=True),
        Operation(
            "GET POST PUT",
            "/chat/completions",
            "Answer a query, in OpenAI's style",
            InferflowQuery,
            replies.ChatReply,
            gives=_JSON_OR_STREAM,
            names_model=True,
        ),
        Operation("GET POST PUT", "/get_stat", "Get each model's counters", reply=replies.InferflowStat),
    ),
    "Monitoring": (
        Operation("GET", "/health", "Check that the server can take work", reply=replies.Health, access="open"),
        Operation("GET", "/metrics", "Get Prometheus metrics", gives=("text/plain",), query={"replica": _TEXT}),
        Operation("GET", "/stats", "Get the figures of a time window", query=_SCOPE),
        Operation("GET", "/stats/series", "Get the figures over time", query=_SCOPE),
        Operation("GET", "/stats/requests", "List single requests", access="admin", query={**_SCOPE, **_SELECTION}),
        Operation("GET", "/stats/requests/{request_id}", "Get one request's record", access="admin"),
        Operation("GET", "/dashboard /dashboard/", "Get the dashboard", access="open", gives=("text/html",)),
        Operation("GET", "/dashboard/{name}", "Get one of the dashboard's files", access="open", gives=("*/*",)),
        Operation("GET", "/openapi.json", "Get this document"),
    ),
}

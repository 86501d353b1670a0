"""The replies of encoder-only models, which are never streamed."""

from collections.abc import Sequence
from typing import Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

from tokenmill.llm.encoder_tasks import rank
from tokenmill.llm.events import Event
from tokenmill.llm.request import EncoderRequest
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.encoders.schema import RerankBody
from tokenmill.server.wire.usage import Timings, timings
from tokenmill.server.wire.vectors import PrintedVector, with_printed
from tokenmill.types.predictions import MaskCandidate

T = TypeVar("T")


class PromptUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class ListHead(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    usage: PromptUsage
    timings: Timings


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: PrintedVector


class EmbeddingReply(ListHead):
    data: list[Embedding]


class Ranked(TypedDict):
    index: int
    relevance_score: float
    logit: float
    document: NotRequired[dict[Literal["text"], str]]


class RerankReply(ListHead):
    results: list[Ranked]


class Mask(TypedDict):
    object: Literal["mask"]
    index: int
    candidates: list[MaskCandidate]


class FillMaskReply(ListHead):
    data: list[Mask]


class _ListWriter(ReplyWriter, Generic[T]):
    def __init__(self, http: HttpRequest, request: EncoderRequest[T]) -> None:
        super().__init__(http)
        self._request = request

    def _head(self) -> ListHead:
        num_tokens = self._request.last_choice.prompt_tokens
        return {
            "id": self.http.id,
            "object": "list",
            "model": self._request.model.info.name,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            "timings": timings(self._request),
        }


class EmbeddingWriter(_ListWriter[PrintedVector]):
    def whole(self, events: Sequence[Event]) -> EmbeddingReply:
        vectors = enumerate(self._request.results)
        data: list[Embedding] = [{"object": "embedding", "index": index, "embedding": each} for index, each in vectors]
        return {**self._head(), "data": data}

    def encode(self, reply: EmbeddingReply) -> bytes:
        """The vectors are JSON already, so they are put in as they are."""
        items = (with_printed(dict(item), "embedding", item["embedding"]) for item in reply["data"])
        return with_printed(dict(reply), "data", f"[{','.join(items)}]").encode()


class RerankWriter(_ListWriter[float]):
    def __init__(self, http: HttpRequest, request: EncoderRequest[float], body: RerankBody) -> None:
        super().__init__(http, request)
        self._body = body

    def whole(self, events: Sequence[Event]) -> RerankReply:
        results = []
        for each in rank(self._request.results)[: self._body.top_n or None]:
            ranked: Ranked = {"index": each.index, "relevance_score": each.score, "logit": each.logit}
            if self._body.return_documents:
                ranked["document"] = {"text": self._body.documents[each.index]}
            results.append(ranked)
        return {**self._head(), "results": results}


class FillMaskWriter(_ListWriter[list[list[MaskCandidate]]]):
    def whole(self, events: Sequence[Event]) -> FillMaskReply:
        (masks,) = self._request.results
        data: list[Mask] = [{"object": "mask", "index": index, "candidates": each} for index, each in enumerate(masks)]
        return {**self._head(), "data": data}

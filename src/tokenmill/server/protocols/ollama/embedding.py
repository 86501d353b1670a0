"""/api/embed, and the older /api/embeddings, which takes one text and leaves its vector's length as it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from tokenmill.llm.base_request import BaseRequest
from tokenmill.llm.events import Event
from tokenmill.llm.pooling import Floats
from tokenmill.llm.request import EmptyRequest, EncoderRequest
from tokenmill.server.dialect import Dialect, ReplyWriter
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.ollama.models import served_name
from tokenmill.server.protocols.ollama.replies import nanoseconds, refuse
from tokenmill.server.protocols.ollama.schema import OllamaEmbedBody, OllamaEmbeddingsBody
from tokenmill.server.wire.vectors import PrintedVector, print_as_numbers, with_printed
from tokenmill.types.request import EncoderTask


class Embedded(TypedDict):
    model: str
    embeddings: list[PrintedVector]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OneEmbedded(TypedDict):
    embedding: list[float]


class EmbedWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, request: BaseRequest, name: str | None) -> None:
        super().__init__(http)
        self._request, self._name = request, name

    def whole(self, events: Sequence[Event]) -> Embedded:
        request = self._request
        return {
            "model": self._name or request.model.info.name,
            "embeddings": _results(request),
            "total_duration": nanoseconds(request.timeline.end_to_end_s),
            "load_duration": nanoseconds(request.timeline.stages()["load"]),
            "prompt_eval_count": sum(choice.prompt_tokens for choice in request.choices.values()),
        }

    def encode(self, reply: Embedded) -> bytes:
        return with_printed(dict(reply), "embeddings", f"[{','.join(reply['embeddings'])}]").encode()


class EmbeddingsWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, request: BaseRequest) -> None:
        super().__init__(http)
        self._request = request

    def whole(self, events: Sequence[Event]) -> OneEmbedded:
        return {"embedding": [number for vector in _results(self._request) for number in vector.tolist()]}


def _embed(http: HttpRequest, fields: dict[str, Any]) -> tuple[BaseRequest, EmbedWriter]:
    model = http.choose_model(served_name(http.models, fields.get("model")), "embed")
    encoder, body = model.encoder("embed"), OllamaEmbedBody.parse(fields)
    task = encoder.embedding(body.input, model.info.max_context if body.truncate else None, body.dimensions or None)
    printing = EncoderTask(task.inputs, lambda rows: print_as_numbers(_normalised(task.read(rows))))
    request = EncoderRequest(model, printing) if body.input else EmptyRequest(model)
    return request, EmbedWriter(http, request, body.model)


def _embeddings(http: HttpRequest, fields: dict[str, Any]) -> tuple[BaseRequest, EmbeddingsWriter]:
    model = http.choose_model(served_name(http.models, fields.get("model")), "embed")
    encoder, body = model.encoder("embed"), OllamaEmbeddingsBody.parse(fields)
    request = EncoderRequest(model, encoder.embedding([body.prompt])) if body.prompt else EmptyRequest(model)
    return request, EmbeddingsWriter(http, request)


EMBED = Dialect("ollama-", _embed, refuse)
EMBEDDINGS = Dialect("ollama-", _embeddings, refuse)


def _results(request: BaseRequest) -> list[Any]:
    return request.results if isinstance(request, EncoderRequest) else []


def _normalised(vector: Floats) -> Floats:
    length = np.linalg.norm(vector)
    return vector / length if length else vector

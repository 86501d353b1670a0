"""Translates the bodies of requests to encoder-only models."""

from typing import Any

from tokenmill.llm.request import EncoderRequest
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.encoders.replies import EmbeddingWriter, FillMaskWriter, RerankWriter
from tokenmill.server.protocols.encoders.schema import EmbeddingBody, FillMaskBody, RerankBody
from tokenmill.server.wire.vectors import PrintedVector, print_as_base64, print_as_numbers
from tokenmill.types.predictions import MaskCandidate
from tokenmill.types.request import EncoderTask


def _embeddings(http: HttpRequest, fields: dict[str, Any]) -> tuple[EncoderRequest[PrintedVector], EmbeddingWriter]:
    model = http.choose_model(fields.get("model"), "embed")
    encoder, body = model.encoder("embed"), EmbeddingBody.parse(fields)
    prompt = encoder.prompt_named(body.prompt_name)
    task = encoder.embedding(body.input, body.truncate_to(model.info.max_context), body.dimensions, prompt)
    print_vector = print_as_base64 if body.encoding_format == "base64" else print_as_numbers
    request = EncoderRequest(model, EncoderTask(task.inputs, lambda rows: print_vector(task.read(rows))))
    return request, EmbeddingWriter(http, request)


def _rerank(http: HttpRequest, fields: dict[str, Any]) -> tuple[EncoderRequest[float], RerankWriter]:
    model = http.choose_model(fields.get("model"), "rerank")
    encoder, body = model.encoder("rerank"), RerankBody.parse(fields)
    truncate_to = body.truncate_to(model.info.max_context)
    task = encoder.ranking(body.query, body.documents, truncate_to, body.max_tokens_per_doc or None)
    request = EncoderRequest(model, task)
    return request, RerankWriter(http, request, body)


def _fill_mask(
    http: HttpRequest, fields: dict[str, Any]
) -> tuple[EncoderRequest[list[list[MaskCandidate]]], FillMaskWriter]:
    model = http.choose_model(fields.get("model"), "fill-mask")
    encoder, body = model.encoder("fill-mask"), FillMaskBody.parse(fields)
    request = EncoderRequest(model, encoder.mask_filling(body.input, body.top_k))
    return request, FillMaskWriter(http, request)


EMBEDDINGS = Dialect("embd-", _embeddings)
RERANK = Dialect("rerank-", _rerank)
FILL_MASK = Dialect("mask-", _fill_mask)

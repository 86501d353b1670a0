"""Turns requests to encoder-only models into jobs for the engine."""

import base64
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic_core
from numpy.typing import NDArray
from starlette.responses import Response

from tokenmill.llm.encoder_tasks import rank
from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, EncoderJob
from tokenmill.server.encoders.replies import ListWriter
from tokenmill.server.encoders.schema import EmbeddingBody, FillMaskBody, RerankBody
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.openai.dialects import find_model
from tokenmill.server.openai.replies import to_json
from tokenmill.types.observation import Task
from tokenmill.types.predictions import MaskCandidate
from tokenmill.types.request import EncoderTask

if TYPE_CHECKING:
    from tokenmill.llm.encoder_tasks import EncoderTasks


class _EncoderDialect:
    def refuse(self, error: HttpError) -> Response:
        return error_response(error)

    @staticmethod
    def _open(call: Call, body: bytes, task: Task) -> tuple["EncoderTasks", Mapping[str, Any]]:
        fields = parse_object(body)
        call.model = find_model(call.models, fields.get("model"), task)
        return call.model.encoder(task), fields


class EmbeddingDialect(_EncoderDialect):
    id_prefix = "embd-"

    def prepare(self, call: Call, body: bytes) -> EncoderJob:
        encoder, fields = self._open(call, body, "embed")
        asked = EmbeddingBody.parse(fields)
        task = encoder.embedding(asked.input, asked.truncate_to(encoder.info.max_context), asked.dimensions)
        # Each vector is printed as it is made: printing a million numbers at the end would stall every stream.
        printed = _as_base64 if asked.encoding_format == "base64" else _as_numbers
        return EncoderJob(
            EncoderTask(task.inputs, lambda rows: printed(task.read(rows))), ListWriter(call, "data", _embeddings)
        )


class RerankDialect(_EncoderDialect):
    id_prefix = "rerank-"

    def prepare(self, call: Call, body: bytes) -> EncoderJob:
        encoder, fields = self._open(call, body, "rerank")
        asked = RerankBody.parse(fields)

        def items(logits: list[float]) -> list[str]:
            return [
                to_json(
                    {"index": each.index, "relevance_score": each.score, "logit": each.logit}
                    | ({"document": {"text": asked.documents[each.index]}} if asked.return_documents else {})
                )
                for each in rank(logits)[: asked.top_n or None]
            ]

        truncate_to = asked.truncate_to(encoder.info.max_context)
        task = encoder.ranking(asked.query, asked.documents, truncate_to, asked.max_tokens_per_doc or None)
        return EncoderJob(task, ListWriter(call, "results", items))


class FillMaskDialect(_EncoderDialect):
    id_prefix = "mask-"

    def prepare(self, call: Call, body: bytes) -> EncoderJob:
        encoder, fields = self._open(call, body, "fill-mask")
        asked = FillMaskBody.parse(fields)
        return EncoderJob(encoder.mask_filling(asked.input, asked.top_k), ListWriter(call, "data", _masks))


def _as_base64(vector: NDArray[np.float32]) -> str:
    return f'"{base64.b64encode(vector.astype("<f4").tobytes()).decode()}"'


def _as_numbers(vector: NDArray[np.float32]) -> str:
    return pydantic_core.to_json(vector.tolist()).decode()


def _embeddings(vectors: list[str]) -> list[str]:
    return [f'{{"object":"embedding","index":{index},"embedding":{vector}}}' for index, vector in enumerate(vectors)]


def _masks(results: list[list[list[MaskCandidate]]]) -> list[str]:
    return [
        to_json({"object": "mask", "index": index, "candidates": list(map(asdict, candidates))})
        for index, candidates in enumerate(results[0])
    ]

"""The bodies of requests to encoder-only models."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from tokenmill.llm.encoder_tasks import DEFAULT_CANDIDATES
from tokenmill.server.schema import Body, JsonObject, ModelName, TextsOrIds
from tokenmill.server.wire.vectors import MAX_INPUTS


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _inputs(value: object) -> list[str | list[int]]:
    inputs = [value] if isinstance(value, str) or _is_ids(value) else value
    if not isinstance(inputs, list) or not all(isinstance(each, str) or _is_ids(each) for each in inputs):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise ValueError(f"must hold 1 to {MAX_INPUTS} inputs, not {len(inputs)}")
    return inputs


def _document_text(document: object) -> object:
    return document.get("text") if isinstance(document, dict) else document


class _Truncating(Body):
    model: ModelName = None
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0  # This is vLLM's field, in which -1 means the context.

    def truncate_to(self, context: int) -> int | None:
        if self.truncate_prompt_tokens > 0:
            return self.truncate_prompt_tokens
        return context if self.truncate or self.truncate_prompt_tokens else None


class EmbeddingBody(_Truncating):
    input: Annotated[list[str | list[int]], PlainValidator(_inputs, json_schema_input_type=TextsOrIds)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None  # Text Embeddings Inference and sentence-transformers call it this too.


class RerankBody(_Truncating):
    query: str
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_document_text, json_schema_input_type=str | JsonObject)]],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
    ]
    top_n: Annotated[int, Field(ge=0)] = 0  # With 0, all documents are returned.
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0  # This is Cohere's field, in which 0 means no limit.
    return_documents: bool = True


class FillMaskBody(Body):
    model: ModelName = None
    input: str
    top_k: int = DEFAULT_CANDIDATES

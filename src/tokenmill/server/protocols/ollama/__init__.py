"""Ollama's API under `/api`."""

from dataclasses import replace
from functools import partial

from tokenmill.server.operation import Operation, model_operation
from tokenmill.server.protocols.ollama import models
from tokenmill.server.protocols.ollama.embedding import EMBED, EMBEDDINGS
from tokenmill.server.protocols.ollama.generation import CHAT, GENERATE
from tokenmill.server.protocols.ollama.replies import JSON_LINES, refuse
from tokenmill.server.protocols.ollama.schema import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    OllamaGenerateBody,
    OllamaShowBody,
)
from tokenmill.server.replies import JSON

_operation = partial(Operation, refuse=refuse)
_GENERATING = [
    model_operation("/api/chat", "Answer a conversation", CHAT, OllamaChatBody),
    model_operation("/api/generate", "Answer or continue a prompt", GENERATE, OllamaGenerateBody),
]

OPERATIONS = [
    *(replace(operation, media_types=(JSON, JSON_LINES)) for operation in _GENERATING),
    model_operation("/api/embed", "Embed texts", EMBED, OllamaEmbedBody, streams=False),
    model_operation("/api/embeddings", "Embed one text", EMBEDDINGS, OllamaEmbeddingsBody, streams=False),
    _operation("GET", "/api/tags", "List the served models", models.list_models),
    _operation("GET", "/api/ps", "List the loaded models", models.list_loaded),
    _operation("POST", "/api/show", "Describe one model", models.show_model, body=OllamaShowBody),
    _operation("GET", "/api/version", "Get the release of Ollama whose API this follows", models.version),
    _operation(
        "POST", "/api/pull /api/push /api/create /api/copy /api/blobs/{digest}", "Always refused", models.refuse_change
    ),
    _operation("DELETE", "/api/delete", "Always refused", models.refuse_change),
]

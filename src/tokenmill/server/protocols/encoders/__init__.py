"""The routes of encoder-only models: embeddings, reranking and fill-mask."""

from tokenmill.server.operation import model_operation
from tokenmill.server.protocols.encoders.dialects import EMBEDDINGS, FILL_MASK, RERANK
from tokenmill.server.protocols.encoders.schema import EmbeddingBody, FillMaskBody, RerankBody

OPERATIONS = [
    model_operation("/v1/embeddings", "Embed texts", EMBEDDINGS, EmbeddingBody, streams=False),
    # Cohere's current client posts to the second path.
    model_operation(
        "/v1/rerank /v2/rerank", "Order texts by their relevance to a query", RERANK, RerankBody, streams=False
    ),
    model_operation("/v1/fill-mask", "Fill in masked tokens", FILL_MASK, FillMaskBody, streams=False),
]

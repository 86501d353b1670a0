"""One route for each thing that an encoder-only model can do."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.server.encoders.dialects import EmbeddingDialect, FillMaskDialect, RerankDialect
from tokenmill.server.exchange import Exchange


async def embeddings(request: Request) -> Response:
    return Exchange(EmbeddingDialect(), request)


async def rerank(request: Request) -> Response:
    return Exchange(RerankDialect(), request)


async def fill_mask(request: Request) -> Response:
    return Exchange(FillMaskDialect(), request)


ROUTES = [
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/rerank", rerank, methods=["POST"]),
    Route("/v2/rerank", rerank, methods=["POST"]),  # where Cohere's current client posts
    Route("/v1/fill-mask", fill_mask, methods=["POST"]),
]

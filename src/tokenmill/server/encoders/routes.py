"""One route for each thing that an encoder-only model can do."""

from fastapi import APIRouter, Request, Response

from tokenmill.server.encoders.dialects import EmbeddingDialect, FillMaskDialect, RerankDialect
from tokenmill.server.exchange import Exchange

router = APIRouter()


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    return Exchange(EmbeddingDialect(), request)


@router.post("/v1/rerank")
@router.post("/v2/rerank")  # where Cohere's current client posts
async def rerank(request: Request) -> Response:
    return Exchange(RerankDialect(), request)


@router.post("/v1/fill-mask")
async def fill_mask(request: Request) -> Response:
    return Exchange(FillMaskDialect(), request)

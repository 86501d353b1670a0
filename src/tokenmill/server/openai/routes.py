"""The routes under /v1."""

import time
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from tokenmill.server.access import require_key
from tokenmill.server.exchange import Exchange
from tokenmill.server.openai.dialects import ChatDialect, CompletionDialect, named_model

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

router = APIRouter()
_STARTED_UNIX = int(time.time())


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return Exchange(CompletionDialect(), request)


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return Exchange(ChatDialect(), request)


@router.get("/v1/models", dependencies=[Depends(require_key)])
async def list_models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": [_card(model) for model in request.app.state.host.models.values()]})


@router.get("/v1/models/{name:path}", dependencies=[Depends(require_key)])
async def retrieve_model(request: Request) -> Response:
    return JSONResponse(_card(named_model(request.app.state.host.models, request.path_params["name"])))


def _card(model: "ServedModel") -> dict[str, Any]:
    return {
        "id": model.info.name,
        "object": "model",
        "created": _STARTED_UNIX,
        "owned_by": "tokenmill",
        "max_model_len": model.info.max_context,  # vLLM's name, which clients read
        "task": model.info.task,
    }

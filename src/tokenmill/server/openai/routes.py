"""OpenAI's routes, and vLLM's for the tokenizer."""

import time
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenmill.server.access import require_key
from tokenmill.server.exchange import Exchange
from tokenmill.server.openai import tokenizing
from tokenmill.server.openai.dialects import ChatDialect, CompletionDialect, named_model
from tokenmill.server.openai.responses.dialect import ResponsesDialect

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_STARTED_UNIX = int(time.time())


async def completions(request: Request) -> Response:
    return Exchange(CompletionDialect(), request)


async def chat_completions(request: Request) -> Response:
    return Exchange(ChatDialect(), request)


async def responses(request: Request) -> Response:
    return Exchange(ResponsesDialect(), request)


async def list_models(request: Request) -> Response:
    await require_key(request)
    return JSONResponse({"object": "list", "data": [_card(model) for model in request.app.state.host.models.values()]})


async def retrieve_model(request: Request) -> Response:
    await require_key(request)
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


ROUTES = [
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/responses", responses, methods=["POST"]),
    Route("/tokenize", tokenizing.tokenize, methods=["POST"]),
    Route("/detokenize", tokenizing.detokenize, methods=["POST"]),
    Route("/tokenizer_info", tokenizing.tokenizer_info),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", retrieve_model),
]

"""OpenAI's routes, and vLLM's for the tokenizer."""

import time
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenmill.llm import prompts
from tokenmill.server.access import require_key
from tokenmill.server.exchange import Exchange
from tokenmill.server.openai import tokenizing
from tokenmill.server.openai.dialects import CompletionDialect, named_model
from tokenmill.server.openai.responses.dialect import ResponsesDialect
from tokenmill.text.structure.call_formats import GENERIC, call_format_of

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_STARTED_UNIX = int(time.time())


async def completions(request: Request) -> Response:
    return Exchange(CompletionDialect(), request)


async def chat_completions(request: Request) -> Response:
    return Exchange(request.app.state.retrieval.chat_dialect(request), request)


async def responses(request: Request) -> Response:
    return Exchange(ResponsesDialect(), request)


async def list_models(request: Request) -> Response:
    await require_key(request)
    return JSONResponse({"object": "list", "data": [_card(*each) for each in (await _listed(request)).items()]})


async def retrieve_model(request: Request) -> Response:
    await require_key(request)
    name = request.path_params["name"]
    return JSONResponse(_card(name, named_model(await _listed(request), name)))


async def _listed(request: Request) -> dict[str, "ServedModel"]:
    return {**request.app.state.host.models, **await request.app.state.retrieval.aliases(request)}


def _card(name: str, model: "ServedModel") -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_UNIX,
        "owned_by": "tokenmill",
        "max_model_len": model.info.usable_context,  # vLLM's name, which clients read
        "task": model.info.task,
        "info": {"meta": _open_webui_hints(model)},
    }


def _open_webui_hints(model: "ServedModel") -> dict[str, Any]:
    """Left alone, it offers encoders to chat with, and puts dozens of its own tools into every prompt."""
    knows_tools = call_format_of(prompts.chat_template(model)) is not GENERIC
    return {"hidden": model.info.task != "generate", "capabilities": {"vision": False, "builtin_tools": knows_tools}}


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

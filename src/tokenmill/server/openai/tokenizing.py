"""A model's tokenizer over HTTP, on the routes that vLLM has and lm-eval asks."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.checks import check_token_ids
from tokenmill.server.access import require_key
from tokenmill.server.body import parse_object, read_body
from tokenmill.server.openai.dialects import find_model
from tokenmill.server.openai.logprobs import token_text
from tokenmill.server.openai.params import conversation_of
from tokenmill.server.openai.schema import Body, ConversationBody
from tokenmill.server.openai.unsupported import refuse_unsupported

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

MAX_TOKENIZED_CHARS = 2**21


class _TokenizeOptions(Body):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeTextBody(_TokenizeOptions):
    prompt: Annotated[str, Field(max_length=MAX_TOKENIZED_CHARS)]
    add_special_tokens: bool = True


class TokenizeChatBody(_TokenizeOptions, ConversationBody):
    """Gives the very prompt that the chat route would run."""


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


async def tokenize(request: Request) -> Response:
    return await _answer(request, _tokenize)


async def detokenize(request: Request) -> Response:
    return await _answer(request, _detokenize)


async def tokenizer_info(request: Request) -> Response:
    await require_key(request)
    model = find_model(request.app.state.host.models, request.query_params.get("model"))
    return JSONResponse(
        {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
            **model.tokenizer.named_tokens,
            "chat_template": model.tokenizer.chat_source or None,
            "vocab_size": model.tokenizer.vocab_size,
            "model_max_length": model.info.usable_context,
        }
    )


async def _answer(request: Request, work: Callable[["ServedModel", Mapping[str, Any]], dict[str, Any]]) -> Response:
    await require_key(request)
    body = await read_body(request)

    def reply() -> Response:
        fields = parse_object(body)
        return JSONResponse(work(find_model(request.app.state.host.models, fields.get("model")), fields))

    return await asyncio.get_running_loop().run_in_executor(request.app.state.traffic.workers_for(body), reply)


def _tokenize(model: "ServedModel", fields: Mapping[str, Any]) -> dict[str, Any]:
    body: TokenizeTextBody | TokenizeChatBody
    if "messages" not in fields:
        body = TokenizeTextBody.parse(fields)
        ids = model.tokenizer.encode(body.prompt, add_special=body.add_special_tokens)
    elif "prompt" in fields:
        raise InvalidRequestError("Give prompt or messages, not both.", param="prompt")
    else:
        refuse_unsupported(fields, TokenizeChatBody.model_fields)
        body = TokenizeChatBody.parse(fields)
        ids = conversation_of(body, model).encode(model)[0].ids
    text_of = cache(lambda token: token_text(model.tokenizer.spelling(token)))
    texts = [*map(text_of, ids)] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.info.usable_context, "tokens": ids, "token_strs": texts}


def _detokenize(model: "ServedModel", fields: Mapping[str, Any]) -> dict[str, Any]:
    ids = DetokenizeBody.parse(fields).tokens
    check_token_ids(model.info, ids, "tokens")
    return {"prompt": model.tokenizer.decode(ids, keep_special=True)}

"""A model's tokenizer over HTTP, on the routes that vLLM has and lm-eval asks."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field, with_config
from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.checks import check_token_ids
from tokenmill.server.models import answer_about_model, with_model
from tokenmill.server.replies import JsonReply
from tokenmill.server.schema import Body, ModelName
from tokenmill.server.wire.bodies import ConversationBody
from tokenmill.server.wire.logprobs import token_text
from tokenmill.server.wire.requests import conversation_of
from tokenmill.server.wire.unsupported import refuse_unsupported

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

MAX_TOKENIZED_CHARS = 2**21


class _TokenizeOptions(Body):
    model: ModelName = None
    return_token_strs: bool = False


class TokenizeTextBody(_TokenizeOptions):
    prompt: Annotated[str, Field(max_length=MAX_TOKENIZED_CHARS)]
    add_special_tokens: bool = True


class TokenizeChatBody(_TokenizeOptions, ConversationBody):
    """Gives the very prompt that the chat route would run."""


class DetokenizeBody(Body):
    model: ModelName = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


@with_config(ConfigDict(extra="allow"))
class TokenizerInfo(TypedDict):
    """Any other named token that the model has, such as mask_token, is listed too."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    vocab_size: int
    model_max_length: int


async def tokenize(raw: RawRequest) -> JsonReply[Tokens]:
    return await answer_about_model(raw, _tokenize, takes_images=True)


async def detokenize(raw: RawRequest) -> JsonReply[Detokenized]:
    return await answer_about_model(raw, _detokenize)


async def tokenizer_info(raw: RawRequest) -> JsonReply[TokenizerInfo]:
    name = raw.query_params.get("model")
    return await with_model(raw, raw.app.state.traffic.workers, lambda hold: _tokenizer_info(hold.take(name)))


def _tokenizer_info(model: "ServedModel") -> JsonReply[TokenizerInfo]:
    named: Any = model.tokenizer.named_tokens
    info: TokenizerInfo = {
        "bos_token": None,
        "eos_token": None,
        "pad_token": None,
        "unk_token": None,
        "chat_template": model.tokenizer.chat_source or None,
        "vocab_size": model.tokenizer.vocab_size,
        "model_max_length": model.info.usable_context,
    }
    info.update(named)
    return JsonReply(info)


def _tokenize(model: "ServedModel", fields: Mapping[str, Any]) -> Tokens:
    body: TokenizeTextBody | TokenizeChatBody
    if "messages" not in fields:
        body = TokenizeTextBody.parse(fields)
        ids = model.tokenizer.encode(body.prompt, add_special=body.add_special_tokens)
    elif "prompt" in fields:
        raise InvalidRequestError("Give prompt or messages, not both.", param="prompt")
    else:
        refuse_unsupported(fields, TokenizeChatBody.model_fields)
        body = TokenizeChatBody.parse(fields)
        prompt, _ = conversation_of(body, model).encode(model)
        ids = prompt.ids
    text_of = cache(lambda token: token_text(model.tokenizer.spelling(token)))
    texts = [*map(text_of, ids)] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.info.usable_context, "tokens": ids, "token_strs": texts}


def _detokenize(model: "ServedModel", fields: Mapping[str, Any]) -> Detokenized:
    ids = DetokenizeBody.parse(fields).tokens
    check_token_ids(model.info, ids, "tokens")
    return {"prompt": model.tokenizer.decode(ids, keep_special=True)}

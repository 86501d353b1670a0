"""Translates the body of a request to /v1/messages, or counts its tokens."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.request import Request
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.models import answer_about_model
from tokenmill.server.protocols.anthropic.conversation import translate_conversation
from tokenmill.server.protocols.anthropic.errors import refuse
from tokenmill.server.protocols.anthropic.schema import MessagesBody, PromptBody
from tokenmill.server.protocols.anthropic.writer import MessageWriter
from tokenmill.server.replies import JsonReply
from tokenmill.server.wire.requests import sampling_params
from tokenmill.server.wire.unsupported import refuse_unsupported

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

# `context_management` only permits edits to the history. A reply that lists none says that none was made.
_ACCEPTED = {*MessagesBody.model_fields, "context_management"}
_UNSUPPORTED = ("container", "mcp_servers", "return_logits", "thread")


class TokenCount(TypedDict):
    input_tokens: int


def _translate(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, MessageWriter]:
    http.stream = fields.get("stream") is True
    model = http.choose_model(fields.get("model"))
    refuse_unsupported(fields, _ACCEPTED)
    if name := next(filter(fields.get, _UNSUPPORTED), None):
        message = f"{name} is not supported here; leave it out."
        raise InvalidRequestError(message, param=name, code="unsupported_parameter")
    body = MessagesBody.parse(fields)
    body.stop = [*body.stop, *body.stop_sequences]
    request = Request(model, translate_conversation(body, model), sampling_params(body, model, None))
    return request, MessageWriter(http, request, shows_thinking=body.wants_thinking)


MESSAGES = Dialect("msg_", _translate, refuse, takes_images=True)


async def count_tokens(raw: RawRequest) -> JsonReply[TokenCount]:
    return await answer_about_model(raw, _count, takes_images=True)


def _count(model: "ServedModel", fields: Mapping[str, Any]) -> TokenCount:
    prompt, _ = translate_conversation(PromptBody.parse(fields), model).encode(model)
    return {"input_tokens": len(prompt.ids)}

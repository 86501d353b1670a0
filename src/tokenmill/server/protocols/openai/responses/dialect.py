"""Translates the body of a request to `/v1/responses`."""

from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.request import Request
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.openai.responses.conversation import translate_conversation
from tokenmill.server.protocols.openai.responses.schema import ResponsesBody
from tokenmill.server.protocols.openai.responses.tools import Functions
from tokenmill.server.protocols.openai.responses.writer import ResponseWriter
from tokenmill.server.wire.requests import sampling_params
from tokenmill.server.wire.unsupported import refuse_unsupported

# On this route, `prompt` names a stored template.
_NOT_ON_THIS_ROUTE = {"prompt": "input and instructions", "return_logits": "/v1/chat/completions"}


def translate(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, ResponseWriter]:
    http.stream = fields.get("stream") is True
    model = http.choose_model(fields.get("model"))
    refuse_unsupported(fields, ResponsesBody.model_fields)
    for name, alternative in _NOT_ON_THIS_ROUTE.items():
        if fields.get(name):
            message = f"{name} is not supported here; use {alternative}."
            raise InvalidRequestError(message, param=name, code="unsupported_parameter")
    body = ResponsesBody.parse(fields)
    params = sampling_params(body, model, body.max_output_tokens, top_logprobs=body.top_logprobs)
    functions = Functions()
    request = Request(model, translate_conversation(body, model, functions), params)
    return request, ResponseWriter(http, request, body, functions)


RESPONSES = Dialect("resp_", translate, takes_images=True)

"""`/v1/chat/completions`. Its body and its reply are in `server/wire`, because Inferflow speaks them too."""

from typing import Any

from tokenmill.llm.request import Request
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.models import split_documents_suffix
from tokenmill.server.retrieval.step import DocumentStep
from tokenmill.server.wire.bodies import ChatBody
from tokenmill.server.wire.chat_reply import ChatWriter
from tokenmill.server.wire.requests import chat_params, conversation_of, output_constraint_of
from tokenmill.server.wire.unsupported import refuse_unsupported


def translate(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, ChatWriter]:
    http.stream = fields.get("stream") is True
    name, wants_documents = split_documents_suffix(http.models, fields.get("model"))
    model = http.choose_model(name)
    refuse_unsupported(fields, ChatBody.model_fields)
    body = ChatBody.parse(fields)
    params = chat_params(body, model)
    request = Request(model, conversation_of(body, model, output_constraint_of(body)), params, n=body.n)
    if wants_documents:
        http.documents = DocumentStep.for_chat(http.raw, request, fields, body.token_limit)
    return request, ChatWriter(http, request, logprobs=body.logprobs, include_usage=body.wants_usage)


CHAT = Dialect("chatcmpl-", translate, takes_images=True)

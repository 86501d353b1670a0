"""Turns a request to /v1/responses into a job for the engine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.conversation import constraint_maker
from tokenmill.server.dialect import Call, Job
from tokenmill.server.openai.dialects import OpenAIDialect
from tokenmill.server.openai.params import conversation_of, sampling_params
from tokenmill.server.openai.responses.schema import ResponsesBody
from tokenmill.server.openai.responses.writer import ResponseWriter

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

# Here `prompt` names a stored template.
_NOT_ON_THIS_ROUTE = {"prompt": "input and instructions", "return_logits": "/v1/chat/completions"}


class ResponsesDialect(OpenAIDialect):
    id_prefix = "resp_"
    body_type = ResponsesBody

    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job:
        for name, alternative in _NOT_ON_THIS_ROUTE.items():
            if fields.get(name):
                message = f"{name} is not supported here; use {alternative}."
                raise InvalidRequestError(message, param=name, code="unsupported_parameter")
        body = ResponsesBody.parse(fields)
        params = sampling_params(body, model, body.max_output_tokens, top_logprobs=body.top_logprobs)
        prompt, answer_format = conversation_of(body.as_conversation(), model, body.output_constraint()).encode(model)
        writer = ResponseWriter(call, body, params, answer_format)
        return Job(prompt, params, writer, constraint_maker(model, prompt, answer_format, params))

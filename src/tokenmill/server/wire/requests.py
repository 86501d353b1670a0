"""Turns OpenAI's fields into a request's sampling parameters, output constraint and conversation."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError
from tokenmill.images.parts import ImageReader
from tokenmill.llm import params, prompts
from tokenmill.llm.conversation import Conversation
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.bodies import (
    ChatBody,
    ConstrainedBody,
    ConversationBody,
    GenerationBody,
    Message,
    StructuredOutputs,
)
from tokenmill.text.structure.output_constraints import (
    ANY_OBJECT,
    OutputConstraint,
    choice_constraint,
    json_constraint,
    only_constraint,
    regex_constraint,
)
from tokenmill.text.structure.reasoning import knows_reasoning
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.sampling import SamplingParams

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

MAX_LOGITS = 2**23  # One reply holds at most this many values, which are 32 MiB before base64.
_RANDOM_SEED = -1  # vLLM and llama.cpp take this seed to mean a random one.
_TOKEN_ID = re.compile("-?[0-9]{1,10}")


def sampling_params(
    body: GenerationBody,
    model: "ServedModel",
    default_max_tokens: int | None,
    *,
    top_logprobs: int = 0,
    prompt_logprobs: bool = False,
    num_choices: int = 1,
) -> SamplingParams:
    max_tokens = default_max_tokens if body.token_limit is None else body.token_limit
    if body.return_logits:
        _check_logits_allowed(model, max_tokens, num_choices)
    if body.decoding_strategy and (body.top_k not in (None, 0, -1) or body.top_p not in (None, 1) or body.min_p):
        raise InvalidRequestError(
            "decoding_strategy takes the place of top_k, top_p and min_p. Give them as its parameters, "
            'as in {"name": "top_p", "top_p": 0.8, "max_k": 40}.',
            param="decoding_strategy",
        )
    if not all(map(_TOKEN_ID.fullmatch, body.logit_bias)):
        raise InvalidRequestError('The keys of logit_bias are token ids, as in {"198": -100}.', param="logit_bias")
    options = params.SamplingOptions(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        seed=None if body.seed == _RANDOM_SEED else body.seed,
        stop=body.stop,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        strategy=body.decoding_strategy,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=_repetition_penalty(body),
        top_logprobs=top_logprobs,
        prompt_logprobs=prompt_logprobs,
        return_logits=body.return_logits,
    )
    return params.sampling_params(options, model)


def chat_params(body: ChatBody, model: "ServedModel") -> SamplingParams:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError('top_logprobs needs "logprobs": true.', param="top_logprobs")
    return sampling_params(body, model, None, top_logprobs=body.top_logprobs, num_choices=body.n)


def output_constraint_of(body: ConstrainedBody) -> OutputConstraint | None:
    return only_constraint(list(_output_constraints(body)))


def conversation_of(
    body: ConversationBody, model: "ServedModel", output_constraint: OutputConstraint | None = None
) -> Conversation:
    variables = {**_effort_variables(body.reasoning_effort, model), **body.chat_template_kwargs}
    if not body.add_generation_prompt:
        variables["add_generation_prompt"] = False
    elif body.continue_final_message and "add_generation_prompt" in body.model_fields_set:
        message = "add_generation_prompt opens a new message, so set it to false beside continue_final_message."
        raise InvalidRequestError(message, param="continue_final_message")
    budgets = [budget for budget in (body.reasoning_budget_tokens, body.thinking_token_budget) if budget >= 0]
    images = ImageReader()
    return Conversation(
        [
            images.message(_template_input(message, index), f"messages[{index}]")
            for index, message in enumerate(body.messages)
        ],
        parse_tools(body.tools, body.tool_choice, parallel=body.parallel_tool_calls),
        output_constraint,
        variables,
        body.continue_final_message,
        budgets[0] if budgets else None,
    )


def reasoning_fields(model: "ServedModel", effort: str | None) -> JsonObject:
    """Comes as near to an effort as the model allows, for clients that send one whatever the model."""
    if _takes_effort(model):
        return {"reasoning_effort": effort}
    return {"reasoning_budget_tokens": 0} if effort == "none" else {}


def _takes_effort(model: "ServedModel") -> bool:
    """Tells whether the model's template can at least turn reasoning on and off."""
    template = prompts.chat_template(model)
    return "reasoning_effort" in template or "enable_thinking" in template


def _repetition_penalty(body: GenerationBody) -> float | None:
    """Some clients send both names, and leave at 1 the one that their user did not set."""
    given = {value for value in (body.repetition_penalty, body.repeat_penalty) if value is not None}
    chosen = given - {1}
    if len(chosen) > 1:
        message = "repeat_penalty is another name for repetition_penalty, so give only one of them."
        raise InvalidRequestError(message, param="repeat_penalty")
    return next(iter(chosen or given), None)


def _template_input(message: Message, index: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        param = f"messages[{index}].content"
        raise InvalidRequestError(f"{param}: only an assistant's message may be without content.", param=param)
    role = "system" if message.role == "developer" else message.role
    return {**message.model_dump(exclude_none=True, exclude={"content"}), "role": role, "content": message.content}


def _effort_variables(effort: str | None, model: "ServedModel") -> dict[str, Any]:
    """Most templates can only turn reasoning on or off. "medium" is OpenAI's default, so it suits any model."""
    if effort is None:
        return {}
    if _takes_effort(model):
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if effort == "medium" or (effort == "none" and not knows_reasoning(prompts.chat_template(model))):
        return {}
    message = f"{model.info.name} has no way to set its reasoning_effort; leave it out."
    raise InvalidRequestError(message, param="reasoning_effort", code="unsupported_parameter")


def _output_constraints(body: ConstrainedBody) -> Iterator[OutputConstraint]:
    if (wanted := body.response_format) and wanted.type == "json_schema":
        if not wanted.json_schema:
            message = 'response_format needs "json_schema": {"name": "...", "schema": {...}}.'
            raise InvalidRequestError(message, param="response_format")
        yield json_constraint(wanted.json_schema.definition, "response_format")
    elif wanted and wanted.type == "json_object":
        yield json_constraint(ANY_OBJECT, "response_format")

    outputs = body.structured_outputs or StructuredOutputs.model_construct()
    for param, make, value in (
        ("structured_outputs.json", _schema_constraint, outputs.json_schema),
        ("structured_outputs.json_object", _schema_constraint, ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.regex", regex_constraint, outputs.regex),
        ("structured_outputs.choice", choice_constraint, outputs.choice),
        ("guided_json", _schema_constraint, body.guided_json),
        ("guided_regex", regex_constraint, body.guided_regex),
        ("guided_choice", choice_constraint, body.guided_choice),
    ):
        if value is not None:
            yield make(value, param)  # type: ignore[arg-type]


def _schema_constraint(schema: JsonObject | str, param: str) -> OutputConstraint:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} is not valid JSON: {error}.", param=param) from None
    return json_constraint(parsed, param)


def _check_logits_allowed(model: "ServedModel", max_tokens: int | None, num_choices: int) -> None:
    if not model.settings.allow_logits:
        raise InvalidRequestError(
            "return_logits needs a server started with --allow-logits, or with return_output_tensors in its ini file.",
            param="return_logits",
        )
    limit = MAX_LOGITS // model.info.vocab_size // num_choices
    if max_tokens is None or max_tokens > limit:
        raise InvalidRequestError(f"With return_logits, set max_tokens to {limit} or less.", param="max_tokens")

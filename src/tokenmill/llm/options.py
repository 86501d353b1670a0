"""The Python API's options beyond sampling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from tokenmill.llm.params import SamplingOptions, refuse_unknown
from tokenmill.text.structure.output_constraints import (
    OutputConstraint,
    choice_constraint,
    json_constraint,
    only_constraint,
    regex_constraint,
)

_OUTPUT_CONSTRAINTS: dict[str, Callable[[Any, str], OutputConstraint]] = {
    "json_schema": json_constraint,
    "regex": regex_constraint,
    "choices": choice_constraint,
}


class GenerateOptions(SamplingOptions, total=False):
    """At most one of these may be given, as the output constraint."""

    json_schema: Mapping[str, Any] | type | None  # A type must be a pydantic model.
    regex: str | None
    choices: Sequence[str] | None


class ChatOptions(GenerateOptions, total=False):
    """These take what the chat route's fields of the same names do."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    reasoning_budget_tokens: int | None


def split_options(options: Mapping[str, Any], accepted: type) -> tuple[SamplingOptions, OutputConstraint | None]:
    """Gives the sampling options and the output constraint. `accepted` is the class above that lists the options."""
    refuse_unknown(options, accepted)
    schema = options.get("json_schema")
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        options = {**options, "json_schema": schema.model_json_schema()}
    constraints = [
        make(options[name], name) for name, make in _OUTPUT_CONSTRAINTS.items() if options.get(name) is not None
    ]
    sampling = {name: value for name, value in options.items() if name in SamplingOptions.__optional_keys__}
    return cast(SamplingOptions, sampling), only_constraint(constraints)

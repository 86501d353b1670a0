"""The Python API's options beyond sampling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from tokenmill.llm.params import SamplingOptions, refuse_unknown
from tokenmill.text.structure.forms import Form, choice_form, json_form, only_form, regex_form

_FORMS: dict[str, Callable[[Any, str], Form]] = {"json_schema": json_form, "regex": regex_form, "choices": choice_form}


class GenerateOptions(SamplingOptions, total=False):
    """At most one of these holds the answer to a form."""

    json_schema: Mapping[str, Any] | type | None  # or a pydantic model
    regex: str | None
    choices: Sequence[str] | None


class ChatOptions(GenerateOptions, total=False):
    """These take what the chat route's fields of the same names do."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


def split_options(options: Mapping[str, Any], accepted: type) -> tuple[SamplingOptions, Form | None]:
    """`accepted` is one of the classes above."""
    refuse_unknown(options, accepted)
    schema = options.get("json_schema")
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        options = {**options, "json_schema": schema.model_json_schema()}
    forms = [make(options[name], name) for name, make in _FORMS.items() if options.get(name) is not None]
    sampling = {name: value for name, value in options.items() if name in SamplingOptions.__optional_keys__}
    return cast(SamplingOptions, sampling), only_form(forms)

"""Reads a `[model.NAME]` section."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenmill.config.inferflow.data_types import read_data_types
from tokenmill.config.inferflow.problems import MAX_REPORTED, suggestion
from tokenmill.config.inferflow.templates import read_decoder_template
from tokenmill.config.inferflow.values import Values
from tokenmill.config.settings import MAX_DELTA_RATIO, ModelSettings
from tokenmill.errors import quoted
from tokenmill.types.strategy import Strategy

_DOCUMENTED_DELTA_RATIO = 0.01
_TOO_SHORT_CONTEXT = 16  # Inferflow takes a length up to this for a mistake.
_FALLBACK_CONTEXT = 1024
MAX_TEMPERATURE = 1000


def read_model(model: Values, name: str, bases: Sequence[Path], named_templates: dict[str, str]) -> ModelSettings:
    """Returns the model's settings for running on the CPU, which Inferflow calls the host."""
    types = read_data_types(model, "host")
    sampling = {}
    if model.text("temperature"):
        sampling["temperature"] = model.number("temperature", 1.0, 0, MAX_TEMPERATURE)
    return replace(
        _locate(model, bases),
        name=name,
        weights=types.weights,
        weight_overrides=types.weight_overrides,
        kv_cache=types.kv_cache,
        quant_threshold=model.integer("tensor_quant_threshold", 2000 * 2000, 0, 2**53),
        delta_ratio=_delta_ratio(model),
        max_context=_max_context(model),
        strategy=model.parsed("decoding_strategy", lambda text: _strategy(model, text), Strategy("top_p")),
        sampling=sampling,
        encoder_template=model.text("encoder_input_template") or None,
        decoder_template=read_decoder_template(model, named_templates),
    )


def _locate(model: Values, bases: Sequence[Path]) -> ModelSettings:
    model.required("model_dir", "the folder that holds the model's files")
    folder = model.path("model_dir", bases)
    if folder is None:
        return ModelSettings(source="")
    key = "model_specification_file" if "model_specification_file" in model else "model_spec_file"
    specification = model.path(key, [folder])
    # This uses os.path, because pathlib raises for a name that is too long or a folder that may not be read.
    if not os.path.exists(folder):  # noqa: PTH110
        model.warn("model_dir", f"{folder} does not exist. Download the model there before serving it.")
    elif specification and not os.path.isfile(specification):  # noqa: PTH113
        model.warn(key, f"{specification} does not exist, so the model is read from its own files alone.")
    if specification and os.path.isfile(specification):  # noqa: PTH113
        return ModelSettings(source=str(specification), model_dir=folder)
    return ModelSettings(source=str(folder))


def _delta_ratio(model: Values) -> float:
    ratio = model.number("delta_tensor_ratio", 0, 0, 1)
    used = min(ratio, MAX_DELTA_RATIO)
    if ratio > _DOCUMENTED_DELTA_RATIO:
        model.warn("delta_tensor_ratio", f"should lie between 0 and {_DOCUMENTED_DELTA_RATIO}; {used} is used.")
    return used


def _max_context(model: Values) -> int | None:
    length = model.integer("max_context_len", 0, -(2**24), 2**24)
    if 0 < length <= _TOO_SHORT_CONTEXT:
        model.warn("max_context_len", f"must be above {_TOO_SHORT_CONTEXT}; {_FALLBACK_CONTEXT} is used.")
        return _FALLBACK_CONTEXT
    return length if length > 0 else None


def _strategy(model: Values, text: str) -> Strategy:
    """Parses a decoding strategy. A parameter that it lacks only causes a warning, unlike in a request."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or "name" not in fields:
        return Strategy.parse(text)
    known = Strategy(fields["name"]).defaults
    for key in sorted(fields.keys() - {"name", *known})[:MAX_REPORTED]:
        model.warn(
            "decoding_strategy", f"the parameter {quoted(key)} is unknown and is ignored.{suggestion(key, known)}"
        )
    return Strategy(fields["name"], {key: value for key, value in fields.items() if key in known})

"""Reads how a publisher wants its model sampled, from generation_config.json or GGUF's `general.sampling.*` keys."""

import logging
from typing import Any

from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.types.sampling import SamplingParams

_log = logging.getLogger("tokenmill.engine")

_GGUF_PREFIX = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_APPLIED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# These samplers cannot be defaults here. Each stands with the value that turns it off.
_LACKING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "xtc_probability": 0, "mirostat": 0}


def read_sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Gives fields of SamplingParams. A setting that cannot be used is only a warning, since the model still runs."""
    settings = {**_gguf_settings(checkpoint), **checkpoint.generation_config}
    if settings.get("do_sample") is False:
        settings |= {"temperature": 0, "top_k": None, "top_p": None, "min_p": None}
    for name, neutral in _LACKING.items():
        if settings.get(name) not in (None, neutral):
            _log.warning("%s recommends sampling with %s, which is left out.", checkpoint.name, name)

    defaults, plain = {}, SamplingParams()
    for name in _APPLIED:
        if (value := settings.get(name)) is None:
            continue
        try:
            SamplingParams(**{name: value})
        except InvalidRequestError as error:
            _log.warning("A sampling setting of %s is left out: %.200s", checkpoint.name, error)
            continue
        if value != getattr(plain, name):
            defaults[name] = value
    return defaults


def _gguf_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = {}
    for key, value in checkpoint.config.items():
        if (name := key.removeprefix(_GGUF_PREFIX)) != key:
            # The file holds 0.6 in 32 bits, which would be shown as 0.6000000238.
            settings[_GGUF_NAMES.get(name, name)] = float(f"{value:.6g}") if isinstance(value, float) else value
    return settings

"""Parameters of OpenAI, vLLM and llama.cpp that would change an answer.

Ignoring one would give a wrong answer that looks right, so a route that lacks it refuses it, unless its value changes
nothing.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

from tokenmill.errors import InvalidRequestError

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "context_management": ([],),
    "conversation": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "previous_response_id": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_p": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "structured_outputs": ({},),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "json_schema": (),
    "lora": ([],),
    "mirostat": (0,),
    "n_predict": (-1,),
    "n_probs": (0,),
    "repeat_penalty": (1,),
    "tfs_z": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_STATELESS = "the whole conversation as `input`, since this server stores no responses"
_ALTERNATIVES = {
    "conversation": _STATELESS,
    "previous_response_id": _STATELESS,
    "functions": "tools",
    "json_schema": "response_format",
    "prompt_logprobs": '"echo": true and "logprobs" on /v1/completions',
    "repeat_penalty": "repetition_penalty",
    "mirostat": '"decoding_strategy": "mirostat"',
    "n_predict": "max_tokens",
    "tfs_z": '"decoding_strategy": {"name": "tfs", "z": 0.95}',
    "typical_p": '"decoding_strategy": {"name": "typical", "p": 0.95}',
}


def refuse_unsupported(fields: Mapping[str, Any], supported: Container[str] = ()) -> None:
    given = (name for name in _NEUTRAL_VALUES if name in fields and name not in supported)
    if names := [name for name in given if not _is_neutral(name, fields)]:
        raise InvalidRequestError(" ".join(map(_refusal, names)), param=names[0], code="unsupported_parameter")


def without_unsupported(fields: Mapping[str, Any], supported: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in supported or name not in _NEUTRAL_VALUES}


def _is_neutral(name: str, fields: Mapping[str, Any]) -> bool:
    value = fields[name]
    if name == "best_of" and value == fields.get("n"):
        return True
    if name == "tools" and fields.get("tool_choice") == "none":
        return True
    # 0 equals False, but `"logprobs": 0` asks for the chosen tokens' log-probabilities.
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in _NEUTRAL_VALUES[name])


def _refusal(name: str) -> str:
    if name in _ALTERNATIVES:
        return f"{name} is not supported; use {_ALTERNATIVES[name]}."
    neutral = _NEUTRAL_VALUES[name]
    return f"{name} is not supported here; leave it out{f' or set it to {json.dumps(neutral[0])}' if neutral else ''}."

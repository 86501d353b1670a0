"""Parameters of OpenAI, vLLM and llama.cpp that would change an answer and that this server lacks.

Ignoring one would give a wrong answer that looks right, so each is refused unless its value changes nothing.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill.errors import InvalidRequestError

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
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
    "min_tokens": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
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
_ALTERNATIVES = {
    "min_p": '"decoding_strategy": {"name": "min_p", "min_p": 0.05}',
    "mirostat": '"decoding_strategy": "mirostat"',
    "n_predict": "max_tokens",
    "tfs_z": '"decoding_strategy": {"name": "tfs", "z": 0.95}',
    "typical_p": '"decoding_strategy": {"name": "typical", "p": 0.95}',
}


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    if names := [name for name in _NEUTRAL_VALUES if name in fields and not _is_neutral(name, fields)]:
        raise InvalidRequestError(" ".join(map(_refusal, names)), param=names[0], code="unsupported_parameter")


def _is_neutral(name: str, fields: Mapping[str, Any]) -> bool:
    value = fields[name]
    if name == "min_tokens" and fields.get("ignore_eos") is True and not fields.get("stop"):
        return True  # nothing can end such an answer early; load testers send the pair
    if name == "tools" and fields.get("tool_choice") == "none":
        return True
    # 0 equals False, but `"logprobs": 0` asks for the chosen tokens' log-probabilities.
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in _NEUTRAL_VALUES[name])


def _refusal(name: str) -> str:
    if name in _ALTERNATIVES:
        return f"{name} is not supported; use {_ALTERNATIVES[name]}."
    neutral = _NEUTRAL_VALUES[name]
    return f"{name} is not supported; leave it out{f' or set it to {json.dumps(neutral[0])}' if neutral else ''}."

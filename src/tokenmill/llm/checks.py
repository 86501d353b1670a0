"""What is checked of a request to any kind of model."""

from collections.abc import Sequence

from tokenmill.errors import InvalidRequestError
from tokenmill.types.observation import ModelInfo, Task

_MAX_CHARS_PER_TOKEN = 32  # Real text averages about 4.
_ALWAYS_TOKENISED_CHARS = 2**17  # This is quick enough, and lets the refusal state the exact number of tokens.

# This says what each task is called, and where it is asked for.
_TASKS: dict[Task, tuple[str, str]] = {
    "generate": ("generate text", "/v1/completions, /v1/chat/completions or LLM.generate"),
    "embed": ("make embeddings", "/v1/embeddings or LLM.embed"),
    "rerank": ("rank documents", "/v1/rerank or LLM.rerank"),
    "fill-mask": ("fill in masks", "/v1/fill-mask or LLM.fill_mask"),
}


def require_task(info: ModelInfo, task: Task) -> None:
    if info.task != task:
        raise wrong_task(info.name, info.task, task)


def wrong_task(model_name: str, own: Task, asked: Task) -> InvalidRequestError:
    ability, where = _TASKS[own]
    message = f"{model_name} cannot {_TASKS[asked][0]}. It can {ability}, through {where}."
    return InvalidRequestError(message, param="model", code="unsupported_task")


def max_prompt_chars(info: ModelInfo) -> int:
    return max(info.max_context * _MAX_CHARS_PER_TOKEN, _ALWAYS_TOKENISED_CHARS)


def check_prompt_chars(info: ModelInfo, num_chars: int, param: str) -> None:
    """Refuses a hopeless prompt before megabytes are tokenised."""
    if num_chars > (limit := max_prompt_chars(info)):
        raise InvalidRequestError(
            f"The prompt has {num_chars} characters, far more than the context of {info.max_context} tokens can hold "
            f"(the limit is {limit} characters). Shorten it.",
            param=param,
            code="context_length_exceeded",
        )


def check_token_ids(info: ModelInfo, ids: Sequence[int], param: str) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < info.vocab_size:
            message = f"The token id {token} is outside the vocabulary, 0 to {info.vocab_size - 1}."
            raise InvalidRequestError(message, param=param)

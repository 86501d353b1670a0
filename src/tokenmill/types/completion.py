"""What the Python API gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Completion:
    text: str
    token_ids: list[int]
    logprobs: list[float]  # of each token, under the model's own distribution
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    timings: dict[str, float]  # seconds per stage: validation, queue, prefill and decode
    logits: "NDArray[np.float32] | None" = None  # [tokens, vocabulary], with return_logits=True

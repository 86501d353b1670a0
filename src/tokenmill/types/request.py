"""What goes into the engine and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import RequestError
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Output:
    """One step's news for one request. Exactly one output, the last, has a `finish_reason`."""

    text: str = ""  # may be empty while a character or a possible stop string is incomplete
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # under the model's own distribution, before temperature
    logits: NDArray[np.float32] | None = None  # [len(token_ids), vocabulary], if asked for
    finish_reason: FinishReason | None = None
    error: RequestError | None = None  # set when finish_reason is "error"


@dataclass(eq=False, slots=True)
class Request:
    prompt_ids: list[int]
    params: SamplingParams
    on_output: Callable[[Output], None]  # runs on the engine thread, so it must only hand the output over
    timeline: Timeline = field(default_factory=Timeline)  # the engine stamps queued, scheduled and tokens

    # Kept up to date by the engine.
    cached_tokens: int = 0  # prompt tokens taken from the prefix cache
    preemptions: int = 0
    concurrency: int = 0  # the most requests that ran in one step with this one, itself included

"""What goes into the engine and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import RequestError
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

FinishReason = Literal["stop", "length", "abort", "error"]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Output:
    """One step's news for one request. Exactly one output, the last, has a `finish_reason`."""

    text: str = ""  # may be empty while a character or a possible stop string is incomplete
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # under the model's own distribution, before temperature
    logits: NDArray[np.float32] | None = None  # [len(token_ids), vocabulary], if asked for
    finish_reason: FinishReason | None = None
    error: RequestError | None = None  # set when finish_reason is "error"


@dataclass(frozen=True)
class Prompt:
    """The fields of a Request that come from the user's text."""

    ids: list[int]
    decoder_ids: Sequence[int] = ()


@dataclass(eq=False, slots=True, kw_only=True)
class _Progress:
    """Kept up to date by the engine."""

    cached_tokens: int = 0  # prompt tokens taken from the prefix cache
    preemptions: int = 0
    concurrency: int = 0  # the most requests that ran in one step with this one, itself included


@dataclass(eq=False, slots=True)
class Request(_Progress):
    """For a model that generates."""

    prompt_ids: list[int]  # an encoder-decoder model's encoder reads them
    params: SamplingParams
    on_output: Callable[[Output], None]  # runs on the engine thread, so it must only hand the output over
    timeline: Timeline = field(default_factory=Timeline)  # the engine stamps queued, scheduled and tokens
    decoder_ids: Sequence[int] = ()  # what such a model's decoder continues; its own opening is added if absent

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids)


@dataclass(frozen=True, slots=True)
class EncoderInput:
    token_ids: Sequence[int]
    output_rows: Sequence[int]  # the positions whose output is wanted
    token_types: Sequence[int] | None = None  # None: all 0


@dataclass(frozen=True)
class EncoderTask(Generic[T]):
    inputs: Sequence[EncoderInput]  # at least one
    read: Callable[[NDArray[np.float32]], T]  # one input's result from its output rows; runs on the engine thread


@dataclass(eq=False)
class EncoderRequest(_Progress, Generic[T]):
    """For an encoder-only model. It gets a single output, by when `results` has an entry for each input."""

    task: EncoderTask[T]
    on_output: Callable[[Output], None]
    timeline: Timeline = field(default_factory=Timeline)
    results: list[T] = field(default_factory=list)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.token_ids) for each in self.task.inputs)


AnyRequest = Request | EncoderRequest[Any]

"""What goes into the engine and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import RequestError
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

FinishReason = Literal["stop", "length", "abort", "error"]
T = TypeVar("T")


Alternatives = tuple[tuple[int, float], ...]  # the most likely tokens at one position, each with its log-probability


@dataclass(frozen=True, slots=True)
class PromptScores:
    """An entry for each prompt token but the first, which nothing predicts."""

    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[Alternatives] = field(default_factory=list)


class Constraint(Protocol):
    """Says which tokens may come next, end tokens included. Used on the engine thread; may raise a RequestError."""

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        """Sets bit t % 32 of word t // 32 if token t is allowed, and clears it if not."""

    def advance(self, token: int) -> None:
        """Takes a token that the mask allowed, but never an end token."""

    def rollback(self, count: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Output:
    """One token's news for one request. Exactly one output, the last, has a `finish_reason`."""

    text: str = ""  # may be empty while a character or a possible stop string is incomplete
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # under the model's own distribution, before temperature
    logits: NDArray[np.float32] | None = None  # [len(token_ids), vocabulary], if asked for
    finish_reason: FinishReason | None = None
    error: RequestError | None = None  # set when finish_reason is "error"
    top_logprobs: tuple[Alternatives, ...] = ()  # for each token, if asked for
    prompt_logprobs: PromptScores | None = None  # in the first output, if asked for


@dataclass(frozen=True)
class Prompt:
    """The fields of a Request that come from the user's text."""

    ids: list[int]
    decoder_ids: Sequence[int] = ()


@dataclass(eq=False, slots=True, kw_only=True)
class Progress:
    """What the engine counts for one request. Each counter has one writer, which keeps no copy of it."""

    cached_tokens: int = 0  # prompt tokens taken from the prefix cache
    preemptions: int = 0
    concurrency: int = 0  # the most requests that ran in one step with this one, itself included
    drafted_tokens: int = 0  # guessed ahead and checked by the model
    accepted_tokens: int = 0  # those of them that were right


@dataclass(eq=False, slots=True)
class Request(Progress):
    """For a model that generates."""

    prompt_ids: list[int]  # an encoder-decoder model's encoder reads them
    params: SamplingParams
    on_output: Callable[[Output], None]  # runs on the engine thread, so it must only hand the output over
    timeline: Timeline = field(default_factory=Timeline)  # the engine stamps queued, scheduled and tokens
    decoder_ids: Sequence[int] = ()  # what such a model's decoder continues; its own opening is added if absent
    constraint: Constraint | None = None
    group: object = None  # The choices and prompts of one call share it, and give way to other calls' first.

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
class EncoderRequest(Progress, Generic[T]):
    """For an encoder-only model. It gets a single output, by when `results` has an entry for each input."""

    task: EncoderTask[T]
    on_output: Callable[[Output], None]
    timeline: Timeline = field(default_factory=Timeline)
    results: list[T] = field(default_factory=list)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.token_ids) for each in self.task.inputs)


AnyRequest = Request | EncoderRequest[Any]

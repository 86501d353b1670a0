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


# These are the most likely tokens at one position, each with its log-probability.
Alternatives = tuple[tuple[int, float], ...]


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

    text: str = ""  # It may be empty while a character or a possible stop string is incomplete.
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # They follow the model's own distribution, before temperature.
    logits: NDArray[np.float32] | None = None  # If the request asked for them, each token has a row.
    finish_reason: FinishReason | None = None
    error: RequestError | None = None  # It is set when finish_reason is "error".
    top_logprobs: tuple[Alternatives, ...] = ()  # Each token has these, if the request asked for them.
    prompt_logprobs: PromptScores | None = None  # Only the first output has these, if the request asked for them.


@dataclass(frozen=True)
class Prompt:
    """The fields of a Request that come from the user's text."""

    ids: list[int]
    decoder_ids: Sequence[int] = ()


@dataclass(eq=False, slots=True, kw_only=True)
class Progress:
    """What the engine counts for one request. Each counter has one writer, which keeps no copy of it."""

    cached_tokens: int = 0  # This many prompt tokens came from the prefix cache.
    preemptions: int = 0
    concurrency: int = 0  # At most this many requests ran in one step with this one, itself included.
    drafted_tokens: int = 0  # This many tokens were guessed ahead and checked by the model.
    accepted_tokens: int = 0  # This many of them were right.


@dataclass(eq=False, slots=True)
class Request(Progress):
    """Asks a model that generates for one answer to one prompt."""

    prompt_ids: list[int]  # In an encoder-decoder model, the encoder reads them.
    params: SamplingParams
    on_output: Callable[[Output], None]  # It runs on the engine thread, so it must only hand the output over.
    timeline: Timeline = field(default_factory=Timeline)  # The engine stamps queued, scheduled and tokens.
    # An encoder-decoder model's decoder continues these. Its own opening is added if they lack it.
    decoder_ids: Sequence[int] = ()
    constraint: Constraint | None = None
    group: object = None  # The choices and prompts of one call share it, and give way to other calls' first.

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids)


@dataclass(frozen=True, slots=True)
class EncoderInput:
    token_ids: Sequence[int]
    output_rows: Sequence[int]  # The output is wanted at these positions.
    token_types: Sequence[int] | None = None  # None gives every token the type 0.


@dataclass(frozen=True)
class EncoderTask(Generic[T]):
    inputs: Sequence[EncoderInput]  # There must be at least one.
    read: Callable[[NDArray[np.float32]], T]  # It makes one input's result from its output rows, on the engine thread.


@dataclass(eq=False)
class EncoderRequest(Progress, Generic[T]):
    """Runs a task on an encoder-only model. Its only output comes once `results` has an entry for each input."""

    task: EncoderTask[T]
    on_output: Callable[[Output], None]
    timeline: Timeline = field(default_factory=Timeline)
    results: list[T] = field(default_factory=list)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.token_ids) for each in self.task.inputs)


AnyRequest = Request | EncoderRequest[Any]

"""What goes into the engine and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import RequestError
from tokenmill.types.image import ImageFile
from tokenmill.types.timeline import Timeline

FinishReason = Literal["stop", "length", "abort", "error"]
T = TypeVar("T")


# These are the most likely tokens at one position, each with its log-probability.
Alternatives = tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class PromptScores:
    """Each list has an entry for every prompt token but the first, which nothing predicts."""

    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[Alternatives] = field(default_factory=list)


class Constraint(Protocol):
    """Says which tokens may come next, end tokens included. It runs on the engine thread and may raise RequestError."""

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        """Sets bit t % 32 of word t // 32 if token t is allowed, and clears it if not."""

    def advance(self, token: int) -> None:
        """Takes a token that the mask allowed, but never an end token."""

    def rollback(self, count: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Output:
    """This is what the engine says about one token of one choice. Only the last output has a `finish_reason`."""

    text: str = ""  # It may be empty while a character or a possible stop string is incomplete.
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # They follow the model's own distribution, before temperature.
    logits: NDArray[np.float32] | None = None  # If the request asked for them, each token has a row.
    finish_reason: FinishReason | None = None
    error: RequestError | None = None  # It is set when finish_reason is "error".
    top_logprobs: tuple[Alternatives, ...] = ()  # Each token has these, if the request asked for them.
    prompt_logprobs: PromptScores | None = None  # Only the first output has these, if the request asked for them.


@dataclass(frozen=True, eq=False)
class PromptImage:
    """Says where an image lies in a prompt."""

    file: ImageFile
    key: bytes  # It stands for all that decides the features: the file, its layout and the vision tower.
    runs: tuple[range, ...]  # These positions take its features, in order. Ordinary tokens lie between the runs.
    looks_ahead: bool = False  # If so, the tokens of a run see each other, so no chunk may end inside one.
    # [tokens, 3]: a model with multi-axis RoPE adds these to the coordinate of the image's first token.
    coordinates: NDArray[np.int32] | None = None

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def stop(self) -> int:
        return self.runs[-1].stop

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.runs))

    @cached_property
    def extent(self) -> int:
        """Counts the coordinates that it takes up. The text after it goes on from there."""
        return self.num_tokens if self.coordinates is None else int(self.coordinates.max()) + 1


@dataclass(frozen=True)
class Prompt:
    """The user's text as token ids. An encoder-decoder model's encoder reads `ids`."""

    ids: list[int]
    decoder_ids: Sequence[int] = ()  # Such a model's decoder continues these. Its own opening is added if absent.
    images: Sequence[PromptImage] = ()  # They are in order.

    @property
    def image_tokens(self) -> int:
        return sum(image.num_tokens for image in self.images)

    @property
    def distinct_ids(self) -> list[int]:
        """Gives the ids for comparing prompts: each image's tokens have a number of their own, made of its key."""
        ids = list(self.ids) if self.images else self.ids
        for image in self.images:
            for run in image.runs:
                ids[run.start : run.stop] = [int.from_bytes(image.key[:4], "little")] * len(run)
        return ids


@dataclass(eq=False, slots=True, kw_only=True)
class Progress:
    """Holds what the engine counts and stamps for one choice. Each field has one writer, which keeps no copy of it.

    This is all that a request keeps of a choice that has ended.
    """

    prompt_tokens: int = 0
    image_tokens: int = 0  # These are among the prompt tokens.
    timeline: Timeline = field(default_factory=Timeline)  # The engine stamps queued, scheduled and tokens.
    cached_tokens: int = 0  # This many prompt tokens came from the prefix cache.
    engine_s: float = 0.0  # Each step's time is divided among its choices, by the tokens that it computed for them.
    preemptions: int = 0
    concurrency: int = 0  # At most this many choices ran in one step with this one, itself included.
    drafted_tokens: int = 0  # This many tokens were guessed ahead and checked by the model.
    accepted_tokens: int = 0  # This many of them were right.
    stop_string: str | None = None  # The answer ended at this one.


@dataclass(frozen=True, slots=True)
class EncoderInput:
    token_ids: Sequence[int]
    output_rows: Sequence[int]  # The output is wanted at these positions.
    token_types: Sequence[int] | None = None  # None means that all are 0.


@dataclass(frozen=True)
class EncoderTask(Generic[T]):
    inputs: Sequence[EncoderInput]  # There must be at least one.
    read: Callable[[NDArray[np.float32]], T]  # It makes one input's result of its output rows, on the engine thread.

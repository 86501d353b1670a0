"""The events that a request's answer arrives as. Every protocol and the Python API are written from these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.text.structure.reader import Part, text_of
from tokenmill.types.completion import AnswerEnd
from tokenmill.types.request import Alternatives, PromptScores


@dataclass(slots=True)
class Event:
    """What one token adds to one choice. `joined` gives the same for a run of tokens, or for a whole answer.

    Each of the `parts` is typed: reasoning, content, the start of a tool call, or some of that call's arguments. There
    may be none, while a character, a possible stop string or a marker is incomplete.
    """

    choice: int
    parts: Sequence[Part] = ()
    finish_reason: AnswerEnd | None = None  # Only the last event of a choice has one.
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()  # Each token has one.
    top_logprobs: Sequence[Alternatives] = ()  # Each token has these, if the request asked for them.
    logits: NDArray[np.float32] | None = None  # If the request asked for them, each token has a row.
    prompt_logprobs: PromptScores | None = None  # Only the first event of a choice has these, if asked for.

    @property
    def text(self) -> str:
        """Gives the content, without reasoning and tool calls."""
        return text_of(self.parts, "content")


def joined(events: Sequence[Event]) -> Event:
    """Makes one event of consecutive events of one choice."""
    if len(events) < 2:
        return events[0] if events else Event(0)
    logits = [event.logits for event in events if event.logits is not None]
    return Event(
        choice=events[0].choice,
        parts=[part for event in events for part in event.parts],
        finish_reason=events[-1].finish_reason,
        token_ids=[token for event in events for token in event.token_ids],
        logprobs=[logprob for event in events for logprob in event.logprobs],
        top_logprobs=[alternatives for event in events for alternatives in event.top_logprobs],
        logits=np.concatenate(logits) if logits else None,
        prompt_logprobs=events[0].prompt_logprobs,
    )


def whole_answers(events: Iterable[Event]) -> list[Event]:
    """Sorts all events of a request by choice, and joins those of each."""
    by_choice: dict[int, list[Event]] = {}
    for event in events:
        by_choice.setdefault(event.choice, []).append(event)
    return [joined(by_choice[choice]) for choice in sorted(by_choice)]

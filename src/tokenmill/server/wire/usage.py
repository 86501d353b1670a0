"""What a reply says about its own cost."""

from typing import NotRequired

from typing_extensions import TypedDict

from tokenmill.llm.base_request import BaseRequest

Timings = dict[str, float | None]


class PromptDetails(TypedDict):
    cached_tokens: int
    image_tokens: NotRequired[int]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


def usage(request: BaseRequest) -> Usage:
    """A prompt counts once, however many choices it has."""
    first_of_each_prompt = [request.choices[choice] for choice in range(0, request.num_choices, request.n)]
    prompt_tokens = sum(choice.prompt_tokens for choice in first_of_each_prompt)
    completion_tokens = sum(len(choice.timeline.tokens) for choice in request.choices.values())
    details: PromptDetails = {"cached_tokens": sum(choice.cached_tokens for choice in first_of_each_prompt)}
    if image_tokens := sum(choice.image_tokens for choice in first_of_each_prompt):
        details["image_tokens"] = image_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": details,
    }


def timings(request: BaseRequest) -> Timings:
    """Gives llama.cpp's keys, and then the stages of the timeline. Of several choices, the last to end counts."""
    timeline, choice = request.timeline, request.last_choice
    stages = timeline.stages()
    del stages["transmit"]  # A reply cannot know how long it will take to send.
    computed, generated = choice.prompt_tokens - choice.cached_tokens, len(timeline.tokens)
    return {
        "cache_n": choice.cached_tokens,
        "prompt_n": computed,
        **_speed("prompt", computed, stages["image_encoding"] + stages["prefill"]),
        "predicted_n": generated,
        **_speed("predicted", generated - 1, stages["decode"]),  # The first token comes out of the prefill.
        "draft_n": choice.drafted_tokens,
        "draft_n_accepted": choice.accepted_tokens,
        **{f"{stage}_ms": _ms(seconds) for stage, seconds in stages.items()},
        "ttft_ms": None if timeline.ttft_s is None else _ms(timeline.ttft_s),
        "total_ms": _ms(timeline.end_to_end_s),
    }


def _speed(prefix: str, num_tokens: int, seconds: float) -> Timings:
    measurable = num_tokens > 0 and seconds > 0
    return {
        f"{prefix}_ms": _ms(seconds),
        f"{prefix}_per_token_ms": _ms(seconds / num_tokens) if measurable else None,
        f"{prefix}_per_second": round(num_tokens / seconds, 3) if measurable else None,
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)

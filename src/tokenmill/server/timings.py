"""What a reply says about its own cost."""

from typing import Any

from tokenmill.types.request import AnyRequest


def usage(*requests: AnyRequest, copies: int = 1) -> dict[str, Any]:
    """Each `copies` requests in a row have the same prompt, which counts once."""
    prompt_tokens = sum(request.prompt_tokens for request in requests[::copies])
    completion_tokens = sum(len(request.timeline.tokens) for request in requests)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in requests[::copies])},
    }


def timings(request: AnyRequest) -> dict[str, float | None]:
    """llama.cpp's keys, then the stages of the request's timeline."""
    timeline = request.timeline
    stages = timeline.stages()
    del stages["transmit"]  # a reply cannot know how long it will take to send
    computed, generated = request.prompt_tokens - request.cached_tokens, len(timeline.tokens)
    return {
        "cache_n": request.cached_tokens,
        "prompt_n": computed,
        **_speed("prompt", computed, stages["prefill"]),
        "predicted_n": generated,
        **_speed("predicted", generated - 1, stages["decode"]),  # the first token comes out of the prefill
        "draft_n": request.drafted_tokens,
        "draft_n_accepted": request.accepted_tokens,
        **{f"{stage}_ms": _ms(seconds) for stage, seconds in stages.items()},
        "ttft_ms": None if timeline.ttft_s is None else _ms(timeline.ttft_s),
        "total_ms": _ms(timeline.end_to_end_s),
    }


def _speed(prefix: str, num_tokens: int, seconds: float) -> dict[str, float | None]:
    measurable = num_tokens > 0 and seconds > 0
    return {
        f"{prefix}_ms": _ms(seconds),
        f"{prefix}_per_token_ms": _ms(seconds / num_tokens) if measurable else None,
        f"{prefix}_per_second": round(num_tokens / seconds, 3) if measurable else None,
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)

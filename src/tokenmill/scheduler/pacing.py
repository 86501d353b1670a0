"""How many prompt tokens a step may take: a share of time, turned into tokens by what recent steps cost."""

MAX_PREFILL_TOKENS = 512  # bounds the buffers between ops; on a CPU, larger steps are no faster
MIN_PREFILL_TOKENS = 16  # fewer would spend the step reading weights
MAX_DRAFT_TOKENS = 16  # for one sequence in one step
MAX_EXTRA_OUTPUTS = 64  # rows of logits that drafts may add to a step, and likewise the scoring of prompts

_STREAMING_S = 0.15  # a pause that a reader barely notices
_DECODE_STEPS = 4  # a slow model's readers are used to longer pauses, and its prompts must advance too
_MAX_SHARES = 4  # in a burst each prompt earns a share, up to this many: larger steps get everyone started sooner
_QUIET_S = 2.0  # with nobody streaming, only cancellations and newcomers wait for the step


class PrefillPacer:
    def __init__(self, max_tokens: int = MAX_PREFILL_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._token_s: float | None = None
        self._decode_step_s = 0.0

    def budget(self, anyone_streaming: bool, prompts: int = 1) -> int:
        """`prompts`: how many have a place, or could have one, and are not computed yet."""
        if self._token_s is None:
            return 4 * MIN_PREFILL_TOKENS
        pause_s = max(_STREAMING_S, _DECODE_STEPS * self._decode_step_s)
        share_s = pause_s * min(max(prompts, 1), _MAX_SHARES) if anyone_streaming else _QUIET_S
        share_s = max(pause_s, min(share_s, _QUIET_S))
        return max(MIN_PREFILL_TOKENS, min(self._max_tokens, int(share_s / self._token_s)))

    def observe(self, prefill_tokens: int, decode_tokens: int, seconds: float) -> None:
        if not prefill_tokens:
            self._decode_step_s += (seconds - self._decode_step_s) / 4
        elif prefill_tokens >= MIN_PREFILL_TOKENS:
            # Follows quickly, because a token's cost grows as a long prompt advances.
            token_s = seconds / (prefill_tokens + decode_tokens)
            self._token_s = (token_s + (self._token_s or token_s)) / 2

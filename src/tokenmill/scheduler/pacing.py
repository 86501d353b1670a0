"""Decides how many prompt tokens a step may take, from the time that it may last and what recent steps cost."""

MAX_PREFILL_TOKENS = 512  # This bounds the buffers between ops. On a CPU, larger steps are no faster.
MIN_PREFILL_TOKENS = 16  # With fewer, the step would be spent on reading weights.
MAX_DRAFT_TOKENS = 16  # One sequence may draft this many in one step.

_STREAMING_S = 0.15  # A reader barely notices a pause of this length.
# A pause may also last this many decode steps: a slow model's readers are used to longer pauses, and its prompts must
# advance too.
_DECODE_STEPS = 4
# When several prompts wait, the pause grows with their number up to this factor, because larger steps get everyone
# started sooner.
_MAX_PAUSES = 4
_QUIET_S = 2.0  # With nobody streaming, only cancellations and newcomers wait for the step.
# A chat that arrives waits for the step in progress, so batch work takes short steps: the largest step divided by this,
# which on a CPU costs about as much as a short chat's own prompt.
_BATCH_DIVISOR = 8
# Its steps may also take this long, or this many decode steps. Shorter ones would be spent on reading weights.
_BATCH_S = 0.02
_BATCH_DECODE_STEPS = 2
# Beside short chats they shrink to this part of that at most, since shorter ones would lose a tenth of the throughput.
_LEAST_BATCH_PART = 5 / 8


class PrefillPacer:
    def __init__(self, max_tokens: int = MAX_PREFILL_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._token_s: float | None = None
        self._decode_step_s = 0.0

    def step_s(self, anyone_streaming: bool, prompts: int = 1) -> float:
        """Gives how long a step may last. `prompts` counts the uncomputed ones that have or could have a place."""
        pause_s = max(_STREAMING_S, _DECODE_STEPS * self._decode_step_s)
        allowed_s = pause_s * min(max(prompts, 1), _MAX_PAUSES) if anyone_streaming else _QUIET_S
        return max(pause_s, min(allowed_s, _QUIET_S))

    def batch_step_s(self) -> float:
        return max(_BATCH_S, _BATCH_DECODE_STEPS * self._decode_step_s)

    def encoding_s(self, step_s: float) -> float:
        """Gives how much of a step may go to images. The streams' own tokens need the rest."""
        return max(step_s - self._decode_step_s, step_s / 2)

    def budget(self, anyone_streaming: bool, prompts: int = 1, spent_s: float = 0.0) -> int:
        """Gives a step's most prompt tokens, if it has already spent so much of its time on images."""
        if self._token_s is None:
            return 4 * MIN_PREFILL_TOKENS
        allowed_s = self.step_s(anyone_streaming, prompts) - spent_s
        return max(MIN_PREFILL_TOKENS, min(self._max_tokens, int(allowed_s / self._token_s)))

    def batch_budget(self) -> int:
        """Gives the tokens up to which batch prompts may fill a step."""
        tokens = int(self.batch_step_s() / self._token_s) if self._token_s else 0
        return max(self._max_tokens // _BATCH_DIVISOR, tokens)

    def observe(self, prefill_tokens: int, decode_tokens: int, seconds: float) -> None:
        if not prefill_tokens:
            self._decode_step_s += (seconds - self._decode_step_s) / 4
        elif prefill_tokens >= MIN_PREFILL_TOKENS:
            # Follows quickly, because a token's cost grows as a long prompt advances.
            token_s = seconds / (prefill_tokens + decode_tokens)
            self._token_s = (token_s + (self._token_s or token_s)) / 2


def beside_chats(batch_budget: int, chat_tokens: float) -> int:
    """Cuts a batch step to twice the tokens of a chat's prompt, so that the chat starts within three idle times."""
    return int(min(batch_budget, max(_LEAST_BATCH_PART * batch_budget, 2 * chat_tokens)))

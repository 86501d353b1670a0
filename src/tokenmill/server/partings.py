"""Finds out why a long prompt misses the prefix cache, by comparing it with the same caller's recent ones."""

import json
import threading
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenmill.images.parts import text_of
from tokenmill.llm.checks import check_token_ids
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import Request
from tokenmill.text import Tokenizer
from tokenmill.types.observation import Parting

LONG_PROMPT_TOKENS = 1024
MIN_LOST_TOKENS = 256  # Both prompts must go on for this long after they part. Less is just another last message.
MAX_REMEMBERED = 64

_RUN_TOKENS = 16  # A run of this many tokens in both prompts is no chance.
_RUN_WEIGHTS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_RUN_TOKENS, dtype=np.uint64)
_SOUGHT_CHARS = 64
_MAX_UNFOUND = 32  # Each search in vain reads the rest of the prompt.


@dataclass(frozen=True, eq=False)
class _Remembered:
    owner: Hashable
    tokens: NDArray[np.uint32]
    tools: int  # This is a hash of the listed tools.


class RecentPrompts:
    """Keeps the tokens of the latest long prompts, in memory only. Any thread may use it."""

    def __init__(self) -> None:
        self._prompts: deque[_Remembered] = deque(maxlen=MAX_REMEMBERED)
        self._lock = threading.Lock()

    def compare(self, request: Request) -> Parting | None:
        """Remembers a prepared request's prompt, and says where it left the earlier one that it follows longest."""
        ids, info = request.prompts[0].ids, request.model.info
        if not LONG_PROMPT_TOKENS <= len(ids) < info.usable_context or info.is_encoder_decoder:
            return None
        check_token_ids(info, ids, "prompt")
        conversation = request.input if isinstance(request.input, Conversation) else None
        tools = json.dumps(conversation.tools.offered) if conversation and conversation.tools else ""
        new = _Remembered(
            (request.author, info.name), np.array(request.prompts[0].distinct_ids, np.uint32), hash(tools)
        )
        common, earlier = self._remember(new)
        if not earlier or len(ids) - common < MIN_LOST_TOKENS:
            return None
        repeated = _count_repeated(earlier.tokens[common:], new.tokens[common:])
        if max(common, repeated) < MIN_LOST_TOKENS:
            return None
        if not conversation:
            return Parting(token=common, repeated_tokens=repeated)
        index, is_in_text = _find_message(conversation, request.model.tokenizer, ids, common)
        if earlier.tools != new.tools and not is_in_text:
            return Parting(token=common, within="tools", repeated_tokens=repeated)
        role = conversation.messages[index]["role"]
        return Parting(token=common, message=index, within=role, repeated_tokens=repeated)

    def _remember(self, new: _Remembered) -> tuple[int, _Remembered | None]:
        """Gives the longest common start, and the prompt that has it unless the new one merely continues that."""
        with self._lock:
            own = [(_common_length(old.tokens, new.tokens), old) for old in self._prompts if old.owner == new.owner]
            common, earlier = max(reversed(own), key=lambda pair: pair[0], default=(0, None))
            if earlier and len(earlier.tokens) - common < MIN_LOST_TOKENS:
                self._prompts.remove(earlier)
                earlier = None
            self._prompts.append(new)
        return common, earlier


def _common_length(first: NDArray[np.uint32], second: NDArray[np.uint32]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _count_repeated(earlier: NDArray[np.uint32], later: NDArray[np.uint32]) -> int:
    """Cuts the later tokens into runs, and looks each up among the earlier runs at every offset, by their hashes."""
    known, runs = (sliding_window_view(tokens.astype(np.uint64), _RUN_TOKENS) for tokens in (earlier, later))
    return _RUN_TOKENS * int(np.isin(runs[::_RUN_TOKENS] @ _RUN_WEIGHTS, known @ _RUN_WEIGHTS).sum())


def _find_message(conversation: Conversation, tokenizer: Tokenizer, ids: list[int], position: int) -> tuple[int, bool]:
    """Gives the message that holds a token, and whether the token is in its text rather than in what a template adds.

    No template says where it has put a message, so the start of each message's text is sought in the prompt.
    """
    prompt = tokenizer.decode(ids, keep_special=True)
    offset = len(tokenizer.decode(ids[:position], keep_special=True))
    index = end = 0  # The last message that begins before the token has this index, and its text ends here.
    unfound = 0
    for candidate, message in enumerate(conversation.messages):
        text = _shown_text(message)
        start = prompt.find(text[:_SOUGHT_CHARS], end)
        unfound += start < 0
        if start > offset or unfound > _MAX_UNFOUND:
            break
        if text and start >= 0:
            index, end = candidate, start + len(text)
    closings = (tokenizer.spelling(token).decode(errors="replace") for token in tokenizer.end_ids)
    is_closed = end > 0 and any(closing and closing in prompt[end:offset] for closing in closings)
    return min(index + is_closed, len(conversation.messages) - 1), 0 < offset <= end


def _shown_text(message: Mapping[str, Any]) -> str:
    """Gives the content or, if there is none, the name of the first function that the message calls."""
    calls = message.get("tool_calls") or ()
    return str(text_of(message.get("content")) or next((call["function"]["name"] for call in calls), "")).strip()

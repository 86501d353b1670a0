"""One request, as the scheduler sees it."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

from tokenmill.ops.backend import BLOCK_TOKENS


class Sequence:
    """Prefill and decode are one case: the tokens that are known but not yet computed.

    An encoder-decoder model's sequence also has a source, which is encoded whole. The keys and values that its decoder
    reads of the source fill the leading blocks, so they are swapped and freed with the rest.
    """

    __slots__ = (
        "_hashes",
        "awaited",
        "blocks",
        "cached_tokens",
        "computed",
        "draft",
        "group",
        "last_step",
        "placeholders",
        "preemptions",
        "prompt_length",
        "published",
        "scored",
        "source",
        "source_blocks",
        "swap_blocks",
        "tokens",
        "was_admitted",
    )

    def __init__(
        self,
        prompt_ids: Iterable[int],
        source_ids: Iterable[int] = (),
        *,
        is_scored: bool = False,
        group: object = None,
    ) -> None:
        self.group = object() if group is None else group
        self.was_admitted = False
        self.source = array("i", source_ids)
        self.source_blocks = blocks_for(len(self.source))
        self.tokens = array("i", prompt_ids)
        self.prompt_length = len(self.tokens)
        self.computed = 0  # tokens whose keys and values are in `blocks`, or in `swap_blocks` while swapped out
        self.blocks = array("i")
        self.swap_blocks: list[int] = []
        self.published = 0  # leading blocks that the prefix cache knows of
        self.cached_tokens = 0  # found in the prefix cache at first admission
        self.preemptions = 0
        self.last_step = 0  # the number of the latest that it had a place in
        # Leading positions whose logits are not needed, or not any more, to score the prompt.
        self.scored = 0 if is_scored else self.prompt_length - 1
        self.draft: list[int] = []  # guesses that the next step computes after the tokens
        self.awaited = 0  # tokens that steps in flight are drawing
        self.placeholders = 0  # those of them that already have a place at the end of `tokens`
        self._hashes: list[bytes] = []

    @property
    def known(self) -> int:
        return len(self.tokens) - self.placeholders

    @property
    def is_scoring(self) -> bool:
        return self.scored < self.prompt_length - 1

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return len(self.tokens) == self.computed + 1 > self.prompt_length

    def scored_positions(self, count: int) -> range:
        """Those among the next `count` to be computed whose logits score the prompt."""
        return range(max(self.computed, self.scored), min(self.computed + count, self.prompt_length - 1))

    def add_placeholder(self, output: int) -> None:
        """For the token that this output of the latest step is drawing."""
        self.tokens.append(~output)
        self.placeholders += 1

    def append(self, token: int, *, is_computed: bool = False) -> None:
        """`is_computed`: it was drafted, so the step that drew it has also left its keys and values."""
        if self.placeholders:
            self.tokens[self.known] = token
            self.placeholders -= 1
        else:
            self.tokens.append(token)
        if is_computed and self.blocks:  # unless it has been preempted since
            self.computed += 1

    def blocks_holding(self, num_tokens: int) -> int:
        return self.source_blocks + blocks_for(num_tokens)

    def block_hash(self, index: int) -> bytes:
        """Names a full block and all that came before it. The hash is cryptographic: no prompt can pose as another."""
        for next_index in range(len(self._hashes), index + 1):
            tokens = self.tokens[next_index * BLOCK_TOKENS : (next_index + 1) * BLOCK_TOKENS]
            earlier = self._hashes[-1] if self._hashes else b""
            self._hashes.append(blake2b(earlier + tokens.tobytes(), digest_size=32).digest())
        return self._hashes[index]


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)

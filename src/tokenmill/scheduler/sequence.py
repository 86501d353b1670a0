"""One choice of one request, as the scheduler sees it."""

from array import array
from collections.abc import Container, Iterable

from tokenmill.cache import Allocation
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS
from tokenmill.types.caller import ANYONE, Caller
from tokenmill.types.request import Progress, PromptImage


class Sequence:
    """Prefill and decode are one case: the tokens that are known but not yet computed.

    An encoder-decoder model's sequence also has a source, which is encoded whole when the sequence is admitted.
    """

    __slots__ = (
        "allocation",
        "awaited",
        "caller",
        "charged",
        "computed",
        "encoded",
        "group",
        "images",
        "is_lead",
        "last_step",
        "placeholders",
        "progress",
        "prompt_length",
        "scored",
        "source",
        "tokens",
        "was_admitted",
    )

    def __init__(
        self,
        prompt_ids: Iterable[int],
        source_ids: Iterable[int] = (),
        *,
        images: Iterable[PromptImage] = (),
        is_scored: bool = False,
        is_shared: bool = True,
        turn_ends: Iterable[int] = (),
        group: object = None,
        caller: Caller = ANYONE,
        progress: Progress | None = None,
    ) -> None:
        """`is_shared` and `turn_ends` are for the prefix cache, as Allocation describes them."""
        self.group = object() if group is None else group
        self.is_lead = False  # The queue sets this while it is the oldest of its group.
        self.caller = caller
        self.progress = progress or Progress()  # The scheduler counts straight into the request's own record.
        self.source = array("i", source_ids)
        self.tokens = array("i", prompt_ids)
        self.prompt_length = len(self.tokens)
        self.images = tuple(images)
        self.encoded: Container[bytes] = ()  # The engine has the features of the images with these keys at hand.
        self.allocation = Allocation(
            self.tokens,
            source_tokens=len(self.source),
            turn_ends=turn_ends,
            is_shared=is_shared,
            cache_salt=caller.cache_salt,
            images=self.images,
        )
        self.computed = 0  # The cache holds this many tokens, or the swap pool does while it is swapped out.
        self.charged = 0  # Its caller has paid for this many tokens, or had them from the prefix cache.
        self.was_admitted = False
        self.last_step = 0  # This is the number of the latest step that it had a place in.
        # The logits of this many leading positions are not needed, or not any more, to score the prompt.
        self.scored = 0 if is_scored else self.prompt_length - 1
        self.awaited = 0  # Steps in flight are sampling this many of its tokens.
        self.placeholders = 0  # This many of those already have a place at the end of `tokens`.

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

    @property
    def reusable(self) -> int:
        """The prefix cache may supply this many tokens. A token whose logits are needed has to be computed."""
        return self.scored if self.is_scoring else min(self.known, len(self.tokens) - 1)

    @property
    def next_images(self) -> list[PromptImage]:
        """Gives the images that a large step would reach. Encoding those first keeps the prompt's chunks large."""
        return [each for each in self.images if each.start - MAX_PREFILL_TOKENS < self.computed < each.stop]

    @property
    def awaits_images(self) -> bool:
        return bool(self.images) and any(image.key not in self.encoded for image in self.next_images)

    def chunk_end(self, end: int) -> int:
        """Gives the last place, up to `end`, at which the next chunk may end. That may be where it begins."""
        for image in self.images:
            if image.start < end and self.computed < image.stop:
                if image.key not in self.encoded:
                    return max(self.computed, image.start)
                if image.looks_ahead and (cut := next((run for run in image.runs if end in run), None)):
                    return max(self.computed, cut.start)
        return end

    @property
    def least_end(self) -> int:
        """Gives where the shortest possible chunk ends: after one token, or after a run that must not be cut."""
        if self.images:
            for run in (run for image in self.images if image.looks_ahead for run in image.runs):
                if self.computed in run:
                    return run.stop
        return min(self.computed + 1, len(self.tokens))

    def scored_positions(self, count: int) -> range:
        """Gives those of the next `count` positions whose logits score the prompt."""
        return range(max(self.computed, self.scored), min(self.computed + count, self.prompt_length - 1))

    def add_placeholder(self, output: int) -> None:
        """Keeps a place for the token that this output of the latest step is sampling."""
        self.tokens.append(~output)
        self.placeholders += 1

    def append(self, token: int, *, is_computed: bool = False) -> None:
        """`is_computed` says that it was drafted, so the step that sampled it has also put it in the cache."""
        if self.placeholders:
            self.tokens[self.known] = token
            self.placeholders -= 1
        else:
            self.tokens.append(token)
        if is_computed and self.allocation.is_resident:  # It may have been preempted since that step.
            self.computed += 1

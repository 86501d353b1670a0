"""Shrinks sources that are longer than the context: parts are summarised, then their summaries, until all fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.errors import EngineError
from tokenmill.llm.prompts import plain_chat_format
from tokenmill.llm.request import Request
from tokenmill.rag.answering.prompt import PromptBuilder, whole
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.chunking import split
from tokenmill.rag.results import Passage
from tokenmill.types.sampling import SamplingParams

MIN_PART_TOKENS = 64
_DEFAULT_PART_TOKENS = 2048  # Attention makes longer parts slower per token, and small models lose their middle.
_MAX_NOTE_TOKENS = 256
_SHRINKAGE = 4  # A note is at least this many times shorter than a full part.
_SEAM_TOKENS = 8  # A text's tokens differ a little between standing alone and standing in a prompt.
_SIDE_BY_SIDE = 4  # This leaves most of the engine's places to other users.


@dataclass(frozen=True)
class Summariser:
    builder: PromptBuilder
    stopwatch: Stopwatch
    main: Request  # The notes are written for this request, and count as its caller's.
    requests: list[Request]  # Each request for notes is added here, so that its tokens are counted.

    def condense(self, sources: Sequence[Passage], part_tokens: int | None) -> tuple[list[Passage], list[Passage]]:
        """Gives the parts of the sources, and notes on them that fit into one prompt."""
        builder = self.builder
        room = builder.room([whole("", ".")]) - _SEAM_TOKENS
        note_tokens = min(_MAX_NOTE_TOKENS, room // _SHRINKAGE)
        room -= max(0, note_tokens - builder.answer_tokens)  # A note may need more room than the answer.
        if room < MIN_PART_TOKENS:
            raise builder.no_room()
        size = min(room, max(part_tokens or _DEFAULT_PART_TOKENS, MIN_PART_TOKENS))
        parts = [part for source in sources for part in self._parts(source, size)]
        notes = self._notes(parts, size)
        while builder.room([notes]) < 0:
            size = min(room, max(size, _DEFAULT_PART_TOKENS))
            longer, notes = notes, self._notes(self._parts(notes, size), size)
            before, after = builder.count_tokens([longer.text, notes.text])
            if after >= before:
                raise EngineError("The model's summaries are no shorter than their sources. Try another model.")
        return parts, [notes]

    def _parts(self, source: Passage, size: int) -> list[Passage]:
        spans = split(source.text, self.builder.count_tokens, size)
        return [
            replace(source, text=source.text[each.start : each.end], start=each.start, end=each.end) for each in spans
        ]

    def _notes(self, parts: Sequence[Passage], size: int) -> Passage:
        sizes = self.builder.count_tokens([part.text for part in parts])
        groups = _pack(parts, [count + _SEAM_TOKENS for count in sizes], size)
        self.stopwatch.lap("process_input_data")
        params = SamplingParams(max_tokens=min(_MAX_NOTE_TOKENS, size // _SHRINKAGE), temperature=0)
        width = min(_SIDE_BY_SIDE, self.builder.model.info.max_concurrent)
        batches = (groups[first : first + width] for first in range(0, len(groups), width))
        return whole("", "\n\n".join(note for batch in batches for note in self._generate(batch, params)))

    def _generate(self, groups: Sequence[Sequence[Passage]], params: SamplingParams) -> list[str]:
        prompts = [self.builder.prompt(group) for group in groups]
        self.stopwatch.lap("create_prompt")
        self.main.raise_if_cancelled()
        request = Request(self.builder.model, prompts, params, answer_format=plain_chat_format(self.builder.model))
        request.caller, request.client = self.main.scheduled_as, self.main.client
        self.requests.append(request)
        notes = request.completions(self.main.raise_if_cancelled)
        self.stopwatch.lap_shared([choice.timeline for choice in request.choices.values()])
        return [note.text.strip() for note in notes]


def _pack(parts: Sequence[Passage], sizes: Sequence[int], limit: int) -> list[list[Passage]]:
    """Short documents share a prompt; alone, each would get a note as long as itself."""
    groups: list[list[Passage]] = []
    filled = limit
    for part, size in zip(parts, sizes, strict=True):
        if filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(part)
        filled += size
    return groups

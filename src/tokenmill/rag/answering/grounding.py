"""The step that puts passages from documents into a request, before that goes to the model."""

from collections.abc import Sequence

from tokenmill.config.collections import DEFAULT_COLLECTION
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.checks import max_prompt_chars
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import Request
from tokenmill.rag.answering.prompt import PlainConversation, PromptBuilder, numbered
from tokenmill.rag.answering.question import DEFAULT_CHUNK_SIZE, DEFAULT_HITS, Question
from tokenmill.rag.answering.sources import Sources
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.answering.summary import MIN_PART_TOKENS, Summariser
from tokenmill.rag.library import Library
from tokenmill.rag.results import Passage
from tokenmill.rag.search.relevance import CONVINCING
from tokenmill.rag.search.terms import missing_identifiers

MAX_SUMMARY_CHARS = 8_000_000
NOTHING_FOUND = "I found nothing in the documents that answers this question."


class Grounding:
    """Decides what of a question's sources the model gets to read, and remembers that for the reply."""

    _sources: Sources  # It exists only from `apply` on, since making it reads the store.

    def __init__(self, request: Request, question: Question, max_tokens: int | None, stopwatch: Stopwatch) -> None:
        """`max_tokens` is the limit that the caller chose, if any. That much of the context is kept for the answer."""
        assert isinstance(request.input, Conversation)
        self.request = request
        self.question = question
        self.stopwatch = stopwatch
        self.builder = PromptBuilder(request.model, question, max_tokens, request.input)
        self.used: list[Passage] = []  # The best comes first.
        self.warnings: list[str] = []
        self.found_nothing = False  # This is set if there was a search, and no passage was relevant.
        self.raw_text_tokens = 0
        self.side_requests: list[Request] = []  # These summarised the parts of a long text.

    def apply(self, library: Library) -> None:
        """Searches or summarises, and rewrites the request's conversation. It may block for minutes.

        Cancelling the request, from any thread, makes this raise.
        """
        builder, question, stopwatch = self.builder, self.question, self.stopwatch
        check_wanted = self.request.raise_if_cancelled
        check_wanted()
        self.raw_text_tokens = sum(builder.count_tokens(question.raw_texts))
        if builder.room([]) < 2 * MIN_PART_TOKENS:
            self._keep_less_for_answer()
        if builder.room([]) < 0:
            raise builder.no_room()
        stopwatch.lap("process_input_data")
        self._sources = Sources(library, question, stopwatch, check_wanted)
        if question.task == "summarize":
            used, shown = self._summary(Summariser(builder, stopwatch, self.request, self.side_requests))
        else:
            used = shown = self._passages(library)
        self.used = self._sources.cited(numbered(used), are_widened=self._widens)
        conversation = builder.conversation(shown, found_nothing=self.found_nothing)
        if self.found_nothing and not (conversation.tools or conversation.output_constraint or conversation.continues):
            # A small model that is told to admit this still invents an answer, so it is not asked.
            self.request.fixed_answer = NOTHING_FOUND
            conversation = PlainConversation([{"role": "user", "content": question.asked[-1]}])
        self.request.input = conversation
        stopwatch.lap("process_input_data")

    @property
    def _widens(self) -> bool:
        return (self.question.chunk_size or 0) > DEFAULT_CHUNK_SIZE

    def _keep_less_for_answer(self) -> None:
        """This is the last resort before a refusal. Some clients always ask for a whole context's worth of tokens."""
        builder = self.builder
        asked, usual = builder.answer_tokens, builder.usual_answer_tokens
        if asked > usual:
            builder.answer_tokens = usual
            self.warnings.append(
                f"An answer of {asked} tokens leaves no room for sources in the model's context of "
                f"{builder.context} tokens, so only {usual} were kept free for it."
            )

    def _passages(self, library: Library) -> list[Passage]:
        sources = self._sources
        stored = self._stored_whole() if self.question.skip_search and sources.has_stored else []
        in_store = sources.has_stored and not stored
        kept, too_long = self._sort_raw_texts(stored, leave_room=in_store)
        self.stopwatch.lap("process_input_data")
        hits = sources.search(too_long, in_store=in_store) if too_long or in_store else []
        # Only the hits that fit at their own size are worth adding to. Counting them pays if there are many.
        count = max(1, self.builder.num_fitting(hits)) if len(hits) > DEFAULT_HITS else len(hits)
        if self._widens:
            max_tokens = min(self.question.chunk_size or 0, self.builder.context // 2)
            hits[:count] = sources.widened(hits[:count], max_tokens, self.builder.count_tokens)
        hits[:count] = sources.with_table_headers(hits[:count])
        passages = self._fitting(kept, hits)
        if passages:
            self._warn_of_doubts(passages)
        elif too_long or in_store:
            self.found_nothing = True
            self.warnings.append(
                "No passage matches the question. To answer from weaker hits, set min_similarity to -1."
            )
        elif self.question.document_ids is None and library.collection != DEFAULT_COLLECTION:
            self.found_nothing = True
            self.warnings.append(f"The collection {library.collection!r} has no documents.")
        else:
            self.warnings.append("There are no documents, so the model answered from what it knows.")
        return passages

    def _warn_of_doubts(self, passages: Sequence[Passage]) -> None:
        question = self.question
        if missing := missing_identifiers(question.search_text or question.asked[-1], [each.text for each in passages]):
            self.warnings.append(f"No source mentions {', '.join(missing)}, so the answer may be about something else.")
        if question.min_similarity is None and all(
            each.relevance is not None and each.relevance < CONVINCING for each in passages
        ):
            self.warnings.append("The sources match the question only weakly, so check the answer against them.")

    def _stored_whole(self) -> list[Passage]:
        stored = None if self.question.where else self._sources.stored(max_prompt_chars(self.builder.model.info))
        if stored and self.builder.room([*stored, *self._sources.raw]) >= 0:
            return stored
        reason = "A filter applies to hits only" if self.question.where else "The sources do not fit the context whole"
        self.warnings.append(f"{reason}, so the documents were searched after all.")
        return []

    def _sort_raw_texts(self, stored: list[Passage], *, leave_room: bool) -> tuple[list[Passage], list[Passage]]:
        """Gives the passages that go into the prompt whole, and the raw texts that must be searched instead."""
        raw, builder = self._sources.raw, self.builder
        if not raw or builder.room([*stored, *raw]) >= (DEFAULT_CHUNK_SIZE if leave_room else 0):
            return [*stored, *raw], []
        shortest_first = sorted(raw, key=lambda passage: len(passage.text))
        count = builder.num_fitting(shortest_first)
        for_hits = min(self.question.num_hits * DEFAULT_CHUNK_SIZE, builder.context // 2)
        while count and builder.room(shortest_first[:count]) < for_hits:
            count = count * 3 // 4
        too_long = shortest_first[count:]
        return [passage for passage in raw if passage not in too_long], too_long

    def _fitting(self, kept: list[Passage], hits: Sequence[Passage]) -> list[Passage]:
        passages = [*kept, *hits]
        if passages and self.builder.room(passages[:1]) < 0:
            self._keep_less_for_answer()
        count = self.builder.num_fitting(passages)
        if passages and not count:
            raise self.builder.no_room()
        if num_dropped := len(passages) - count:
            self.warnings.append(
                f"The last {num_dropped} of {len(hits)} hits were left out, as they do not fit the model's "
                f"context of {self.builder.context} tokens. Lower num_hits, chunk_size or max_tokens."
            )
        return passages[:count]

    def _summary(self, summariser: Summariser) -> tuple[list[Passage], list[Passage]]:
        """Gives the passages that were read, and those that stand for them in the last prompt."""
        if self.question.where:
            raise InvalidRequestError("A summary takes no filter. Name its documents as sources.", param="filter")
        stored = self._sources.stored(MAX_SUMMARY_CHARS) if self._sources.has_stored else []
        if stored is None:
            message = f"The documents hold more than {MAX_SUMMARY_CHARS:,} characters. Name fewer as sources."
            raise InvalidRequestError(message, param="sources")
        if not (sources := [*stored, *self._sources.raw]):
            raise InvalidRequestError("There is nothing to summarise. Add documents or give sources.", param="sources")
        if self.builder.room(sources) >= 0:
            return sources, sources
        return summariser.condense(sources, self.question.chunk_size)

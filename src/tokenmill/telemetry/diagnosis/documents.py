"""Finds the stage that makes answers from documents slow, and says what to ask for differently."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.telemetry.diagnosis.words import Severity, Words
from tokenmill.telemetry.documents import Document

LARGE_SHARE = 0.3  # A stage is blamed only if it takes this fraction of the `overall` time.
# Even in a quick answer some stage takes the largest share, so a stage must also be long enough for a user to mind.
LONG_WAIT_S = 0.5  # This applies before the first token, while the user sees nothing.
LONG_WRITING_S = 5.0  # This applies after the first token, when the user can already read.


@dataclass(frozen=True)
class Case:
    figures: Document  # This is a model's entry under `retrieval` in /stats.

    def mean(self, size: str) -> float:
        return float(self.figures["workload"][size]["mean"])

    def blame(self, what: str, *steps: str, at_least_s: float = LONG_WAIT_S) -> str | None:
        """Returns a sentence about these stages' time if it is both long and much of the whole, and otherwise None."""
        timings = self.figures["timings"]
        seconds, overall = sum(timings[step]["mean"] for step in steps), timings["overall"]["mean"]
        if seconds < max(at_least_s, LARGE_SHARE * overall):
            return None
        return f"A mean answer from documents took {overall:.2f} s. {what} took {seconds:.2f} s of that."


def _embedding_on_the_way(case: Case) -> Words:
    if not (blame := case.blame("Embedding the sources", "check_indexed_documents", "injest_and_index_documents")):
        return None
    return (
        "Sources are embedded while the user waits",
        f"{blame} A request brought {case.mean('raw_text_tokens'):,.0f} tokens of rawText on average.",
        "Upload a large rawText once, to /v1/documents, and name it in sources by its documentId.",
    )


def _slow_search(case: Case) -> Words:
    if not (blame := case.blame("Embedding the question and searching", "query_embedding", "hybrid_query_search")):
        return None
    return (
        "Searching the documents is slow",
        blame,
        "Name the documents in sources, so that fewer are searched, or use a smaller --embedder.",
    )


def _slow_reranking(case: Case) -> Words:
    if not (blame := case.blame("Reranking", "reranking")):
        return None
    return (
        "Reranking is slow",
        blame,
        f"Lower num_hits from {case.mean('num_hits'):.0f}, turn reranking off, or use a smaller --reranker.",
    )


def _long_context(case: Case) -> Words:
    if not (blame := case.blame("Building and reading the prompt", "process_input_data", "create_prompt", "prefill")):
        return None
    prompt_tokens = case.mean("prompt_tokens")
    if 0.5 * prompt_tokens <= case.mean("raw_text_tokens") <= prompt_tokens:
        advice = "A rawText that fits goes into the prompt whole. Upload it once, and only its best chunks will."
    else:
        advice = f"Lower num_hits from {case.mean('num_hits'):.0f}, or chunk_size from {case.mean('chunk_size'):,.0f}."
    return (
        "Retrieved text makes the prompts long",
        f"{blame} The prompt had {prompt_tokens:,.0f} tokens, {case.mean('cached_tokens'):,.0f} of them cached, "
        f"and {case.mean('chunks_used'):.1f} chunks.",
        advice,
    )


def _long_writing(case: Case) -> Words:
    if not (blame := case.blame("Writing", "decode", at_least_s=LONG_WRITING_S)):
        return None
    return (
        "Answers from documents take long to write",
        f"{blame} The answer had {case.mean('output_tokens'):,.0f} tokens.",
        "Ask for shorter answers, or lower max_tokens. With stream, users read from the first token.",
    )


CONDITIONS: tuple[tuple[str, Severity, Callable[[Case], Words]], ...] = (
    ("embedding_on_the_way", "limit", _embedding_on_the_way),
    ("slow_search", "limit", _slow_search),
    ("slow_reranking", "limit", _slow_reranking),
    ("long_context", "limit", _long_context),
    ("long_writing", "limit", _long_writing),
)

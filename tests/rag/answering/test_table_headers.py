import pytest

from tokenmill import LLM, DocumentStore
from tokenmill.rag.answering.table_headers import header_above

HEADER = "| Part | Debit | Credit |\n|---|--:|--:|"
TEXT = f"| Not | this |\n|---|---|\n\nThe ledger:\n{HEADER}\n| Bolt | 1 | |\n| Nut | | 2 |\n\n| Loose | row |"


@pytest.mark.parametrize(
    ("row", "expected"), [("| Bolt", HEADER), ("| Nut", HEADER), ("| Part", None), ("| Loose", None)]
)
def test_a_row_finds_the_header_of_its_own_table(row, expected):
    assert header_above(TEXT, TEXT.index(row)) == expected


def test_the_model_gets_the_header_with_a_later_row(tiny_model):
    rows = [f"| Part P-{number} | {number} | |" for number in range(60)]
    with LLM(tiny_model, max_context=1024, threads=1) as llm, DocumentStore(None, threads=1) as store:
        store.add("ledger", "\n".join([HEADER, *rows]))
        answer = store.ask(llm, "P-59?", num_hits=1, max_tokens=1)
        (passage,) = answer.passages
        assert (passage.table_header, passage.text.splitlines()[-1]) == (HEADER, rows[-1])
        assert answer.prompt_tokens > store.ask(llm, "P-59?", texts=[passage.text], max_tokens=1).prompt_tokens

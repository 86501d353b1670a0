"""Tells a question that leans on the conversation from one that changes the subject."""

from tokenmill.rag.search.terms import query_terms, terms_of

# These words point back at what was said, or ask for the same again in another form.
_POINTING = (
    "it its that this these those they them their he she him his her there then else more again also above previous "
    "answer you your elaborate explain shorter longer simpler translate rephrase summarise summarize thanks thank"
)


def leans_on_conversation(question: str) -> bool:
    return len(query_terms(question)) < 2 or not set(terms_of(_POINTING)).isdisjoint(terms_of(question))


def shares_a_word(question: str, text: str) -> bool:
    return not set(query_terms(question)).isdisjoint(terms_of(text))

"""Cuts text into the terms that keyword search matches.

They are stored, so a change here changes the store's format.
"""

import re
import threading
import unicodedata
from itertools import pairwise

import snowballstemmer

from tokenmill.rag.chunking import sentences

_MAX_TERM_CHARS = 64
# These scripts put no spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han. Hangul is treated alike, because
# its words take suffixes.
_UNSPACED = (
    "\u0e01-\u0e4e\u0e81-\u0ecd\u1000-\u103f\u1780-\u17d3\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U000323af"
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # `re` does not take the vowel signs of Indic scripts for letters.
_RUN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")
# People type words without accents, Hebrew and Arabic vowel points, and soft hyphens.
_OPTIONAL_MARKS = re.compile("[\u00ad\u0300-\u036f\u05b0-\u05bd\u064b-\u0652]")

# Words that ask are rare in documents, so BM25 would take them for the most telling part of a question.
_ASKING_CHINESE = re.compile("为什么|什么时候|什么|怎么样|怎么|怎样|如何|多少|哪些|哪个|哪里|哪一|哪|谁|吗|呢")
_FUNCTION_WORDS = (
    "what which who whom whose when where why how many much do does did is are was were be been "
    "the a an of in on to for and or by with as at that it its this s"
)
_MAX_QUERY_TERMS = 256

_stemmers = threading.local()  # A stemmer has state, so each thread gets its own.


def terms_of(text: str) -> list[str]:
    """Returns the words' stems in order. A script without spaces gives each character and each pair of them."""
    terms: list[str] = []
    for unspaced, word in _RUN.findall(_fold(text)):
        if word:
            terms.append(word[:_MAX_TERM_CHARS])
        else:
            terms.append(unspaced[0])
            for before, character in pairwise(unspaced):
                terms += (before + character, character)
    if not hasattr(_stemmers, "english"):
        _stemmers.english = snowballstemmer.stemmer("english")  # This is the faster PyStemmer, where that is installed.
    stems: list[str] = _stemmers.english.stemWords(terms)
    return stems


def term_lines(text: str) -> str:
    """Returns a chunk's terms as they are stored, with a line for each sentence and spaces between terms."""
    return "\n".join(" ".join(terms_of(text[start:end])) for start, end in sentences(text))


def query_terms(query: str) -> list[str]:
    """Returns each of the query's terms once, without the function words unless there is nothing else."""
    unwanted = set(terms_of(_FUNCTION_WORDS))
    telling = [term for term in terms_of(_ASKING_CHINESE.sub(" ", query)) if term not in unwanted]
    return list(dict.fromkeys(telling or terms_of(query)))[:_MAX_QUERY_TERMS]


def is_pair(term: str) -> bool:
    return len(term) == 2 and bool(_UNSPACED_CHARACTER.match(term))


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold()))

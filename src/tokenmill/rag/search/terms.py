"""Cuts text into the terms that keyword search matches.

They are stored, so a change here changes the store's format.
"""

import re
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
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
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_INDIC}])"
_RUN = re.compile(rf"([{_UNSPACED}]+)|({_LETTER}+)")
# People type words without accents, Hebrew and Arabic vowel points, soft hyphens and other marks that have no width.
_OPTIONAL_MARKS = re.compile("[\u00ad\u0300-\u036f\u05b0-\u05bd\u0640\u064b-\u0652\u200c-\u200f\u2060\ufeff]")
# Unicode does not decompose these letters and dashes, and people type the plain ones for them.
_PLAIN = str.maketrans(
    dict(zip("łøđðħŧıƀɨƶǥɓɗƙƴŋ\u2010\u2012\u2013\u2212", "loddhtibizgbdkyn----", strict=True))
    | {"æ": "ae", "œ": "oe", "þ": "th"}
)
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
# Once it is folded, a raised digit would join what precedes it: 10⁶ would be 106, and a footnote's mark part of a word.
_EXPONENT = re.compile("(?<=[0-9])(?=[⁻⁰¹²³⁴-⁹])")
_FOOTNOTE_MARK = re.compile(r"(?<=[^\W\d⁰¹²³⁴-⁹]{3})(?=[⁰¹²³⁴-⁹])")

# A compound is words that punctuation joins, such as 10.0.2.1, XK-4471-B or max_tokens, or a name such as C++ or C#.
# SQLite's index would cut a term at its punctuation, so that is stored in full width, which no folded word has.
_WIDENED = {ord(mark): ord(mark) + 0xFEE0 for mark in "-./@^_:+#"}
_WIDE_MARKS = frozenset(map(chr, _WIDENED.values()))
_MAX_COMPOUND_CHARS = 128
_JOINED = re.compile(rf"{_LETTER}+(?:(?:[-./@^]|_+|::?|\^-){_LETTER}+)*")
_OUTER_JOINT = re.compile("[/:@]+")
_INNER_JOINTS = (re.compile(r"(?<!\^)-"), re.compile(r"\."), re.compile("_+"))
_SIGNED_NAME = re.compile(r"(?<![a-z0-9])[a-z]+(?:\+\+|#(?![a-z0-9]))|(?<![\w.])\.[a-z]{2,}")
# A compound of plain words, such as "well-known" or "e.g", is no identifier, and nor is 2024, 19th, 5kg or 25-day.
_IDENTIFIER = re.compile(r"[0-9_@]|::|[a-z]{2}\.[a-z]{2}")
_AMOUNT = re.compile(r"[0-9]{1,4}(?:[a-z]{1,4})?(?:-[a-z]{3,})*|[a-z]{3,}-[0-9]{1,4}(?:th|st|nd|rd|s)")
_MAX_IDENTIFIERS = 32

# Words that ask are rare in documents, so BM25 would take them for the most telling part of a question.
_ASKING_CHINESE = re.compile("为什么|什么时候|什么|怎么样|怎么|怎样|如何|多少|哪些|哪个|哪里|哪一|哪|谁|吗|呢")
_FUNCTION_WORDS = (
    "what which who whom whose when where why how many much do does did is are was were be been "
    "the a an of in on to for and or by with as at that it its this s"
)
_MAX_QUERY_TERMS = 256

_stemmers = threading.local()  # A stemmer has state, so each thread gets its own.


def terms_of(text: str) -> list[str]:
    """Returns the words' stems in order, and then each compound as a whole.

    A script without spaces gives each character and each pair of them.
    """
    folded = _fold(text)
    terms: list[str] = []
    for unspaced, word in _RUN.findall(folded):
        if word:
            terms.append(_stem(word[:_MAX_TERM_CHARS]))
        else:
            terms.append(unspaced[0])
            for before, character in pairwise(unspaced):
                terms += (before + character, character)
    return terms + [_compound_term(compound) for compound in _compounds(folded)]


def term_lines(text: str) -> str:
    """Returns a chunk's terms as they are stored, with a line for each sentence and spaces between terms."""
    return "\n".join(" ".join(terms_of(text[start:end])) for start, end in sentences(text))


def query_terms(query: str) -> list[str]:
    """Returns each of the query's terms once, without the function words unless there is nothing else."""
    unwanted = set(terms_of(_FUNCTION_WORDS))
    telling = [term for term in terms_of(_ASKING_CHINESE.sub(" ", query)) if term not in unwanted]
    return list(dict.fromkeys(telling or terms_of(query)))[:_MAX_QUERY_TERMS]


def identifiers(query: str) -> dict[str, str]:
    """Finds what names one thing exactly, such as 10.0.2.1, C++ or E1042. Returns the folded spelling of each term."""
    folded = _fold(query)
    wholes = [whole for whole in _JOINED.findall(folded) if _IDENTIFIER.search(whole) and not _AMOUNT.fullmatch(whole)]
    return {
        _stem(each[:_MAX_TERM_CHARS]) if each.isalnum() else _compound_term(each): each
        for each in [*_SIGNED_NAME.findall(folded), *wholes][:_MAX_IDENTIFIERS]
    }


def missing_identifiers(query: str, texts: Iterable[str]) -> list[str]:
    missing = identifiers(query)
    for text in texts:
        if not missing:
            break
        present = set(terms_of(text))
        missing = {term: spelling for term, spelling in missing.items() if term not in present}
    return [spelling[:_MAX_COMPOUND_CHARS] for spelling in missing.values()]


def is_compound(term: str) -> bool:
    return not _WIDE_MARKS.isdisjoint(term)


def is_pair(term: str) -> bool:
    return len(term) == 2 and bool(_UNSPACED_CHARACTER.match(term))


@lru_cache(maxsize=1 << 15)
def _stem(word: str) -> str:
    """Stemming in Python takes far longer than all else that is done to a word, and most words come again."""
    if not hasattr(_stemmers, "english"):
        _stemmers.english = snowballstemmer.stemmer("english")  # This is the faster PyStemmer, where that is installed.
    stem: str = _stemmers.english.stemWord(word)
    return stem


def _compound_term(compound: str) -> str:
    return compound[:_MAX_COMPOUND_CHARS].translate(_WIDENED)


def _compounds(folded: str) -> Iterator[str]:
    """Yields the compounds, and also those inside them, such as the address in 10.0.2.1:80 or the code in A-1.pdf."""
    yield from _SIGNED_NAME.findall(folded)
    for whole in _JOINED.findall(folded):
        if not whole.isalnum():
            segments = _OUTER_JOINT.split(whole)
            inner = [part for segment in segments for joint in _INNER_JOINTS for part in joint.split(segment)]
            yield from (each for each in dict.fromkeys([whole, *segments, *inner]) if not _RUN.fullmatch(each))


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    text = _FOOTNOTE_MARK.sub(" ", _EXPONENT.sub("^", text))
    text = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_PLAIN)
    return unicodedata.normalize("NFC", _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text))

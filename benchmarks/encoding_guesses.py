"""Counts how often each library guesses an encoding that gives a file's text back exactly.

The texts are the translations of a Linux system's own programs, from its message catalogues.

    pip install charset-normalizer chardetng-py
    python benchmarks/encoding_guesses.py
"""

import argparse
import gettext
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import chardet
import chardetng_py
import charset_normalizer

from tokenmill.config.encodings import GUESSED_ENCODINGS, guess_encoding

CODE_PAGES = {
    "cp1252": ["de", "fr", "es", "pt_BR", "it", "sv", "da", "fi"],
    "cp1250": ["pl", "cs", "hu"],
    "iso8859_2": ["pl"],
    "cp1251": ["ru", "uk", "bg"],
    "koi8_r": ["ru"],
    "cp1253": ["el"],
    "cp1254": ["tr"],
    "cp1255": ["he"],
    "cp1256": ["ar"],
    "cp1257": ["lt"],
    "cp874": ["th"],
    "cp932": ["ja"],
    "euc_jp": ["ja"],
    "gbk": ["zh_CN"],
    "cp950": ["zh_TW"],
    "cp949": ["ko"],
}
ROWS = "".join(f"{number},Bolt M{number % 12},{number * 7 % 90}.50\n" for number in range(600))
SHAPES = {
    "40 characters": lambda text: text[:40],
    "200": lambda text: text[:200],
    "5,000": lambda text: text[:5000],
    "40, after 11 kB of ASCII": lambda text: ROWS + text[:40],
}
LIBRARIES = {
    "chardet, as Tokenmill calls it": guess_encoding,
    "chardet, on the whole file": lambda data: chardet.detect(data, prefer_superset=True)["encoding"],
    "chardetng": chardetng_py.detect,
    "charset-normalizer": lambda data: getattr(
        charset_normalizer.from_bytes(data, cp_isolation=list(GUESSED_ENCODINGS)).best(), "encoding", None
    ),
}


def messages(folder: Path, encoding: str) -> list[str]:
    found = set()
    for path in folder.glob("LC_MESSAGES/*.mo"):
        with path.open("rb") as file, suppress(UnicodeError, IndexError):
            found.update(gettext.GNUTranslations(file)._catalog.values())
    fitting = (text for text in found if text.encode(encoding, "replace").decode(encoding) == text)
    return sorted(text for text in fitting if text.isprintable() and not text.isascii() and "%" not in text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locales", type=Path, default=Path("/usr/share/locale"))
    parser.add_argument("--samples", type=int, default=20, help="for each language, code page and shape")
    arguments = parser.parse_args()
    rng, right, total = random.Random(0), Counter(), Counter()
    for encoding, languages in CODE_PAGES.items():
        for language in languages:
            texts = messages(arguments.locales / language, encoding)
            for _ in range(arguments.samples if texts else 0):
                whole = "\n".join(rng.choices(texts, k=400))
                for shape, cut in SHAPES.items():
                    if (text := cut(whole)).isascii():
                        continue
                    total[shape] += 1
                    data = text.encode(encoding)
                    for library, guess in LIBRARIES.items():
                        with suppress(LookupError):
                            right[library, shape] += data.decode(guess(data) or "ascii", "replace") == text
    print("| Library |", " | ".join(f"{shape} ({total[shape]} files)" for shape in SHAPES), "|")
    for library in LIBRARIES:
        print(f"| {library} |", " | ".join(f"{right[library, shape] / total[shape]:.1%}" for shape in SHAPES), "|")


if __name__ == "__main__":
    main()

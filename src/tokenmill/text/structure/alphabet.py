"""Finds the characters that a regular expression cannot tell apart.

A mask is a walk over every token that the pattern allows, so one that allows most words walks most of the vocabulary at
every step. But to `( [a-z]+){3}` all words of one length are the same, and one token of each kind is enough.
"""

import re
from string import ascii_lowercase

from llguidance import LLMatcher, LLTokenizer

NEVER = 0xFE  # No UTF-8 text holds this byte, so it stands for those that a pattern has no use for.

_BYTES = LLTokenizer("byte")
_MAX_PATTERN_CHARS = 4096
_MAX_SETS = 64  # Each set is compiled on its own.
_MAX_LEAD_BYTES = 8  # Characters beyond ASCII are not merged, so the pattern must bar most scripts.
_CONTINUATION_BYTES = range(0x80, 0xC0)
_FLAT_CLASS = r"\[\^?+\]?+(?:\\.|[^\[\]\\])*+\]"
_CLASS = rf"\[\^?+\]?+(?:\\.|[^\[\]\\]|{_FLAT_CLASS})*+\]"
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x..|u.{4}|U.{8}|.)"
_ATOM = re.compile(f"{_CLASS}|{_ESCAPE}|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?(?!:|P?<\w+>)")  # Flags such as (?i) change what an atom matches, or where it ends.


def stand_ins(pattern: str) -> bytes | None:
    """Gives a table for `bytes.translate` after which the pattern, in Lark's spelling, matches just the same texts.

    It gives None if there is little to gain, or if the pattern has syntax that is not read here.
    """
    sets = _character_sets(pattern)
    if not any(members.issuperset(ascii_lowercase.encode()) for members in sets):
        return None
    lead_bytes = {byte for members in sets for byte in members if byte >= 0x80}
    if len(lead_bytes) > _MAX_LEAD_BYTES:
        return None
    firsts = {(False,) * len(sets): NEVER}
    table = [firsts.setdefault(tuple(byte in members for members in sets), byte) for byte in range(0x80)]
    kept = lead_bytes.union(_CONTINUATION_BYTES) if lead_bytes else ()
    return bytes(table + [byte if byte in kept else NEVER for byte in range(0x80, 0x100)])


def _character_sets(pattern: str) -> list[set[int]]:
    """Gives the bytes that each class, escape and literal can begin with. Operators count as literals."""
    if len(pattern) > _MAX_PATTERN_CHARS or _FLAGS.search(pattern):
        return []
    atoms = set(_ATOM.findall(pattern))
    literals = {atom for atom in atoms if len(atom) == 1}
    # A bracket that is left over opens classes that are nested deeper. A dot allows every script.
    if literals & {"[", "."} or len(atoms - literals) > _MAX_SETS:
        return []
    return [*map(_first_bytes, atoms - literals), *({literal.encode()[0]} for literal in literals)]


def _first_bytes(atom: str) -> set[int]:
    """llguidance is asked, so that no second reading of a class can differ from its own."""
    mask = int.from_bytes(LLMatcher(_BYTES, f"start: /{atom}/", log_level=0).compute_bitmask(), "little")
    return {byte for byte in range(0x100) if mask >> byte & 1}

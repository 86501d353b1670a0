"""Collects the rules of a grammar in llguidance's dialect of Lark.

Free text must be one terminal, and the lexer never backtracks. So text that ends at a marker is a lazy terminal which
includes the marker, unless that is a special token, which ends any terminal by itself.
"""

import json
from collections.abc import Iterable, Mapping

from tokenmill.text.controls import any_of
from tokenmill.text.structure.output_constraints import escaped

ANY = "(?s:.*)"
ANY_TEXT = f"/{ANY}/"
# Without this, each step works out all the text that is certain to come, which for `a{9999999}` would stall the engine.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Lark:
    """Each method gives an expression that other rules can use. Equal rules are written once."""

    def __init__(self, special_markers: Mapping[str, int]) -> None:
        self._special = special_markers
        self._markers = any_of(special_markers)
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0

    def source(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "rule") -> str:
        """Gives a name that `define` fills in later, so that a rule can refer to itself."""
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, *, lazy: bool = False) -> str:
        return self._named("rule", "[lazy]" if lazy else "", body.strip() or '""')

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(each.strip() or '""' for each in alternatives))

    def terminal(self, body: str, prefix: str = "TEXT") -> str:
        return self._named(prefix, "", body)

    def is_special(self, marker: str) -> bool:
        return marker in self._special

    def literal(self, text: str) -> str:
        """Matches a fixed text of the format, in which the spelling of a special token stands for that token."""
        parts = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def free_text(self, barred_starts: Iterable[str] = ()) -> str:
        spelt = [escaped(start) for start in barred_starts if not self._markers.search(start)]
        return self.terminal(f"{ANY_TEXT} & ~/({'|'.join(spelt)}){ANY}/" if spelt else ANY_TEXT)

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches the terminal `text` up to the first marker, and that marker."""
        if self.is_special(marker):
            return f"{text} {self.literal(marker)}"
        return self.rule(self.terminal(f"{text} & /{ANY}{escaped(marker)}/"), lazy=True)

    def _named(self, prefix: str, options: str, body: str) -> str:
        key = prefix + options, body
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]

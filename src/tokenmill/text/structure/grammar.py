"""Writes an answer format as a grammar, in llguidance's dialect of Lark.

Free text must be one terminal, and the lexer never backtracks. So text that ends at a marker is a lazy terminal which
includes the marker, unless that is a special token, which ends any terminal by itself.
"""

import json

from tokenmill.text.controls import any_of
from tokenmill.text.structure.answer_format import AnswerFormat, Thought
from tokenmill.text.structure.call_formats import MISTRAL_ID
from tokenmill.text.structure.output_constraints import escaped
from tokenmill.text.structure.tools import Toolset

# Otherwise each step works out all the text that is certain to come, which for `a{9999999}` would stall the engine.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY = "(?s:.*)"


def write_grammar(answer_format: AnswerFormat) -> str:
    return _Grammar(answer_format).text


class _Grammar:
    def __init__(self, answer_format: AnswerFormat) -> None:
        self._format = answer_format
        self._markers = any_of(answer_format.special_markers)
        self._rules: list[str] = []
        start = self._after_thought(answer_format.thought) if answer_format.thought else self._answer(())
        if answer_format.opens_with_word_mark:
            start = f'" " {start}'
        self.text = "\n".join([_OPTIONS, f"start: {start}", *self._rules])

    def _after_thought(self, thought: Thought) -> str:
        rest = f"{self._text_until(thought.closing, f'/{_ANY}/')} /\\n{{1,2}}/?"
        if thought.is_open:
            return f"{rest} {self._answer(())}"
        return f"({self._literal(thought.opening)} {rest})? {self._answer((thought.opening,))}"

    def _answer(self, barred_starts: tuple[str, ...]) -> str:
        output_constraint, tools, style = self._format.output_constraint, self._format.tools, self._format.style
        if not tools:
            assert output_constraint is not None
            return self._rule(output_constraint.rule)
        calls = self._calls(tools)
        only_calls = f"({' | '.join(map(self._literal, self._format.call_openings))}) {calls}"
        if tools.required:
            return self._rule(only_calls)
        if output_constraint:
            return self._rule(f"{self._rule(output_constraint.rule)} | {only_calls}")
        if not style.follows_text:
            return self._rule(f"{self._free_text((*barred_starts, *style.openings))} | {only_calls}")
        text = self._free_text(barred_starts)
        return self._rule(f"{text} | {self._text_until(style.openings[0], text)} {calls}")

    def _calls(self, tools: Toolset) -> str:
        style = self._format.style
        each = [f"{self._call_head(name)} {self._rule(rule)}" for name, rule in tools.rules.items()]
        id_field = f'/, "id": "{MISTRAL_ID}"/?' if style.has_id_field else ""
        call = self._rule(f"({' | '.join(each)}) {id_field} {self._literal(style.after_arguments)}")
        more = f"({self._literal(style.between)} {call})*" if tools.parallel else ""
        # A last newline is allowed, or a model that likes to write one would be committed to another call.
        return self._rule(f"{self._literal(style.lead)} {call} {more} {self._literal(style.closing)} /\\n/?")

    def _call_head(self, name: str) -> str:
        style = self._format.style
        if not style.id_marker:
            return self._literal(name + style.after_name)
        call_id = f"({self._literal(style.id_marker)} /{MISTRAL_ID}/)?"
        return f"{self._literal(name)} {call_id} {self._literal(style.after_name)}"

    def _free_text(self, barred_starts: tuple[str, ...]) -> str:
        spelt = [escaped(start) for start in barred_starts if not self._markers.search(start)]
        return self._terminal(f"/{_ANY}/ & ~/({'|'.join(spelt)}){_ANY}/" if spelt else f"/{_ANY}/")

    def _text_until(self, marker: str, text: str) -> str:
        if marker in self._format.special_markers:
            return f"{text} {self._literal(marker)}"
        return self._rule(self._terminal(f"{text} & /{_ANY}{escaped(marker)}/"), "[lazy]")

    def _literal(self, text: str) -> str:
        special = self._format.special_markers
        parts = filter(None, self._markers.split(text))
        return " ".join(f"<[{special[part]}]>" if part in special else json.dumps(part) for part in parts)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

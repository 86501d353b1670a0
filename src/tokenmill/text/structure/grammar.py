"""Writes an answer format as a grammar."""

from tokenmill.text.structure import harmony
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.argument_grammar import arguments_rule
from tokenmill.text.structure.call_formats import MISTRAL_ID
from tokenmill.text.structure.lark import Lark
from tokenmill.text.structure.reasoning import Reasoning
from tokenmill.text.structure.tools import Toolset

_AFTER_REASONING = r"/\n{1,2}/?"


def write_grammar(answer_format: AnswerFormat) -> str:
    return _Grammar(answer_format).source()


class _Grammar:
    def __init__(self, answer_format: AnswerFormat) -> None:
        self._format, self._call_format = answer_format, answer_format.call_format
        self._lark = Lark(answer_format.special_markers)
        self._calls = self._calls_of(answer_format.tools) if answer_format.tools else ""

    def source(self) -> str:
        if self._format.has_channels:
            start = self._harmony_messages()
        else:
            start = self._with_reasoning(self._format.reasoning) if self._format.reasoning else self._answer(())
        return self._lark.source(f'" " {start}' if self._format.opens_with_word_mark else start)

    def _with_reasoning(self, reasoning: Reasoning) -> str:
        lark = self._lark
        answer = f"{_AFTER_REASONING} {self._answer(())}"
        if reasoning.state == "closed":
            return answer
        endings = [f"{lark.text_until(reasoning.closing)} {answer}"]
        if opening := self._format.call_in_reasoning:
            endings.append(f"{lark.text_until(opening)} {self._calls}")
        if reasoning.state == "open":
            return lark.one_of(endings)
        opened = f"{lark.one_of(map(lark.literal, reasoning.openings))} {lark.one_of(endings)}"
        return lark.one_of([opened, self._answer(reasoning.openings)])

    def _answer(self, barred_starts: tuple[str, ...]) -> str:
        lark, constraint, tools = self._lark, self._format.output_constraint, self._format.tools
        if not tools:
            return lark.rule(constraint.rule) if constraint else lark.free_text(barred_starts)
        only_calls = f"{lark.one_of(map(lark.literal, self._format.call_openings))} {self._calls}"
        if tools.required:
            return lark.rule(only_calls)
        if constraint:
            return lark.one_of([lark.rule(constraint.rule), only_calls])
        if not self._call_format.follows_text:
            return lark.one_of([lark.free_text((*barred_starts, *self._call_format.openings)), only_calls])
        text = lark.free_text(barred_starts)
        return lark.one_of([text, f"{lark.text_until(self._call_format.openings[0], text)} {self._calls}"])

    def _harmony_messages(self) -> str:
        """Allows one message of reasoning, so that a model cannot get around its budget by starting another."""
        lark, constraint, tools = self._lark, self._format.output_constraint, self._format.tools
        body = f"{lark.text_until(harmony.END)} {lark.literal(harmony.NEXT_MESSAGE)}"
        last_messages = [self._calls] if tools else []
        remark = ""
        if not (tools and tools.required):
            if constraint:
                header = lark.one_of(map(lark.literal, (harmony.FINAL, harmony.FINAL_IN_JSON)))
                last_messages.append(f"{header} {lark.rule(constraint.rule)}")
            else:
                last_messages.append(f"{lark.literal(harmony.FINAL)} {lark.free_text()}")
                remark = f"({lark.literal(harmony.COMMENTARY)} {body})?" if tools else ""
        return f"({lark.literal(harmony.ANALYSIS)} {body})? {remark} {lark.one_of(last_messages)}"

    def _calls_of(self, tools: Toolset) -> str:
        """Matches what follows the opening of the calls or, in Harmony, a call's whole message."""
        lark, call_format = self._lark, self._call_format
        call = lark.one_of(
            f"{self._call_head(name)} {arguments_rule(lark, call_format.arguments, tool)}"
            for name, tool in tools.callable.items()
        )
        if self._format.has_channels:
            return call
        id_field = f'/, "id": "{MISTRAL_ID}"/?' if call_format.has_id_field else ""
        call = lark.rule(f"{call} {id_field} {lark.literal(call_format.after_arguments)}")
        more = f"({lark.literal(call_format.between)} {call})*" if tools.parallel else ""
        # A last newline is allowed, or a model that likes to write one would be committed to another call.
        return lark.rule(f"{lark.literal(call_format.lead)} {call} {more} {lark.literal(call_format.closing)} /\\n/?")

    def _call_head(self, name: str) -> str:
        lark, call_format = self._lark, self._call_format
        if self._format.has_channels:
            opening = lark.one_of(map(lark.literal, call_format.openings))
            channel_first = f"{opening} {lark.literal(name + call_format.after_name)}"
            channel = lark.one_of(map(lark.literal, harmony.AFTER_RECIPIENT))
            return lark.one_of([channel_first, f"{lark.literal(harmony.RECIPIENT + name)} {channel}"])
        if not call_format.id_marker:
            return lark.literal(name + call_format.after_name)
        call_id = f"({lark.literal(call_format.id_marker)} /{MISTRAL_ID}/)?"
        return f"{lark.literal(name)} {call_id} {lark.literal(call_format.after_name)}"

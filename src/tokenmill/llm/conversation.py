"""Turns a conversation, with its tools and its output constraint, into a prompt and the format of the answer."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError
from tokenmill.images.limits import check_images
from tokenmill.images.parts import text_of
from tokenmill.llm import prompts
from tokenmill.llm.checks import check_prompt_chars
from tokenmill.text import system_messages
from tokenmill.text.image_marks import ImageMarks
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.call_formats import GENERIC, call_format_of
from tokenmill.text.structure.history import for_template, tools_for_template
from tokenmill.text.structure.output_constraints import OutputConstraint
from tokenmill.text.structure.tools import Toolset
from tokenmill.types.image import ImageFile
from tokenmill.types.request import Constraint, Prompt
from tokenmill.types.sampling import SamplingParams

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

# A request's variables reach the template as plain data, and none of them may stand in for these.
_RESERVED_VARIABLES = {"messages", "tools", "raise_exception", "strftime_now"}


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Toolset | None = None
    output_constraint: OutputConstraint | None = None
    # The chat template reads these, such as enable_thinking.
    variables: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # If so, the answer goes on from the end of the last message.
    reasoning_budget: int | None = None  # The model may reason for this many tokens.

    def encode(self, model: "ServedModel") -> tuple[Prompt, AnswerFormat]:
        marks = ImageMarks()
        messages: Sequence[Mapping[str, Any]] = [marks.marked(message) for message in self.messages]
        self._check(model, messages)
        if marks.images:
            _check_images(model, marks.images)
        template = prompts.chat_template(model)
        shows_tools = call_format_of(template) is not GENERIC
        offered = {"tools": tools_for_template(self.tools, template)} if self.tools and shows_tools else {}
        if template and system_messages.has_later_ones(messages) and not model.tokenizer.shows_later_system_messages:
            messages = system_messages.folded(messages)
        messages = for_template(messages, self.tools, template)
        variables = {**self.variables, **offered}
        prompt = prompts.from_messages(model, messages, variables, continues=self.continues, marks=marks)
        return prompt, AnswerFormat.after_prompt(
            prompt.ids,
            model.tokenizer,
            template,
            output_constraint=self.output_constraint,
            tools=self.tools,
            reasoning_budget=self.reasoning_budget,
            begun=text_of(self.messages[-1].get("content")) if self.continues else None,
        )

    def _check(self, model: "ServedModel", messages: Sequence[Mapping[str, Any]]) -> None:
        if not isinstance(self.variables, Mapping):
            raise InvalidRequestError("chat_template_kwargs must be a dict.", param="chat_template_kwargs")
        if self.variables and (taken := self.variables.keys() & {*_RESERVED_VARIABLES, *model.tokenizer.named_tokens}):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}.", param="chat_template_kwargs")
        budget = self.reasoning_budget
        if budget is not None and (type(budget) is not int or budget < 0):
            message = "reasoning_budget_tokens must be a whole number, 0 or more."
            raise InvalidRequestError(message, param="reasoning_budget_tokens")
        is_constrained = self.output_constraint or (self.tools and self.tools.required)
        if self.continues and (is_constrained or self.messages[-1].get("tool_calls")):
            message = "continue_final_message continues plain text only, not a format or a tool call."
            raise InvalidRequestError(message, param="continue_final_message")
        texts = [str(value) for each in (*messages, self.variables) for value in each.values()]
        tools = json.dumps(self.tools.offered, ensure_ascii=False) if self.tools else ""
        check_prompt_chars(model.info, sum(map(len, texts)) + len(tools), "messages")


def _check_images(model: "ServedModel", images: Sequence[ImageFile]) -> None:
    name, param = model.info.name, images[0].name
    if model.images is None:
        why = "--max-image-tokens is 0" if model.settings.max_image_tokens == 0 else "it reads only text"
        message = f"{name} takes no images, because {why}. Leave out {param}, or choose a vision model."
        raise InvalidRequestError(message, param=param, code="unsupported_content")
    if model.settings.decoder_template:
        raise InvalidRequestError(f"{name} takes no images while --decoder-template shapes its prompts.", param=param)
    check_images(images)


def constraint_maker(
    model: "ServedModel", prompt: Prompt, answer_format: AnswerFormat, params: SamplingParams
) -> Callable[[], Constraint | None]:
    """Compiles the format's grammar, if it needs one. Each sequence then takes a constraint of its own."""
    if not answer_format.is_constrained:
        return lambda: None
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):
            message = (
                f"Tools, structured output and a reasoning budget decide when an answer ends, so leave {name} out."
            )
            raise InvalidRequestError(message, param=name)
    from tokenmill.text.structure.matcher import compile_grammar  # This loads llguidance.

    tokenizer = model.tokenizer
    begins_a_text = model.info.is_encoder_decoder and not any(tokenizer.pieces[token] for token in prompt.decoder_ids)
    if begins_a_text and (word := tokenizer.encode("a", add_special=False)):
        # Some tokenizers put a space before the first word, which is no part of the text. The grammar must allow it.
        has_word_mark = tokenizer.pieces[word[0]] != tokenizer.pieces.opening(word[0])
        answer_format = replace(answer_format, opens_with_word_mark=has_word_mark)
    return compile_grammar(answer_format, model.info.vocab_size)

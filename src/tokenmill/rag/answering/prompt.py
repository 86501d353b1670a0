"""Lays out instructions, passages and conversation, and knows how many passages the model has room for.

The order is: instructions, whole texts, hits, conversation. A follow-up question then only adds to the end, and
finds in the prefix cache everything up to the first passage that differs.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.errors import InvalidRequestError
from tokenmill.llm import prompts
from tokenmill.llm.checks import check_prompt_chars, max_prompt_chars, require_task
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.served import ServedModel
from tokenmill.rag.answering.question import DEFAULT_ANSWER_TOKENS, Question
from tokenmill.rag.results import Passage
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.request import Prompt

_INSTRUCTIONS = {
    # Told to cite, a small model copies the numbered passages instead of answering. The reply lists the sources.
    "generate": "Use these passages to answer the question that follows them. If they do not hold the answer, say so.",
    "summarize": "Write a summary of this text. Use only what it says.",
}
_NOTHING_FOUND = "A search of the documents found nothing on the question that follows. Say so, and do not guess."
_LEAD_IN = {"generate": "Question: ", "summarize": ""}


class PlainConversation(Conversation):
    """Is answered in plain text, with any reasoning left in. It also suits a model that has no chat template."""

    def encode(self, model: ServedModel) -> tuple[Prompt, AnswerFormat]:
        if model.tokenizer.has_chat_template or model.settings.decoder_template or model.info.is_encoder_decoder:
            prompt = prompts.from_messages(model, self.messages)
        else:
            text = "\n\n".join([*(message.get("content") or "" for message in self.messages), "Answer:"])
            prompt = Prompt(model.tokenizer.encode(text, parse_special=False))
        return prompt, prompts.plain_chat_format(model)


class PromptBuilder:
    def __init__(
        self, model: ServedModel, question: Question, max_tokens: int | None, conversation: Conversation | None = None
    ) -> None:
        """`conversation` supplies whatever else takes room in the prompt, such as tools. Its messages are not used."""
        info = model.info
        require_task(info, "generate")
        check_prompt_chars(info, sum(len(each.get("content") or "") for each in question.messages), "content")
        self.model = model
        self._question = question
        self._conversation = conversation or PlainConversation(question.messages)
        self.context = info.usable_context
        self.usual_answer_tokens = min(DEFAULT_ANSWER_TOKENS, self.context // 4)
        self.answer_tokens = max_tokens or self.usual_answer_tokens

    def conversation(self, passages: Sequence[Passage], *, found_nothing: bool = False) -> Conversation:
        """The passages go into the user's first message: a document must not speak with the system's authority."""
        question, messages = self._question, list(self._question.messages)
        if passages or found_nothing:
            first = next(index for index, message in enumerate(messages) if message["role"] == "user")
            paragraphs = [
                _NOTHING_FOUND if found_nothing else question.instructions or _INSTRUCTIONS[question.task],
                *map(self._quoted, sorted(numbered(passages), key=lambda passage: passage.number)),
                _LEAD_IN[question.task] + (messages[first].get("content") or ""),
            ]
            messages[first] = {**messages[first], "content": "\n\n".join(paragraphs)}
        return replace(self._conversation, messages=messages)

    def prompt(self, passages: Sequence[Passage]) -> Prompt:
        return self.conversation(passages).encode(self.model)[0]

    def room(self, passages: Sequence[Passage]) -> int:
        """Counts the tokens that are left beside the prompt and the answer. It is negative if they do not fit."""
        if sum(len(passage.text) for passage in passages) > max_prompt_chars(self.model.info):
            return -1
        try:
            prompt = self.prompt(passages)
        except InvalidRequestError as error:
            if passages and error.code == "context_length_exceeded":  # It is too long even to be tokenised.
                return -1
            raise
        # An encoder-decoder model's answer has a context of its own.
        answer_tokens = 0 if self.model.info.is_encoder_decoder else self.answer_tokens
        return self.context - answer_tokens - len(prompt.ids)

    def num_fitting(self, passages: Sequence[Passage]) -> int:
        """Counts how many of the leading passages fit."""
        if self.room(passages) >= 0:
            return len(passages)
        # The counts start at 1, so the index of the first that is too many is the largest that fits.
        return bisect_left(range(1, len(passages)), True, key=lambda count: self.room(passages[:count]) < 0)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        encode = self.model.tokenizer.encode
        return [len(encode(text, add_special=False, parse_special=False)) for text in texts]

    def no_room(self) -> InvalidRequestError:
        message = (
            f"The conversation takes {len(self.prompt([]).ids)} tokens and the answer {self.answer_tokens}, which "
            f"leaves no room for the sources in the model's context of {self.context} tokens. Shorten the question "
            "or the history, or lower chunk_size."
        )
        return InvalidRequestError(message, param="content", code="context_length_exceeded")

    def _quoted(self, passage: Passage) -> str:
        text = f"{passage.table_header}\n{passage.text}" if passage.table_header else passage.text
        return text if self._question.task == "summarize" else f"[{passage.number}] {text}"


def numbered(passages: Sequence[Passage]) -> list[Passage]:
    """Renumbers the passages without gaps, and keeps their order. Whole texts, which have no number, count first."""
    order = sorted(range(len(passages)), key=lambda index: passages[index].number)
    numbers = {index: number for number, index in enumerate(order, 1)}
    return [replace(passage, number=numbers[index]) for index, passage in enumerate(passages)]


def whole(document_id: str, text: str) -> Passage:
    return Passage(document_id=document_id, text=text, start=0, end=len(text))

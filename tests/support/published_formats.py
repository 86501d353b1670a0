"""Published chat templates with small vocabularies that have their markers, and ways to hold a conversation in them."""

import json
import re
from functools import cache
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from support.calling import model_with, outputs_of
from support.llama_cpp_samples import MODELS
from tokenmill.llm.conversation import Conversation
from tokenmill.text import Tokenizer as OurTokenizer
from tokenmill.text.structure.reader import AnswerReader, calls_in, text_of
from tokenmill.text.structure.tools import parse_tools

QUESTION = {"role": "user", "content": "Rain?"}
_CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
_TAG = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")
_UNWRITTEN = {  # The model writes these, although its template does not.
    "<|channel|>": ["<|constrain|>"],
    "List of tools": ["<|tool_call_start|>", "<|tool_call_end|>"],
}
_ENDS = ["<|call|>", "<|return|>", "<|tool_response>", "<turn|>", "<|observation|>", "<|im_end|>", "</s>"]


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list  # Each is a name and its arguments as JSON text.
    finish_reason: str

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def sent_back(self):
        """Gives the messages that a client adds to the conversation: the answer, and a result for each call."""
        calls = [{"id": f"c{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(self.calls)]
        turn = {"role": "assistant", "content": self.content or None, "reasoning_content": self.reasoning or None}
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Wet"} for call in calls]
        return [{**turn, "tool_calls": calls}, *results]


def source_of(name):
    return (MODELS / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(name, special="usual"):
    """Vocabularies differ in which markers are `special`: "usual" makes only those in bars so, or "all", or "none"."""
    source = source_of(name)
    controls = {
        *_CONTROL.findall(source),
        *(each for key, more in _UNWRITTEN.items() if key in source for each in more),
    }
    ends = [end for end in _ENDS if end in controls or end == "</s>"]
    markers = sorted({*controls, *_TAG.findall(source)}.difference(ends))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)  # Tokens span markers.
    backend.decoder = decoders.ByteLevel()
    corpus = ['a>\n1\n</parameter>\n<parameter=b>\n[{"a": "x", "b": 1}]\n</function>', "f(a='x', b=[1, 2]),b:{a:1}}"]
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(corpus, trainer)
    is_special = {"usual": controls.__contains__, "all": lambda _: True, "none": lambda _: False}[special]
    backend.add_tokens([AddedToken(each, special=each in ends or is_special(each)) for each in (*ends, *markers)])
    return OurTokenizer(backend, {"bos_token": "", "eos_token": "</s>"}, map(backend.token_to_id, ends), source)


def function(name, properties=None, required=(), *, strict=None, **keywords):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **keywords}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def encode(tokenizer, tools=(), messages=(QUESTION,), choice="auto", *, parallel=True, **options):
    """Gives the prompt's ids and the answer's format."""
    conversation = Conversation(messages, parse_tools(tools, choice, parallel=parallel), **options)
    prompt, answer_format = conversation.encode(model_with(tokenizer))
    return prompt.ids, answer_format


def read(answer_format, ids):
    reader = AnswerReader(answer_format)
    parts = [part for output in outputs_of(answer_format.tokenizer, ids) for part in reader.read(output)]
    calls = [(call.name, call.arguments) for call in calls_in(parts)]
    return Answer(text_of(parts, "reasoning"), text_of(parts, "content"), calls, reader.finish_reason)

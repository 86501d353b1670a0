"""Small tokenizers whose templates write tool calls as each family's models do, and ways to play such a model."""

import json
import random
from types import SimpleNamespace

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from support.telemetry import still_model
from tokenmill.config.settings import ModelSettings
from tokenmill.text import TextStream
from tokenmill.text import Tokenizer as OurTokenizer
from tokenmill.text.structure.matcher import compile_grammar
from tokenmill.types.request import Output

END = "<|end|>"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 24}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get"}}  # no parameters, and the start of the other's name

_FRAME = (
    "{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\nOPENING{% endif %}"
)
_OBJECT = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
_HERMES = "{{ '\n' if not loop.first }}<tool_call>\n" + _OBJECT.replace("KEY", "arguments") + "\n</tool_call>"
_LLAMA = "{{ raise_exception('one call, then ipython') if not loop.first }}" + _OBJECT.replace("KEY", "parameters")
_NINE = "{{ raise_exception('an id has 9 characters') if c.id | length != 9 }}"
_WITH_ID = _OBJECT.replace("KEY", "arguments").removesuffix("}") + ', "id": "{{ c.id }}"}'
_MISTRAL = _NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}" + _WITH_ID
_THINKING = "{# <think></think> #}{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# How the template writes a call, how it opens the answer, the special tokens, and the other added tokens.
FAMILIES = {
    "qwen": (_HERMES, _THINKING, [], _TAGS),
    "hermes with special tags": (_HERMES, _THINKING, _TAGS, []),
    "reasoning from the start": (_HERMES, "{# </think> #}<think>\n", [], []),
    "llama3": (_LLAMA, "", ["<|python_tag|>"], []),
    "mistral": (_MISTRAL + "{{ ']' if loop.last }}", "", ["[TOOL_CALLS]"], []),
    "mistral small": (
        _NINE + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        "",
        ["[TOOL_CALLS]", "[ARGS]"],
        [],
    ),
    "mistral with ids": (
        _NINE + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
        "",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        [],
    ),
    "generic": ("", "", [], []),
}


def calling_tokenizer(family):
    call, opening, special, added = FAMILIES[family]
    return small_tokenizer(_FRAME.replace("CALL", call).replace("OPENING", opening), ["<|turn|>", *special], added)


def small_tokenizer(template, special, added=(), end=END):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)  # tokens span markers
    backend.decoder = decoders.ByteLevel()
    corpus = [json.dumps(WEATHER), 'Hm.\n</think>\n\nSure.<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>']
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens([end, *special])
    backend.add_tokens([AddedToken(tag, special=False) for tag in added])
    return OurTokenizer(backend, {"bos_token": "", "eos_token": end}, chat_template=template)


def model_with(tokenizer):
    """Enough of a served model to build a prompt."""
    return SimpleNamespace(info=still_model().info, settings=ModelSettings(source="mill"), tokenizer=tokenizer)


def allowed_tokens(constraint, vocab_size):
    mask = np.empty(-(-vocab_size // 32), np.uint32)
    constraint.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def is_allowed(answer_format, ids):
    """Whether the masks let these tokens through, one after another."""
    constraint = compile_grammar(answer_format, answer_format.tokenizer.vocab_size)()
    for token in ids:
        if token not in allowed_tokens(constraint, answer_format.tokenizer.vocab_size):
            return False
        if token not in answer_format.tokenizer.end_ids:
            constraint.advance(token)
    return True


def check_rollback(answer_format, ids):
    """Takes a draft of three tokens and rolls it back before each token, which must leave the mask as it was."""
    size = answer_format.tokenizer.vocab_size
    constraint = compile_grammar(answer_format, size)()
    for position, token in enumerate(ids):
        before, draft = allowed_tokens(constraint, size).tolist(), ids[position : position + 3]
        for guess in draft:
            constraint.advance(guess)
            allowed_tokens(constraint, size)
        constraint.rollback(len(draft))
        assert allowed_tokens(constraint, size).tolist() == before
        constraint.advance(token)


def random_answer(constraint, tokenizer, seed, max_tokens=2000):
    """The ids of a model that takes any allowed token, and is keen to finish. The last is an end token."""
    chance, ids = random.Random(seed), []
    closers = [tokenizer.token_id(each) for each in ('"', "}", "]", "</think>")]
    while len(ids) < max_tokens:
        allowed = allowed_tokens(constraint, tokenizer.vocab_size)
        keen = [token for token in (*tokenizer.end_ids, *closers) if token is not None and token in allowed]
        ids.append(int(chance.choice(keen if keen and chance.random() < 0.3 else allowed)))
        if ids[-1] in tokenizer.end_ids:
            return ids
        constraint.advance(ids[-1])
    raise AssertionError(f"The answer did not end: {tokenizer.decode(ids)!r}")


def outputs_of(tokenizer, ids):
    """As the engine gives them. Without an end token, the answer ends at its length limit."""
    stream = TextStream(tokenizer, tokenizer.encode("Hi"))
    outputs = [Output(stream.push(token), (token,), (-1.0,)) for token in ids]
    reason = "stop" if ids[-1] in tokenizer.end_ids else "length"
    return [*outputs[:-1], Output(outputs[-1].text + stream.finish(), (ids[-1],), (-1.0,), finish_reason=reason)]

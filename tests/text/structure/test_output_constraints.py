"""Whatever tokens a model takes from the masks, its finished answer meets the output constraint."""

import json
import re
from itertools import pairwise

import jsonschema
import pytest

from support.calling import END, allowed_tokens, calling_tokenizer, is_allowed, random_answer
from support.gguf_files import write_gguf
from support.vocabularies import sentencepiece_model, tokenizer_of, write_files
from tokenmill.errors import InvalidRequestError
from tokenmill.text import TextStream
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.matcher import compile_grammar
from tokenmill.text.structure.output_constraints import (
    MAX_SCHEMA_BYTES,
    choice_constraint,
    json_constraint,
    regex_constraint,
)

ORDER = {
    "type": "object",
    "properties": {
        "žluť/🙂": {"type": "string", "minLength": 2, "maxLength": 5},
        "count": {"type": "integer", "minimum": -3, "maximum": 120},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["žluť/🙂", "count", "lines"],
    "additionalProperties": False,
    "$defs": {"line": {"anyOf": [{"enum": ['a "b"', None, 1.5]}, {"type": "boolean"}]}},
}
CHOICES = ["yes", "yes, sir", "", "a/b|c\\d\n(🙂)"]
PATTERN = r"^\d{2}/(é|[a-c]+)\n\w$"


@pytest.fixture(scope="module", params=["gguf", "sentencepiece"])
def tokenizer(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    if request.param == "gguf":
        return tokenizer_of(write_gguf(tiny_model, folder / "tiny.gguf", "F16"))
    return tokenizer_of(write_files(folder, {"tokenizer.model": sentencepiece_model("bpe")}))


@pytest.fixture(scope="module")
def small():
    return calling_tokenizer("generic")


def random_texts(tokenizer, output_constraint, count):
    new_constraint = compile_grammar(AnswerFormat(tokenizer, output_constraint), tokenizer.vocab_size)
    for seed in range(count):
        stream = TextStream(tokenizer, tokenizer.encode("Hi"))
        yield "".join(map(stream.push, random_answer(new_constraint(), tokenizer, seed))) + stream.finish()


def test_a_finished_answer_validates(tokenizer):
    texts = set(random_texts(tokenizer, json_constraint(ORDER, "p"), 8))
    assert len(texts) == 8
    for text in texts:
        jsonschema.validate(json.loads(text), ORDER)


def test_a_finished_answer_matches_its_pattern(tokenizer):
    assert all(
        re.fullmatch(PATTERN, text, re.ASCII) for text in random_texts(tokenizer, regex_constraint(PATTERN, "p"), 20)
    )


def test_every_choice_can_be_made_and_no_other(tokenizer):
    assert set(random_texts(tokenizer, choice_constraint(CHOICES, "p"), 60)) == set(CHOICES)


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ('{"a":[1,2]}', True),
        ('{"a": [1, 2]}', True),
        (json.dumps({"a": [{"b": 1}]}, indent=4), True),
        ('{"a":  1}', False),
        ("{\n\n}", False),
        ("{\n" + " " * 33 + "}", False),
        (" {}", False),
        ("{}\n\n", False),
        ('{"a": "open', False),
        ('{"a": 1', False),
        ("[]", False),
    ],
)
def test_whitespace_is_bounded_and_an_open_value_cannot_end(small, text, allowed):
    unbounded = {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}  # the request has no say in it
    assert is_allowed(AnswerFormat(small, json_constraint(unbounded, "p")), small.encode(text + END)) == allowed


def test_a_rollback_restores_the_mask_even_from_the_end(small):
    constraint = compile_grammar(AnswerFormat(small, json_constraint({"type": "object"}, "p")), small.vocab_size)()
    masks = []
    for token in small.encode('{"city": [1, "ž"]}'):
        masks.append(allowed_tokens(constraint, small.vocab_size).tolist())
        constraint.advance(token)
    assert allowed_tokens(constraint, small.vocab_size).tolist() == [small.eos_id]
    for later, earlier in pairwise(range(len(masks), -1, -2)):
        constraint.rollback(later - earlier)
        assert allowed_tokens(constraint, small.vocab_size).tolist() == masks[earlier]


def test_text_that_the_vocabulary_cannot_spell_is_an_error_and_never_an_end(tmp_path):
    letters_only = tokenizer_of(write_files(tmp_path, {"spiece.model": sentencepiece_model("unigram")}, "t5"))
    new_constraint = compile_grammar(
        AnswerFormat(letters_only, regex_constraint("the ž", "regex")), letters_only.vocab_size
    )
    with pytest.raises(InvalidRequestError, match="vocabulary can spell"):
        random_answer(new_constraint(), letters_only, 0)


_CHAIN = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(7000)} | {"7000": {}}


@pytest.mark.parametrize(
    ("make", "given", "reason"),
    [
        (json_constraint, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (json_constraint, {"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        (json_constraint, {"$ref": "#/missing"}, "does not exist"),
        (json_constraint, {"$ref": "#/$defs/0", "$defs": _CHAIN}, "too complex"),  # would overflow llguidance's stack
        (json_constraint, {"description": "x" * MAX_SCHEMA_BYTES}, "the limit is"),
        (json_constraint, {"const": float("nan")}, "cannot be written as JSON"),
        (json_constraint, [], "as an object"),
        (regex_constraint, "(a", "unclosed group"),
        (regex_constraint, "a\\", "backslash"),
        (regex_constraint, "a(?=b)", "look-around"),
        (choice_constraint, [], "one or more"),
        (choice_constraint, ["\ud800"], "cannot be written as JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(small, make, given, reason):
    with pytest.raises(InvalidRequestError, match=reason) as refusal:
        compile_grammar(AnswerFormat(small, make(given, "field")), small.vocab_size)
    assert refusal.value.param == "field"

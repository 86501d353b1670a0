"""Arguments that are not written as JSON: the grammar allows what the schema does, and each value keeps its type."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.calling import allowed_tokens, is_allowed
from support.llama_cpp_samples import require_samples
from support.published_formats import QUESTION, encode, function, read, tokenizer_for
from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure.matcher import compile_grammar
from tokenmill.text.structure.string_formats import BUILT_IN

QWEN, GLM, GEMMA, LFM2 = "Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "LFM2-8B-A1B"
VOCABULARIES = [(QWEN, "usual"), (GLM, "usual"), (GLM, "all"), (GEMMA, "usual"), (GEMMA, "none"), (LFM2, "usual")]
every_format = pytest.mark.parametrize("vocabulary", VOCABULARIES, ids=lambda each: "-".join(each))
NOT_THINKING = {"enable_thinking": False}
STRING, DIGIT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
SHORT = {"type": "string", "maxLength": 3}


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Pets(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[bool, Literal[1, 12, "1x"]]
    name: Annotated[str, pydantic.Field(max_length=5)] | None = None
    counts: dict[Annotated[str, pydantic.Field(max_length=2)], Literal[0, 1]] = {}


def one(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


SCHEMAS = {
    "pydantic": Pets.model_json_schema(),
    "strings": {
        "properties": {
            "b": {"type": "string", "minLength": 2, "maxLength": 4},
            "A": {"type": "string", "pattern": "^[a-c]+$|^x.$"},
            "ab": {"enum": ["", "it's", 'a"b', "1"]},
        },
        "required": ["A"],
    },
    "unions": one({"anyOf": [SHORT, DIGIT, {"type": "array", "items": DIGIT}, {"type": ["null", "boolean"]}]}),
    "arrays": {
        "properties": {
            "a": {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3},
            "b": {"type": "array", "prefixItems": [DIGIT, SHORT], "items": {"type": "boolean"}, "minItems": 1},
            "c": {"type": "array", "maxItems": 0},
            "d": {"const": {"x": [1, None]}},
            "e": False,
        }
    },
    "combined": {
        "allOf": [one({"type": "number", "minimum": 0}), one({"type": "integer", "maximum": 5})],
        "anyOf": [{"properties": {"b": DIGIT}, "required": ["b"]}, {"properties": {"c": DIGIT}, "required": ["c"]}],
    },
    "look-alikes": {"properties": {name: {"enum": [1, "1x", "3", None, "None", "a"]} for name in "ab"}},
    "others": {"properties": {"a": SHORT}, "additionalProperties": DIGIT},
}


def setup_module():
    require_samples()


def tool_with(parameters, strict=None):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}


def format_for(vocabulary, tool):
    return encode(tokenizer_for(*vocabulary), [tool], choice="required", parallel=False, variables=NOT_THINKING)[1]


def ids_of(answer_format, arguments):
    return answer_format.tokenizer.encode(answer_format.call_format.write([("f", arguments)]) + "</s>")


def random_calls(answer_format, count):
    """Plays a model that takes any allowed token, and that is keen to close what is open."""
    tokenizer = answer_format.tokenizer
    new_constraint = compile_grammar(answer_format, tokenizer.vocab_size)
    closers = [
        tokenizer.encode(text) for text in ("\n</parameter>", "</arg_value>", '<|"|>', "</", *"\"'}]):=>", "</s>")
    ]
    for seed in range(count):
        chance, constraint, ids, plan = random.Random(seed), new_constraint(), [], []
        while not (ids and ids[-1] in tokenizer.end_ids):
            assert len(ids) < 3000, tokenizer.decode(ids)
            allowed = allowed_tokens(constraint, tokenizer.vocab_size).tolist()
            if not (plan and plan[0] in allowed):
                keen = [closer for closer in closers if closer[0] in allowed]
                plan = list(chance.choice(keen)) if keen and chance.random() < 0.3 else [chance.choice(allowed)]
            ids.append(plan.pop(0))
            if ids[-1] not in tokenizer.end_ids:
                constraint.advance(ids[-1])
        yield ids


@every_format
@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_the_grammar_allows_satisfies_the_schema(vocabulary, name):
    answer_format, seen = format_for(vocabulary, tool_with(SCHEMAS[name], strict=True)), set()
    for ids in random_calls(answer_format, 20):
        answer = read(answer_format, ids)
        [(_, arguments)] = answer.parsed_calls
        jsonschema.validate(arguments, SCHEMAS[name])
        assert (answer.content, answer.finish_reason) == ("", "tool_calls")
        seen.add(answer.calls[0])
    assert len(seen) > 3


@pytest.mark.parametrize("name", [QWEN, GLM, GEMMA, "openai-gpt-oss-120b"])
def test_whatever_the_grammar_allows_is_found_again_in_the_next_prompt(name):
    """Numbers with a fraction, escapes and null are left out, since each has several spellings."""
    word = {"type": "string", "pattern": "^[a-z ž]{0,4}$"}
    inner = {"type": "object", "properties": {"y": word, "X": {"type": "boolean"}}, "additionalProperties": False}
    tools = [function("f", {"b": word, "A": DIGIT, "c": {"type": "boolean"}, "d": {"type": "array", "items": inner}})]
    tokenizer, options = tokenizer_for(name), {"choice": "required", "variables": NOT_THINKING}
    prompt, answer_format = encode(tokenizer, tools, **options)
    opening, compared = answer_format.call_format.openings[0], 0
    for ids in random_calls(answer_format, 40):
        written = tokenizer.decode(ids[:-1], keep_special=True).removesuffix("\n")
        if written.startswith(opening) and "\\" not in written and "-0" not in written:
            following, _ = encode(tokenizer, tools, [QUESTION, *read(answer_format, ids).sent_back()], **options)
            cached = tokenizer.decode(prompt, keep_special=True) + written
            assert tokenizer.decode(following, keep_special=True)[: len(cached)] == cached
            compared += 1
    assert compared > 2


_PIECES = [
    "\n",
    " ",
    '"',
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "[",
    ",",
    ":",
    ")",
    "<",
    "</parameter>",
    "ž🙂",
    "1",
    "true",
    "\t",
]
texts = st.lists(st.sampled_from(_PIECES), max_size=5).map("".join).filter(lambda text: "\n</parameter>" not in text)
numbers = st.integers(-(10**20), 10**20) | st.floats(-1e9, 1e9).map(lambda number: round(number, 3))
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "B", "a b", "ž"]), inner),
    max_leaves=6,
)
TYPED = function(
    "f", {"text": STRING, "number": {"type": "number"}, "list": {"type": "array"}, "map": {"type": "object"}}
)


@every_format
@settings(max_examples=30)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "number": numbers,
            "text": texts,
            "map": st.fixed_dictionaries({"k": values}),
            "list": st.lists(values, max_size=2),
        },
    )
)
def test_any_valid_arguments_are_allowed_and_read_back(vocabulary, arguments):
    answer_format = format_for(vocabulary, TYPED)
    ids = ids_of(answer_format, arguments)
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids).parsed_calls == [("f", arguments)]


@pytest.mark.parametrize("name", [QWEN, GLM])
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "12", "12"),
        (STRING, "null", "null"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "\n  indented\n", "\n  indented\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "12 Main St", "12 Main St"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/count"}, "7", 7),
        ({}, "[1, 2]", [1, 2]),
        ({}, "[draft] Hello", "[draft] Hello"),
        ({}, "-Infinity", "-Infinity"),
        ({"type": "array"}, '["</arg_value>"]', ["</arg_value>"]),
    ],
)
def test_the_schema_gives_a_value_without_quotes_its_type(name, schema, text, expected):
    answer_format = format_for([name], function("f", {"a": schema}, **{"$defs": {"count": DIGIT}}))
    ids = ids_of(answer_format, {"a": text})
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids).parsed_calls == [("f", {"a": expected})]


@every_format
@pytest.mark.parametrize("size", [3, 70])
def test_arguments_come_once_each_and_in_any_order_unless_there_are_very_many(vocabulary, size):
    answer_format = format_for(vocabulary, function("f", {f"p{i:02}": DIGIT for i in range(size)}, ["p01"]))
    write, tokenizer = answer_format.call_format.write, answer_format.tokenizer

    def allows(first, second):
        text = write([("f", {"@1": 1, "@2": 2})]).replace("@1", first).replace("@2", second)
        return is_allowed(answer_format, tokenizer.encode(f"{text}</s>"))

    assert allows("p01", "p02")
    assert allows("p02", "p01") == (size == 3 and vocabulary[0] != GEMMA)  # Gemma's template sorts them.
    assert not allows("p01", "p01")
    assert not allows("p00", "p02")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_format_allows_no_more_than_it_does_in_json(name):
    tool = tool_with(one({"type": "string", "format": name}), strict=True)
    answer_format, in_json = format_for([GEMMA], tool), format_for(["openai-gpt-oss-120b"], tool)
    for ids in random_calls(answer_format, 6):
        [(_, arguments)] = read(answer_format, ids).parsed_calls
        assert is_allowed(in_json, ids_of(in_json, arguments)), arguments


@every_format
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "array"}, {"type": "array", "maxItems": 1}]}, "oneOf"),
        ({"type": "array", "items": {"type": "string", "pattern": "("}}, "cannot be enforced"),
        ({"type": "array", "minItems": 2, "maxItems": 1}, "no arguments"),
        ({"$ref": "#/properties/a"}, "without end"),
        ({"allOf": [{"anyOf": [{"type": "array"}, {"title": "Any"}]}] * 40}, "too many alternatives"),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(vocabulary, schema, reason):
    parameters = {"properties": {"a": schema, "b": STRING}, "required": ["a"]}
    answer_format, arguments = format_for(vocabulary, tool_with(parameters)), {"a": ["x"], "b": "{"}
    assert is_allowed(answer_format, ids_of(answer_format, arguments))
    assert read(answer_format, ids_of(answer_format, arguments)).parsed_calls == [("f", arguments)]
    with pytest.raises(InvalidRequestError, match=f"The tool f is strict.*{reason}"):
        compile_grammar(format_for(vocabulary, tool_with(parameters, strict=True)), answer_format.tokenizer.vocab_size)


@pytest.mark.parametrize("name", [QWEN, LFM2])
def test_no_schema_makes_a_lenient_tool_fail(name):
    chance = random.Random(name)
    keywords = ["type", "properties", "required", "items", "prefixItems", "anyOf", "allOf", "enum", "const", "$ref"]
    keywords += ["additionalProperties", "minItems", "maxItems", "minLength", "minimum", "a"]
    leaves = [None, True, False, 0, 2, -1, 1.5, "", "a", "string", "array", "object", "integer", "#/properties/a"]

    def anything(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(leaves)
        if chance.random() < 0.3:
            return [anything(depth - 1) for _ in range(chance.randint(0, 2))]
        return {chance.choice(keywords): anything(depth - 1) for _ in range(chance.randint(0, 3))}

    for _ in range(80):
        answer_format = format_for([name], tool_with(one(anything(3))))
        [ids] = random_calls(answer_format, 1)
        assert isinstance(json.loads(read(answer_format, ids).calls[0][1]), dict)

"""Schemas as pydantic and zod write them. The library that wrote a schema judges the answers."""

import json
import re
from enum import StrEnum
from fractions import Fraction
from ipaddress import IPv4Interface, IPv6Interface
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from support.calling import END, calling_tokenizer, is_allowed, model_with, random_answer
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.conversation import Conversation
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.matcher import compile_grammar
from tokenmill.text.structure.output_constraints import json_constraint
from tokenmill.text.structure.tools import parse_tools

TOKENIZER = calling_tokenizer("generic")
Colour = StrEnum("Colour", ["red", "blue"])
Digit = Literal[1, 2]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def answers(schema, count=6):
    new_constraint = compile_grammar(AnswerFormat(TOKENIZER, json_constraint(schema, "p")), TOKENIZER.vocab_size)
    return [TOKENIZER.decode(random_answer(new_constraint(), TOKENIZER, seed)) for seed in range(count)]


@pytest.mark.parametrize(
    "kind",
    [
        *(Path, Fraction, IPv4Interface, IPv6Interface, pydantic.SecretStr, pydantic.UUID4, pydantic.UUID7),
        *(pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
        *(dict[key, Digit] for key in (Colour, Literal["a", "b"], pydantic.UUID4)),
        dict[Annotated[str, pydantic.Field(max_length=3)], Digit],
    ],
    ids=lambda kind: str(kind)[:60],
)
def test_pydantic_accepts_every_answer(kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = answers(adapter.json_schema())
    assert len(set(texts)) > 1
    for text in texts:
        adapter.validate_json(text)


def string(string_format, pattern):
    return {"type": "string", "format": string_format, "pattern": pattern}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        {"type": "object", "propertyNames": {"pattern": "^a[0-9]$"}, "additionalProperties": DIGIT},
        {"anyOf": [{"not": {}}, DIGIT, {"type": "string", "pattern": "^(?!0)[0-9]$"}]},
        {"type": "array", "items": DIGIT, "uniqueItems": False},
        {"type": "object", "properties": {"format": DIGIT, "propertyNames": {"const": {"format": "x"}}}},
        string("nanoid", "^[a-zA-Z0-9_-]{21}$"),
        string(
            "email", r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
        ),
        string("hostname", r"^(?=.{1,253}\.?$)[a-zA-Z0-9][-a-zA-Z0-9.]*$"),
        string("duration", r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)?)$"),
        *(
            {
                "type": "object",
                "properties": {"rating": DIGIT, "ratings": DIGIT},
                "required": ["rating"],
                "additionalProperties": False,
                "patternProperties": {pattern: {"type": "integer", "minimum": 7, "maximum": 20}},
            }
            for pattern in ("^rating$", "^ratings?$", "^(rating|other)$")
        ),
    ],
    ids=lambda schema: re.sub(r"\W+", "-", json.dumps(schema))[-50:],
)
def test_jsonschema_accepts_every_answer(schema):
    for text in answers(schema, 12):
        jsonschema.validate(json.loads(text), schema)


def optional(count):
    return {"type": "object", "properties": {f"p{index}": DIGIT for index in range(count)}}


def test_a_thousand_optional_properties_work_and_more_meet_a_stated_limit():
    answer_format = AnswerFormat(TOKENIZER, json_constraint(optional(1000), "p"))
    assert is_allowed(answer_format, TOKENIZER.encode('{"p3": 1, "p999": 2}' + END))
    with pytest.raises(InvalidRequestError, match="1001 optional properties, and the limit is 1000"):
        json_constraint(optional(1001), "p")


def one_property(schema):
    return {"type": "object", "properties": {"to": schema}, "required": ["to"]}


@pytest.mark.parametrize(
    "parameters",
    [
        one_property({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}),
        one_property({"type": "string", "pattern": "(unclosed"}),
        one_property({"$ref": "#/$defs/Missing"}),
        one_property({"type": "text"}),
        one_property({"type": "integer", "minimum": 5, "maximum": 2}),
        optional(1001),
    ],
    ids=["look-ahead", "bad pattern", "missing reference", "unknown type", "unsatisfiable", "too many"],
)
def test_a_tool_that_cannot_be_enforced_fails_only_if_it_is_strict(parameters):
    def answer_format(**strictness):
        functions = [{"name": "ok", "parameters": one_property(DIGIT)}, {"name": "act", "parameters": parameters}]
        tools = [{"type": "function", "function": function | strictness} for function in functions]
        return AnswerFormat(TOKENIZER, tools=parse_tools(tools, "required"))

    def may_call(name, arguments):
        call = f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        return is_allowed(answer_format(), TOKENIZER.encode(call + END))

    assert (may_call("act", '{"to": "a"}'), may_call("act", "[]")) == (True, False)
    assert (may_call("ok", '{"to": 1}'), may_call("ok", '{"to": "a"}')) == (True, False)
    with pytest.raises(InvalidRequestError, match="The tool act") as refusal:
        compile_grammar(answer_format(strict=True), TOKENIZER.vocab_size)
    assert refusal.value.param == "tools[1]"


@pytest.mark.parametrize("family", ["generic", "qwen"])
def test_results_stand_in_the_order_of_their_calls(family):
    calls = [{"id": name, "function": {"name": "stock", "arguments": "{}"}} for name in "ab"]
    asked = [{"role": "user", "content": "Stock?"}, {"role": "assistant", "tool_calls": calls}]
    results = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in "ab"]
    model = model_with(calling_tokenizer(family))
    in_order, swapped = (Conversation(asked + each).encode(model)[0].ids for each in (results, results[::-1]))
    assert swapped == in_order
    assert re.findall("result .", model.tokenizer.decode(swapped)) == ["result a", "result b"]

"""Tool calls and reasoning on the wire, as the official client reads them, from a model that the test plays."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from support.calling import CLOCK, END, WEATHER, allowed_tokens, calling_tokenizer, outputs_of
from support.scripted import scripted_server
from support.server import events
from tokenmill.errors import EngineError
from tokenmill.types.request import Output
from tokenmill.types.timeline import now

RAIN = [{"role": "user", "content": "Rain?"}]
CHAT = {"model": "mill", "messages": RAIN, "tools": [WEATHER, CLOCK]}
RESPONSE = {"model": "mill", "input": "Rain?", "tools": [{"type": "function", **t["function"]} for t in CHAT["tools"]]}
ANSWER = (
    "<think>\nTwo things.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Brně"}}\n'
    '</tool_call>\n<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
)
CALLS = [("get_weather", '{"city": "Brně"}'), ("get", "{}")]
CUT_SHORT = ANSWER[: ANSWER.index("rně")]
_EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        server.model.tokenizer = calling_tokenizer("qwen")
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


def play(server, ask, text, last=None):
    """What `ask` returns when the model writes `text`, and the prompt. `last` replaces the final output."""
    tokenizer = server.model.tokenizer
    outputs = outputs_of(tokenizer, tokenizer.encode(text))
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask)
        request = server.model.next_request()
        for output in (*outputs[:-1], last or outputs[-1]):
            request.timeline.tokens.append(now())
            request.on_output(output)
        return reply.result(), tokenizer.decode(request.prompt_ids, keep_special=True)


def streamed(client, **fields):
    with client.responses.stream(**fields) as stream:
        return list(stream), stream.get_final_response()


def test_a_whole_reply_keeps_reasoning_text_and_calls_apart_and_is_valid_history(server, client):
    (choice,) = play(server, lambda: client.chat.completions.create(**CHAT), ANSWER + END)[0].choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (
        "Two things.",
        "One moment.",
        "tool_calls",
    )
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS

    history = [
        *RAIN,
        message,
        *({"role": "tool", "tool_call_id": call.id, "content": "Wet"} for call in message.tool_calls),
    ]
    _, prompt = play(server, lambda: client.chat.completions.create(**CHAT | {"messages": history}), END)
    assert ANSWER[ANSWER.index("<tool_call>") :] in prompt


@pytest.mark.parametrize(
    ("text", "calls", "reason"),
    [(ANSWER + END, CALLS, "tool_calls"), (CUT_SHORT, [("get_weather", '{"city": "B')], "length")],
)
def test_streamed_calls_each_have_an_index_and_an_id(server, text, calls, reason):
    reply, _ = play(server, lambda: server.post("/v1/chat/completions", CHAT | {"stream": True}), text)
    chunks = [ChatCompletionChunk.model_validate(event) for event in events(reply.text)]
    choices = [chunk.choices[0] for chunk in chunks]
    assert len({chunk.id for chunk in chunks}) == 1
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(choices) - 1), reason]
    assert "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices) == "Two things."
    assert "".join(choice.delta.content or "" for choice in choices) == "One moment."

    pieces = [call for choice in choices for call in choice.delta.tool_calls or ()]
    heads = [piece for piece in pieces if piece.id]
    assert len({head.id for head in heads}) == len(calls) < len(pieces)
    for index, (head, (name, arguments)) in enumerate(zip(heads, calls, strict=True)):
        assert (head.index, head.type, head.function.name) == (index, "function", name)
        assert "".join(piece.function.arguments for piece in pieces if piece.index == index) == arguments


def test_with_tool_choice_none_the_model_hears_of_no_tools(server, client):
    reply, prompt = play(
        server, lambda: client.chat.completions.create(**CHAT, tool_choice="none"), "<tool_call>" + END
    )
    assert "get_weather" not in prompt
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == ("<tool_call>", None)


def test_a_structure_that_a_stop_string_cuts_short_is_not_called_finished(server, client):
    fields = {"model": "mill", "messages": RAIN, "response_format": {"type": "json_object"}, "stop": "1"}
    reply, _ = play(
        server, lambda: client.chat.completions.create(**fields), '{"a":1', Output("", (5,), finish_reason="stop")
    )
    assert reply.choices[0].finish_reason == "length"


def test_reasoning_can_be_turned_off(server, client):
    _, prompt = play(server, lambda: client.chat.completions.create(**CHAT, reasoning_effort="none"), END)
    assert prompt.endswith("</think>\n\n")


def test_a_response_is_the_same_whole_and_streamed_and_is_valid_input(server, client):
    whole, prompt = play(server, lambda: client.responses.create(**RESPONSE, instructions="Be brief."), ANSWER + END)
    (_, final), _ = play(server, lambda: streamed(client, **RESPONSE), ANSWER + END)
    assert prompt.endswith("system\nBe brief.<|end|><|turn|>user\nRain?<|end|><|turn|>assistant\n")
    for response in (whole, final):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == (
            "completed",
            "Two things.",
            "One moment.",
        )
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.usage.output_tokens_details.reasoning_tokens == len(
            server.model.tokenizer.encode(ANSWER.partition("\n\n")[0])
        )

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet"} for call in whole.output[2:]]
    _, prompt = play(
        server, lambda: client.responses.create(**RESPONSE | {"input": [*RAIN, *whole.output, *results]}), END
    )
    assert f"assistant\nOne moment.{ANSWER[ANSWER.index('<tool_call>') :]}<|end|><|turn|>tool\nWet" in prompt


@pytest.mark.parametrize(
    ("text", "status"), [(ANSWER + END, "completed"), (CUT_SHORT, "incomplete"), (END, "completed")]
)
def test_each_event_of_a_response_has_the_published_shape(server, text, status):
    reply, _ = play(server, lambda: server.post("/v1/responses", RESPONSE | {"stream": True}), text)
    frames = [frame.split("\n") for frame in reply.text.removesuffix("\n\n").split("\n\n")]
    found = [_EVENT.validate_python(json.loads(data.removeprefix("data: "))) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in found]
    assert [event.sequence_number for event in found] == list(range(len(found)))
    assert (found[0].type, found[-1].type) == ("response.created", f"response.{status}")

    response = found[-1].response
    assert [event.item for event in found if event.type == "response.output_item.done"] == response.output
    assert (response.output[-1].status, bool(response.incomplete_details)) == (status, status == "incomplete")
    for item in response.output:
        deltas = [event.delta for event in found if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_a_response_that_fails_in_mid_stream_makes_the_client_raise(server, client):
    failure = Output(finish_reason="error", error=EngineError("The logits are not finite."))
    with pytest.raises(openai.APIError, match="not finite"):
        play(server, lambda: streamed(client, **RESPONSE), "Some text", failure)


@pytest.mark.parametrize(
    ("route", "fields", "is_closed"),
    [
        ("chat/completions", {"messages": RAIN, "reasoning_budget_tokens": 0}, True),
        ("chat/completions", {"messages": RAIN, "thinking_token_budget": 0}, True),
        ("responses", {"input": "Rain?", "reasoning_budget_tokens": 0}, True),
        ("chat/completions", {"messages": RAIN, "reasoning_budget_tokens": 9}, False),
        ("chat/completions", {**CHAT, "reasoning_budget_tokens": -1}, False),
    ],
)
def test_a_budget_for_reasoning_reaches_the_engine(server, route, fields, is_closed):
    tokenizer = server.model.tokenizer
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, f"/v1/{route}", {"model": "mill", **fields})
        request = server.model.next_request()
        request.constraint.advance(tokenizer.token_id("<think>"))
        allowed = allowed_tokens(request.constraint, server.model.info.vocab_size)
        request.timeline.tokens.append(now())
        request.on_output(*outputs_of(tokenizer, [tokenizer.eos_id]))
        assert reply.result().status_code == 200
    assert (len(allowed) == 1) == is_closed

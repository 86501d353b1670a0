"""The Messages API, through Anthropic's own client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from support.calling import calling_tokenizer
from support.scripted import say, scripted_server
from support.server import read_until
from support.steered import NAME, after_thinking, call
from tokenmill.config.settings import ServerSettings
from tokenmill.errors import EngineError
from tokenmill.types.request import Output
from tokenmill.types.timeline import now

RAIN = [{"role": "user", "content": "Rain?"}]
ASK = {"model": NAME, "max_tokens": 300, "messages": RAIN}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
THINKING = {"thinking": {"type": "adaptive"}}
TWO_CALLS = after_thinking("Two things.", f"One moment.\n\n{call('weather', city='Brně')}\n{call('clock')}")


@pytest.fixture(scope="module")
def client(steered):
    with steered.anthropic() as client:
        yield client


def streamed(client, **fields):
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


def whole(client, **fields):
    return client.messages.create(**fields)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_thinking_text_and_calls_come_as_blocks_and_go_back_as_they_were_written(steered, client, ask):
    steered.will_say(TWO_CALLS, after_thinking("Done.", "Wet."))
    reply = ask(client, **ASK, **THINKING, tools=[WEATHER, CLOCK])
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Two things.", "One moment.", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("weather", {"city": "Brně"}), ("clock", {})]

    first_prompt = steered.prompt
    results = [
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No clock", "is_error": True},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Wet"}]},
    ]
    history = [*RAIN, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    second = ask(client, **ASK | {"messages": history}, **THINKING, tools=[WEATHER, CLOCK])
    assert steered.prompt.startswith(first_prompt + TWO_CALLS)
    assert steered.prompt.index("Wet") < steered.prompt.index("Error: No clock")
    usage = second.usage
    assert usage.cache_read_input_tokens > len(steered.prompts[-2])
    assert usage.input_tokens + usage.cache_read_input_tokens == len(steered.prompts[-1])
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Wet.")


def test_each_event_has_the_published_shape(steered):
    steered.will_say(TWO_CALLS)
    reply = steered.post("/v1/messages", {**ASK, **THINKING, "tools": [WEATHER, CLOCK], "stream": True})
    frames = [frame.split("\n") for frame in reply.text.removesuffix("\n\n").split("\n\n")]
    found = [TypeAdapter(RawMessageStreamEvent).validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in found]
    order = "".join(f"{event.type.rpartition('_')[2]}{getattr(event, 'index', '')} " for event in found)
    blocks = "".join(f"start{index} (delta{index} )+stop{index} " for index in range(4))
    assert re.fullmatch(f"start {blocks}delta stop ", order)


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({"stop_sequences": ["x", "two,"]}, "One, ", "stop_sequence", "two,"),
        ({"max_tokens": 2}, "One,", "max_tokens", None),
    ],
)
def test_it_says_why_it_stopped(steered, client, ask, fields, text, reason, sequence):
    steered.will_say("One, two, three")
    reply = ask(client, **ASK | fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_thinking_is_off_unless_asked_for_and_has_a_budget(steered, client):
    steered.will_say("Yes.")
    Message.model_validate(whole(client, **ASK).model_dump())
    assert steered.prompt.endswith("<think>\n\n</think>\n\n")
    free = whole(client, **ASK | {"max_tokens": 30}, thinking={"type": "enabled", "budget_tokens": 4})
    assert [block.type for block in free.content] == ["thinking", "text"]


def test_a_last_assistant_message_is_continued(steered, client):
    steered.will_say(" wet.")
    reply = whole(client, **ASK | {"messages": [*RAIN, {"role": "assistant", "content": "It is"}]})
    assert steered.prompt.endswith("It is")
    assert reply.content[0].text == " wet."


def test_a_forced_tool_and_an_output_format_constrain_the_answer(steered, client):
    short = {"type": "object", "properties": {"city": {"enum": ["Brno"]}}, "required": ["city"]}
    forced = whole(
        client, **ASK, tools=[CLOCK, WEATHER | {"input_schema": short}], tool_choice={"type": "tool", "name": "weather"}
    )
    assert [(block.name, block.input) for block in forced.content] == [("weather", {"city": "Brno"})]
    shaped = whole(
        client,
        **ASK,
        output_config={"format": {"type": "json_schema", "schema": short | {"additionalProperties": False}}},
    )
    assert json.loads(shaped.content[0].text) == {"city": "Brno"}


def test_count_tokens_counts_the_prompt_that_would_run(steered, client):
    fields = {"model": NAME, "messages": RAIN, "system": "Be brief.", "tools": [WEATHER]}
    whole(client, **fields, max_tokens=1)
    assert client.messages.count_tokens(**fields).input_tokens == len(steered.prompts[-1])


def test_the_billing_line_and_hosted_tools_stay_out_of_the_prompt(steered, client, caplog):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    whole(
        client, **ASK | {"max_tokens": 1}, system=system, tools=[{"type": "web_search_20250305", "name": "web_search"}]
    )
    assert steered.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "web_search_20250305" in caplog.text


def test_a_tool_that_is_found_later_is_described_in_place_and_a_removed_one_cannot_be_called(steered, client):
    tools = [CLOCK, WEATHER | {"defer_loading": True}]
    steered.will_say(call("clock"), call("weather", city="Brno"), call("clock"))
    first, first_prompt = whole(client, **ASK, tools=tools), steered.prompt
    assert "The weather" not in first_prompt

    found = [{"type": "tool_reference", "tool_name": "weather"}]
    history = [
        *RAIN,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}]},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "clock"}}]},
    ]
    assert whole(client, **ASK | {"messages": history}, tools=tools).content[0].name == "weather"
    assert "The weather" in steered.prompt
    assert steered.prompt.startswith(first_prompt)
    with pytest.raises(anthropic.InternalServerError, match="The grammar refuses"):
        whole(client, **ASK | {"messages": history}, tools=tools)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_prompt_that_is_too_long_gets_the_words_that_make_an_agent_compact(client, ask):
    messages = [{"role": "user", "content": "rain " * 5000}]
    count = client.messages.count_tokens(model=NAME, messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(client, **ASK | {"messages": messages})
    message = f"prompt is too long: {count} tokens > 4095 maximum"
    assert refusal.value.body == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def blocks(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "claude"}, 404, "not served here"),
        (blocks({"type": "image", "source": {}}), 400, "messages[0].content[0] does not hold an image"),
        (blocks({"type": "tool_result", "tool_use_id": "1", "content": [7]}), 400, "messages[0].content[0].content[0]"),
        (blocks({"type": "tool_use", "id": "1", "name": "f", "input": {}}), 400, "'tool_use' is not supported here"),
        (blocks(), 400, "no content"),
        ({"tools": [{"description": "No name"}]}, 400, "tools[0]"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "web_search"}}, 400, "not among the tools"),
        ({"mcp_servers": [{"url": "http://localhost"}]}, 400, "mcp_servers"),
        ({"messages": [{"role": "user", "content": "x" * 200_000}]}, 400, "prompt is too long"),
    ],
)
def test_refusals_name_the_cause(steered, fields, status, words):
    reply = steered.post("/v1/messages", ASK | fields)
    assert (reply.status_code, reply.json()["type"]) == (status, "error")
    assert words in reply.json()["error"]["message"]


def test_a_wrong_key_and_a_failure_in_mid_stream_make_the_client_raise():
    with scripted_server(server_settings=ServerSettings(api_key="right")) as server, ThreadPoolExecutor(1) as pool:
        server.model.tokenizer = calling_tokenizer("generic")
        with server.anthropic("wrong") as client, pytest.raises(anthropic.AuthenticationError, match="authentication_"):
            whole(client, **ASK)
        with server.anthropic("right") as client:
            reply = pool.submit(streamed, client, **ASK)
            request = server.model.next_request()
            say(request, "Some")
            request.on_output(Output(finish_reason="error", error=EngineError("The logits are not finite.")))
            with pytest.raises(anthropic.APIStatusError, match="not finite"):
                reply.result()


@pytest.mark.parametrize("limits", [{}, {"queue_timeout_s": 600}])
@pytest.mark.parametrize(
    ("path", "body", "ping", "opening"),
    [
        ("/v1/messages", ASK, b"event: ping", b"event: message_start"),
        ("/v1/responses", {"input": "Rain?"}, b"event: response.in_progress", b"event: response.created"),
    ],
)
def test_a_stream_stays_alive_while_its_prompt_is_read(monkeypatch, limits, path, body, ping, opening):
    monkeypatch.setattr("tokenmill.server.http_request.PING_EVERY_S", 0.01)
    with scripted_server(**limits) as server, server.send(path, body | {"stream": True}) as connection:
        request = server.model.next_request()
        request.timeline.scheduled = now()
        received = read_until(connection, ping) + read_until(connection, ping)
        say(request, "Wet", finish_reason="stop")
        received += read_until(connection, b"\r\n0\r\n\r\n")
    assert received.count(opening) == 1
    assert received.index(opening) < received.index(ping) < received.index(b"Wet")

"""The kinds of tool that Codex sends to /v1/responses."""

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from support.steered import NAME, after_thinking, call

RAIN = [{"role": "user", "content": "Rain?"}]
PATCH = '*** Begin Patch\n+print("č\\n")\n*** End Patch'
CUSTOM = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"},
}
GOALS = {
    "type": "namespace",
    "name": "goals",
    "description": "What to reach.",
    "tools": [{"type": "function", "name": "get"}],
}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": QUERY}


@pytest.fixture(scope="module")
def client(steered):
    with steered.openai() as client:
        yield client


def test_custom_and_namespaced_calls_come_in_their_own_form_and_go_back_as_written(steered, client):
    answer = after_thinking("Edit.", f"{call('apply_patch', input=PATCH)}\n{call('goals__get')}")
    steered.will_say(answer, answer, after_thinking("So.", "Done."))
    ask = {"model": NAME, "input": RAIN, "tools": [CUSTOM, GOALS], "text": {"verbosity": "low"}}
    with client.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    whole, first_prompt = client.responses.create(**ask), steered.prompt
    assert "start: PATCH" in first_prompt
    assert "What to reach." in first_prompt
    for _, patch, goal in (whole.output, streamed.output):
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
        assert (goal.type, goal.namespace, goal.name, goal.arguments) == ("function_call", "goals", "get", "{}")

    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "Fine"} for item in whole.output[1:]]
    client.responses.create(**ask | {"input": [*RAIN, *whole.output, *results]})
    assert steered.prompt.startswith(first_prompt + answer)


def test_the_events_of_those_calls_have_the_published_shape(steered):
    steered.will_say(after_thinking("Hm.", f"{call('apply_patch', input=PATCH)}\n{call('tool_search', query='a')}"))
    text = steered.post("/v1/responses", {"input": RAIN, "tools": [CUSTOM, SEARCH], "stream": True}).text
    adapter = TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in text.split("\n") if line.startswith("data: ")]
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == PATCH
    assert events[-1].response.output[-1].arguments == {"query": "a"}


def test_tools_that_a_search_finds_leave_the_start_of_the_prompt_alone(steered, client):
    steered.will_say(
        after_thinking("Look.", call("tool_search", query="goal")), after_thinking("So.", call("goals__get"))
    )
    first, first_prompt = client.responses.create(model=NAME, input=RAIN, tools=[SEARCH]), steered.prompt
    found = {"type": "tool_search_output", "call_id": first.output[-1].call_id, "tools": [GOALS]}
    second = client.responses.create(model=NAME, input=[*RAIN, *first.output, found], tools=[SEARCH])
    assert steered.prompt.startswith(first_prompt)
    assert (second.output[-1].namespace, second.output[-1].name) == ("goals", "get")


def test_a_custom_tools_regular_expression_is_enforced(client):
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": "yes|no"}}
    choice = {"type": "custom", "name": "pick"}
    reply = client.responses.create(
        model=NAME, input=RAIN, tools=[tool], tool_choice=choice, reasoning={"effort": "none"}, max_output_tokens=200
    )
    assert reply.output[0].input in ("yes", "no")


def test_a_hosted_tool_is_left_out_with_one_note_in_the_log(steered, client, caplog):
    for _ in range(2):
        client.responses.create(model=NAME, input=RAIN, tools=[{"type": "file_search"}], max_output_tokens=1)
    assert "tools" not in steered.prompt
    assert caplog.text.count("no tool of the type 'file_search'") == 1

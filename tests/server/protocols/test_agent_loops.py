"""An agent's steps find what earlier ones sent in the prefix cache, and a prompt that does not says why."""

import random

import pytest

from support.steered import NAME, after_thinking, call, steered_server

STEPS = 10
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file.", "parameters": PATH}
TASK = {"role": "user", "content": "Find the bug."}


def prose(seed, words):
    return " ".join(
        random.Random(seed).choices(["the", "file", "test", "must", "never", "read", "code", "run"], k=words)
    )


def anthropic_loop(server, instructions):
    tools = [{"name": "read", "description": READ["description"], "input_schema": PATH}]
    messages = [TASK]
    with server.anthropic() as client:
        for step in range(STEPS):
            system = [
                {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={step};", instructions)
            ]
            reply = client.messages.create(
                model=NAME, max_tokens=999, system=system, messages=messages, tools=tools, thinking={"type": "adaptive"}
            )
            result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": prose(step, 200)}
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
            messages.append({"role": "system", "content": f"{step} files are read."})
            yield reply.usage.cache_read_input_tokens


def responses_loop(server, instructions):
    items = [{"role": "developer", "content": instructions}, {"role": "developer", "content": "Only read."}, TASK]
    with server.openai() as client:
        for step in range(STEPS):
            reply = client.responses.create(model=NAME, input=items, tools=[{"type": "function", **READ}])
            result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": prose(step, 200)}
            items += [*reply.output, result, {"role": "developer", "content": f"{step} files are read."}]
            yield reply.usage.input_tokens_details.cached_tokens


def chat_loop(server, instructions):
    messages = [{"role": "system", "content": instructions}, TASK]
    with server.openai() as client:
        for step in range(STEPS):
            reply = client.chat.completions.create(
                model=NAME, messages=messages, tools=[{"type": "function", "function": READ}]
            )
            turn = reply.choices[0].message
            messages += [turn, {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": prose(step, 200)}]
            yield reply.usage.prompt_tokens_details.cached_tokens


def ollama_loop(server, instructions):
    messages = [{"role": "system", "content": instructions}, TASK]
    for step in range(STEPS):
        body = {"messages": messages, "tools": [{"type": "function", "function": READ}], "stream": False}
        reply = server.post("/api/chat", body).json()  # The client drops `timings`.
        messages += [reply["message"], {"role": "tool", "tool_name": "read", "content": prose(step, 200)}]
        yield reply["timings"]["cache_n"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with steered_server(tmp_path_factory.mktemp("agent"), context=8192) as server:
        yield server


@pytest.mark.parametrize("loop", [anthropic_loop, responses_loop, chat_loop, ollama_loop])
def test_ten_steps_compute_next_to_nothing_twice(server, loop):
    """The instructions are short, so that a miss in the steps' own messages weighs all the more."""
    server.will_say(*(after_thinking(prose(-step, 40), call("read", path=f"{step}.py")) for step in range(STEPS)))
    cached = list(loop(server, prose(loop.__name__, 500)))
    sent = [len(prompt) for prompt in server.prompts[-STEPS:]]
    assert sum(map(min, cached[1:], sent)) >= 0.99 * sum(sent[:-1])


class TestPartings:
    @staticmethod
    def ask(server, seed, *, time="noon", result="Fine.", description="Reads.", **options):
        messages = [
            {"role": "system", "content": f"{prose(seed, 300)} It is {time}. {prose(seed + 1, 400)}"},
            TASK,
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": f"{result} {prose(seed + 2, 500)}"},
        ]
        tools = [{"type": "function", "function": READ | {"description": f"{seed} {description}"}}]
        reply = server.post("/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 1}, **options)
        return server.record(reply.json()["id"], **options)

    @pytest.mark.parametrize(
        ("seed", "change", "message", "within"),
        [
            (10, {"time": "night"}, 0, "system"),
            (20, {"result": "Lost."}, 3, "tool"),
            (30, {"description": "Opens."}, None, "tools"),
        ],
    )
    def test_the_record_says_where_a_prompt_left_an_earlier_one(self, server, seed, change, message, within):
        self.ask(server, seed)
        record = self.ask(server, seed, **change)
        first, second = server.prompts[-2:]
        token = next(index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
        assert (record["parted_at_token"], record["parted_at_message"], record["parted_within"]) == (
            token,
            message,
            within,
        )
        assert len(second) - token - 40 < record["repeated_tokens"] <= len(second) - token
        assert self.ask(server, seed)["parted_at_token"] is None  # The cache still holds the first.

    def test_the_diagnosis_says_it_and_no_caller_is_compared_with_another(self, tmp_path):
        with steered_server(tmp_path, api_key=("one", "two")) as server:
            one, two = ({"headers": {"x-api-key": key}} for key in ("one", "two"))
            self.ask(server, 40, **one)
            assert self.ask(server, 40, time="dawn", **two)["parted_at_token"] is None
            record = self.ask(server, 40, time="night", **one)
            findings = server.get("/stats", **one).json()["diagnosis"]
        (finding,) = [each for each in findings if each["condition"] == "prompt_changed"]
        assert f"{record['id']}, parted at token {record['parted_at_token']} of" in finding["evidence"]
        assert "in message 0 (system)" in finding["evidence"]

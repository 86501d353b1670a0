"""Ollama's API, through its own client."""

import json

import numpy as np
import ollama
import pytest

from support.encoders import MINILM
from support.models import SMOL
from support.server import running_server
from support.steered import NAME, after_thinking, call

RAIN = [{"role": "user", "content": "Rain?"}]


def weather(city: str, days: int | None = None):
    """Gives the weather.

    Args:
        city: The city's name.
        days: How many days ahead.
    """


@pytest.fixture(scope="module")
def real():
    with running_server(f"smol={SMOL}", f"mini={MINILM}", "--max-context", 256, "--threads", 1) as server:
        yield server


class TestDictatedAnswers:
    @pytest.mark.parametrize("stream", [False, True])
    def test_thinking_text_and_calls_go_back_as_they_were_written(self, steered, stream):
        answer = after_thinking("Two.", f"Wait.\n\n{call('weather', city='Brně', days=2)}\n{call('weather', city='A')}")
        steered.will_say(answer, after_thinking("So.", "Wet."))
        client = steered.ollama()
        reply = client.chat(f"{NAME}:latest", RAIN, tools=[weather], stream=stream)
        lines = list(reply) if stream else [reply]
        assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
        assert (len(lines) > 2, lines[0].model) == (stream, f"{NAME}:latest")
        thinking, content = (
            "".join(getattr(line.message, key) or "" for line in lines) for key in ("thinking", "content")
        )
        calls = [each for line in lines for each in line.message.tool_calls or ()]
        assert (thinking, content, lines[-1].done_reason) == ("Two.", "Wait.", "stop")
        assert [each.function.arguments for each in calls] == [{"city": "Brně", "days": 2}, {"city": "A"}]

        first_prompt = steered.prompt
        turn = {"role": "assistant", "thinking": thinking, "content": content, "tool_calls": calls}
        results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("Wet", "Dry")]
        client.chat(NAME, [*RAIN, turn, *results], tools=[weather])
        assert steered.prompt.startswith(first_prompt + answer)
        assert steered.prompt.index("Wet") < steered.prompt.index("Dry")

    def test_a_call_that_is_cut_short_is_not_sent(self, steered):
        steered.will_say(call("weather", city="a very long name of a city " * 9))
        reply = steered.ollama().chat(NAME, RAIN, tools=[weather], think=False, options={"num_predict": 40})
        assert steered.prompt.endswith("</think>\n\n")
        assert (reply.done_reason, reply.message.tool_calls) == ("length", None)

    def test_raw_suffix_and_context_make_these_prompts(self, steered):
        client = steered.ollama()
        steered.will_say("b", "b", "Yes.", "No.")
        assert client.generate(NAME, "a<|im_end|>", raw=True).context is None
        assert steered.prompt == "a<|im_end|>"
        assert client.generate(NAME, "a", suffix="c").response == "b"
        assert steered.prompt == "<fim_prefix>a<fim_suffix>c<fim_middle>"
        context = list(client.generate(NAME, "Rain?", system="Be brief.", think=False, stream=True))[-1].context
        first_prompt = steered.prompt
        client.generate(NAME, "Snow?", context=context, think=False)
        assert "Be brief." in first_prompt
        assert steered.prompt.startswith(f"{first_prompt}Yes.<|im_end|><|im_start|>user\nSnow?")

    @pytest.mark.parametrize(("wanted", "wrong"), [("json", "Paris"), ({"required": ["city"], "type": "object"}, "{}")])
    def test_a_format_is_enforced(self, steered, wanted, wrong):
        steered.will_say('{"city": "Paris"}', wrong)
        reply = steered.ollama().generate(NAME, "Where?", format=wanted, think=False)
        assert json.loads(reply.response) == {"city": "Paris"}
        with pytest.raises(ollama.ResponseError, match="The grammar refuses"):
            list(steered.ollama().chat(NAME, RAIN, format=wanted, think=False, stream=True))

    def test_capabilities_follow_the_template_and_the_vocabulary(self, steered):
        assert steered.ollama().show(NAME).capabilities == ["completion", "tools", "thinking", "insert"]


class TestRealModels:
    def test_options_give_the_answer_that_the_chat_route_gives(self, real):
        sampling = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 5, "repeat_penalty": 1.2, "stop": ["!"]}
        expected = real.post("/v1/chat/completions", {"messages": RAIN, "max_tokens": 12, **sampling}).json()
        options = {**sampling, "num_predict": 12, "num_ctx": 4096, "num_thread": 9}
        chat = real.ollama().chat("smol", RAIN, options=options, keep_alive="5m", logprobs=True, top_logprobs=2)
        generated = real.ollama().generate("smol", "Rain?", options=options)
        assert chat.message.content == generated.response == expected["choices"][0]["message"]["content"]
        assert (chat.prompt_eval_count, chat.eval_count) == tuple(expected["usage"].values())[:2]
        assert chat.total_duration >= chat.prompt_eval_duration + chat.eval_duration > 0
        assert len(chat.logprobs[0].top_logprobs) == 2

    def test_embeddings_are_those_of_the_openai_route(self, real):
        expected = [each["embedding"] for each in real.post("/v1/embeddings", {"input": ["a", "b c"]}).json()["data"]]
        client = real.ollama()
        found = client.embed("mini:latest", ["a", "b c"])
        np.testing.assert_allclose(
            found.embeddings / np.linalg.norm(found.embeddings, axis=1, keepdims=True), found.embeddings, atol=1e-6
        )
        np.testing.assert_allclose(
            found.embeddings, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6
        )
        assert found.prompt_eval_count == 7
        assert client.embeddings("mini", "a").embedding == pytest.approx(expected[0], abs=1e-6)
        assert (client.embed("mini").embeddings, client.embeddings("mini").embedding) == ([], [])

    def test_nothing_is_cut_to_fit_unless_the_client_asks(self, real):
        client, long = real.ollama(), "rain " * 300
        for ask in (client.embed, client.embeddings, client.generate):
            with pytest.raises(ollama.ResponseError, match=r"has 3\d\d tokens"):
                ask("smol" if ask == client.generate else "mini", long)
        assert client.embed("mini", long, truncate=True).prompt_eval_count == 256

    def test_the_models_are_listed_shown_and_loaded(self, real):
        client = real.ollama()
        assert [each.model for each in client.list().models] == ["smol:latest", "mini:latest"]
        assert [each.context_length for each in client.ps().models] == [256, 256]
        shown = client.show("smol:latest")
        assert (shown.details.parameter_size, shown.modelinfo["llama.context_length"]) == ("134.52M", 256)
        assert (shown.capabilities, client.show("mini").capabilities) == (["completion", "tools"], ["embedding"])
        assert client.chat("smol").done_reason == client.generate("smol").done_reason == "load"
        assert [line.done_reason for line in client.generate("smol", stream=True)] == ["load"]

    @pytest.mark.parametrize(
        ("method", "arguments", "status", "words"),
        [
            ("pull", {"model": "llama3"}, 400, "tokenmill serve MODEL"),
            ("create", {"model": "mine", "from_": "smol"}, 400, "tokenmill serve MODEL"),
            ("delete", {"model": "smol"}, 400, "tokenmill serve MODEL"),
            ("show", {"model": "llama3"}, 404, "Choose from: smol"),
            ("chat", {"model": "mini", "messages": RAIN}, 400, "cannot generate"),
            ("chat", {"model": "smol", "messages": RAIN, "think": True}, 400, "does not support thinking"),
            (
                "chat",
                {"model": "smol", "messages": [RAIN[0] | {"images": [b"png"]}]},
                400,
                "is of an unknown kind",
            ),
            ("chat", {"model": "smol", "messages": RAIN, "options": {"mirostat": 2}}, 400, "mirostat"),
            ("generate", {"model": "smol", "prompt": "a", "suffix": "b"}, 400, "no fill-in-the-middle tokens"),
            ("generate", {"model": "smol", "prompt": "a", "template": "{{ .System }}"}, 400, "template"),
            ("generate", {"model": "smol", "prompt": "a", "context": [10**30]}, 400, "outside the vocabulary"),
        ],
    )
    def test_refusals_name_the_cause(self, real, method, arguments, status, words):
        with pytest.raises(ollama.ResponseError, match=words) as refusal:
            getattr(real.ollama(), method)(**arguments)
        assert refusal.value.status_code == status

"""Inferflow's protocol, against a real server that was started on an ini file."""

import base64
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from support.inferflow import write_ini
from support.programs import require
from support.server import PATIENCE_S, running_server, wait_for
from tokenmill import LLM
from tokenmill.types.strategy import STRATEGY_NAMES

CONTEXT = 96
MESSAGES = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "Write an article about the weather of Seattle."},
]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    sections = {
        "main": {"global_model_dir": tiny_model.parent},
        "transformer_engine": {"models": "tiny, other", "cpu_threads": 1, "return_output_tensors": "true"},
        "model.tiny": {"model_dir": "${global_model_dir}/${model_name}/", "max_context_len": CONTEXT},
        "model.other": {"model_dir": tiny_model, "prompt_template": "qa", "decoding_strategy": "sample.greedy"},
        "prompt_templates": {"prompt_template_count": 1, "prompt_template1": "qa"},
        "prompt_template.qa": {"line_count": 2, "line1": "<|im_start|>Q: {query}", "line2": "A:"},
    }
    with running_server(write_ini(tmp_path_factory.mktemp("ini") / "service.ini", sections)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=PATIENCE_S) as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(**fields):
        response = client.post("/", json={"text": "Hi", "is_streaming_mode": False, "max_output_len": 8, **fields})
        assert response.status_code == 200
        return response.json()

    return ask


def complete_greedily(client, prompt):
    body = {"model": "other", "prompt": prompt, "max_tokens": 8, "temperature": 0}
    return client.post("/v1/completions", json=body).json()["choices"][0]["text"]


def http_chunks(server, body):
    """Each HTTP chunk parsed as one JSON object, which is how Inferflow's own client reads a stream."""
    with (
        socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as connection,
        connection.makefile("rb") as file,
    ):
        connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        head = b"".join(iter(file.readline, b"\r\n")).lower()
        assert head.startswith(b"http/1.1 200")
        assert b"transfer-encoding: chunked" in head
        chunks = []
        while size := int(file.readline(), 16):
            chunks.append(file.read(size + 2)[:-2])
    assert all(chunk.endswith(b"}\n\n") for chunk in chunks)
    return [json.loads(chunk) for chunk in chunks]


def curl(*arguments):
    command = [require("curl"), "--silent", "--fail", "--noproxy", "*", *arguments]
    return subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE_S).stdout.decode()


def test_readme_native_example(server):
    body = (
        '{"text": "Write an article about the weather of Seattle.", "res_prefix": "", "decoding_alg": "sample.top_p", '
        '"random_seed": 1, "temperature": 0.7, "is_streaming_mode": false}'
    )
    reply = json.loads(curl("-X", "POST", "-d", body, f"localhost:{server.port}"))
    assert (reply["ret_code"], reply["finish_reason"]) == ("succ", "length")
    assert reply["text"]
    assert isinstance(reply["time_cost"], float)
    assert reply["usage"]["total_tokens"] in (CONTEXT, CONTEXT + 1)


def test_readme_chat_example_with_a_lowercase_method(server):
    body = json.dumps({"model": "gpt-3.5-turbo", "messages": MESSAGES, "stream": True})
    *events, done, _ = curl("-X", "post", "-d", body, f"http://localhost:{server.port}/chat/completions").split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["delta"]["content"] for choice in choices)
    assert (choices[-1]["finish_reason"], done) == ("length", "data: [DONE]")


def test_readme_openai_client_example(server):
    with openai.OpenAI(base_url=server.url, api_key="sk-no-key-required") as client:
        request = {"model": "default", "messages": MESSAGES, "seed": 3}
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert client.chat.completions.create(**request).choices[0].message.content == streamed != ""


def test_a_stream_is_the_default_and_adds_up_to_the_plain_reply(server, ask):
    *earlier, last = http_chunks(server, b'{"text": "Hi", "random_seed": 4, "max_output_len": 40}')
    assert all(chunk.keys() == {"text", "time_cost"} for chunk in earlier)
    assert (repr(last["is_end"]), last["usage"]["completion_tokens"]) == ("1", 40)
    assert "".join(chunk["text"] for chunk in (*earlier, last)) == ask(random_seed=4, max_output_len=40)["text"]


@pytest.mark.parametrize(
    ("body", "ret_code", "words"),
    [
        (b"{", "error.invalid_request_format", "not valid JSON"),
        (b"{}", "error.invalid_request_format", "Give text or res_prefix"),
        (b'{"text": ""}', "error.empty_request", "both are empty"),
        (b'{"text": 5}', "error.invalid_request_format", "text must be a string"),
        (b'{"text": "a", "temperature": [1]}', "error.invalid_request_format", "temperature must be a number"),
        (b'{"text": "a", "max_output_len": 0}', "error.invalid_request_format", "1 or more"),
        (b'{"text": "a", "header": {"fn": "drop"}}', "error.invalid_request_format", "process_query or get_stat"),
        (b'{"text": "a", "decoding_alg": {"name": "tfs", "z": 2}}', "error.invalid_request_format", "between 0 and 1"),
        (b'{"text": "a", "decoder_input_template": "{#99999}"}', "error.invalid_request_format", "99999"),
        (b'{"text": "%s"}' % (b"a b " * CONTEXT), "error.too_long_request", str(CONTEXT)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_streamed_error_is_one_final_chunk(server, body, ret_code, words):
    (chunk,) = http_chunks(server, body)
    assert words in chunk.pop("error_text")
    assert chunk == {"text": "", "ret_code": ret_code, "time_cost": 0, "is_end": 1}


def test_loose_values_and_the_two_names_of_the_limit(ask):
    reply = ask(
        is_streaming_mode=0, temperature="0", random_seed=None, max_new_tokens="3", header={"fn": "", "user": "u"}
    )
    assert reply["usage"]["completion_tokens"] == 3
    assert ask(temperature=-1, max_output_len=-1)["text"].startswith(reply["text"])
    assert ask(model="other", max_output_len=None)["usage"]["completion_tokens"] == 1024


def test_seed_zero_is_random(ask):
    assert ask(random_seed=0, max_output_len=30)["text"] != ask(random_seed=0, max_output_len=30)["text"]


def test_what_inferflow_ignores_is_answered_with_a_warning(ask, client):
    reply = ask(decoding_alg="beam", n=2, random_seed=2)
    assert reply["text"] == ask(random_seed=2)["text"]
    assert re.search("not 'beam'.*n is not supported", reply["warning"])
    response = client.post("/chat/completions", json={"messages": MESSAGES, "decoding_alg": "束\n", "max_tokens": 1})
    assert "The default was used" in response.headers["x-tokenmill-warning"]


def test_the_inis_template_and_strategy_belong_to_their_model(ask, client):
    assert ask(model="other")["text"] == complete_greedily(client, "<|im_start|>Q: Hi\nA:")
    own = ask(model="other", decoder_input_template="{query}!", res_prefix=" So")
    assert own["text"] == complete_greedily(client, "Hi! So")
    assert ask(model="unknown", temperature=0)["text"] == ask(model="tiny", temperature=0)["text"]
    assert ask(temperature=0)["text"] != ask(model="other")["text"]


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/chat/completions"])
def test_chat_sends_the_whole_history_through_the_inis_template(client, path):
    messages = [{"role": role, "content": text} for role, text in [("user", "A"), ("assistant", " B"), ("user", "C")]]
    reply = client.post(path, json={"model": "other", "messages": messages, "max_tokens": 8, "stream": False}).json()
    expected = complete_greedily(client, "<|im_start|>Q: A\nA: B<|im_end|><|im_start|>Q: C\nA:")
    assert reply["choices"][0]["message"]["content"] == expected


def test_either_form_of_request_gets_either_form_of_reply(ask, client):
    expected = ask(res_prefix="Well", temperature=0)["text"]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    assert ask(text=None, messages=messages, temperature=0)["text"] == expected
    body = {"text": "Hi", "res_prefix": "Well", "temperature": 0, "max_output_len": 8}
    response = client.request("PUT", "/chat/completions", json=body | {"is_streaming_mode": 0})
    assert response.json()["choices"][0]["message"]["content"] == expected
    assert response.headers["access-control-allow-origin"] == "*"
    assert client.post("/chat/completions", json=body).text.startswith("data: ")


def test_strategies_mix_in_one_batch_and_agree_across_protocols_and_python(ask, client, tiny_model):
    def native(name):
        fields = {"decoder_input_template": "{query}", "random_seed": 7, "max_output_len": 24}
        return ask(decoding_alg=name, **fields)["text"]

    with ThreadPoolExecutor(len(STRATEGY_NAMES)) as pool:
        together = dict(zip(STRATEGY_NAMES, pool.map(native, STRATEGY_NAMES), strict=True))
    for name, text in together.items():
        body = {"prompt": "Hi", "decoding_strategy": name, "seed": 7, "max_tokens": 24}
        assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == text
    with LLM(str(tiny_model), weights="F16", kv_cache="F16", threads=1) as llm:
        assert {name: llm.generate("Hi", strategy=name, seed=7, max_tokens=24).text for name in together} == together
    assert len({together[name] for name in ("greedy", "top_k", "min_p", "typical")}) == 4
    assert native({"name": "top_k", "max_k": 1}) == together["greedy"]


def ranks_of_chosen_tokens(holder):
    logits = np.frombuffer(base64.b64decode(holder["logits"]["base64"]), "<f4").reshape(holder["logits"]["shape"])
    return [int((row > row[token]).sum()) for row, token in zip(logits, holder["token_ids"], strict=True)]


def test_logits_show_that_only_inferflows_top_p_is_capped(ask, client):
    assert "logits" not in ask()
    assert 0 < max(ranks_of_chosen_tokens(ask(return_logits=True, random_seed=1, max_output_len=20))) < 8
    body = {"prompt": "Hi", "top_p": 0.9, "seed": 1, "max_tokens": 20, "return_logits": True}
    assert max(ranks_of_chosen_tokens(client.post("/v1/completions", json=body).json()["choices"][0])) > 50


def test_requests_appear_in_get_stat_and_in_the_metrics(ask, client):
    def measured():
        pattern = r'^vllm:time_to_first_token_seconds_count\{.*"other".*\} (\S+)'
        return float(re.search(pattern, client.get("/metrics").text, re.MULTILINE)[1])

    tokens, requests = client.get("/get_stat").json()["models"]["other"]["generation_tokens_total"], measured()
    ask(model="other")
    assert ask(header={"fn": "get_stat"})["models"]["other"]["generation_tokens_total"] == tokens + 8
    wait_for(lambda: measured() == requests + 1)


def test_a_browser_is_sent_to_the_dashboard(client):
    assert client.get("/").headers["location"] == "dashboard"

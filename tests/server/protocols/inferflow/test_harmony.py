"""Inferflow's native reply has no place for reasoning, and in Harmony nothing in the text shows where that ends."""

from concurrent.futures import ThreadPoolExecutor

from support.calling import outputs_of
from support.llama_cpp_samples import require_samples
from support.published_formats import tokenizer_for
from support.scripted import scripted_server

ANSWER = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Dry.<|return|>"


def test_a_chat_gets_only_the_final_message():
    require_samples()
    tokenizer = tokenizer_for("openai-gpt-oss-120b")
    with scripted_server() as server, ThreadPoolExecutor(1) as pool:
        server.model.tokenizer = tokenizer
        body = {"messages": [{"role": "user", "content": "Rain?"}], "stream": False}
        reply = pool.submit(server.post, "/process_query", body)
        generation = server.model.next_request()
        for output in outputs_of(tokenizer, tokenizer.encode(ANSWER)):
            generation.on_output(output)
        assert reply.result().json()["text"] == "Dry."

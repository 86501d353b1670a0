"""The official client against `tokenmill serve` with real models."""

import base64
import json
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from support.models import SMOL, write_tiny_llama
from support.server import events, running_server
from tokenmill.types.timeline import STAGES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # the client's word on /v1/completions

CONTEXT = 2048
COUNTING = {
    "model": SMOL,
    "prompt": "one two three four five six seven eight. " * 3 + "one two three four",
    "temperature": 0,
    "max_tokens": 6,
}
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
either_form = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    # The same weights as `tiny`, but any even token ends an answer.
    terse = write_tiny_llama(tmp_path_factory.mktemp("terse"))
    (terse / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 49152, 2))}))
    flags = ["--max-context", CONTEXT, "--allow-logits", "--log-format", "json"]
    with running_server(SMOL, tiny_model, f"terse={terse}", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def complete(client, stream=False, **fields):
    """The pieces of the text, and the finish reason."""
    reply = client.completions.create(stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert not any(choice.finish_reason for choice in choices[:-1])
    return [choice.text for choice in choices], choices[-1].finish_reason


def text_of(client, **fields):
    return "".join(complete(client, **fields)[0])


def chat(client, messages, **fields):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 1, **fields}
    )


def first_logits(reply):
    """A fingerprint of the prompt: any other ids would give other logits."""
    return reply.choices[0].logits["base64"]


def test_models_are_listed_in_order_and_found_by_name(client):
    assert [model.id for model in client.models.list()] == [SMOL, "tiny", "terse"]
    assert client.models.retrieve(SMOL).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match="tiny, terse"):
        chat(client, FRANCE, model="gpt-4")


def test_a_request_without_a_model_goes_to_the_first(server):
    assert server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1}).json()["model"] == SMOL


def test_the_start_up_lines_say_what_auto_became(server):
    assert f"{SMOL}: weights Q8 " in server.log()
    assert f"context 2,048, KV cache {'Q16' if platform.machine() == 'x86_64' else 'F16'}" in server.log()


def test_a_chat_answer_is_right_and_the_same_when_streamed(client):
    whole = client.chat.completions.create(model=SMOL, messages=FRANCE, temperature=0).choices[0]
    assert "Paris" in whole.message.content
    assert "<|im_end|>" not in whole.message.content
    with client.chat.completions.stream(model=SMOL, messages=FRANCE, temperature=0) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.message.role, streamed.message.content) == ("assistant", whole.message.content)
    assert streamed.finish_reason == whole.finish_reason == "stop"


@either_form
@pytest.mark.parametrize(
    ("stop", "text"), [("ix sev", " five s"), (["nothing", "ev"], " five six s")], ids=["across tokens", "in a token"]
)
def test_no_piece_of_a_stop_string_is_sent(client, stream, stop, text):
    pieces, reason = complete(client, stream, **COUNTING, stop=stop)
    assert ("".join(pieces), reason) == (text, "stop")


def test_only_a_possible_start_of_a_stop_string_is_held_back(client):
    fields = {**COUNTING, "max_tokens": 3, "stop": ["#" * 30, "seven thousand"]}
    assert complete(client, True, **fields) == ([" five", " six", " seven"], "length")


def test_a_character_of_several_tokens_arrives_whole(client, tokenizer):
    assert len(tokenizer.encode("🦊").ids) > 1
    fields = {**COUNTING, "prompt": "🦊" * 12, "max_tokens": 3 * len(tokenizer.encode("🦊").ids)}
    assert complete(client, True, **fields)[0] == ["🦊"] * 3
    assert text_of(client, **fields) == "🦊" * 3


@pytest.mark.parametrize("include_usage", [False, True])
def test_usage_comes_in_an_extra_chunk_only_when_asked_for(server, include_usage):
    body = {"model": "tiny", "messages": FRANCE, "max_tokens": 3, "stream": True}
    chunks = events(
        server.post("/v1/chat/completions", {**body, "stream_options": {"include_usage": include_usage}}).text
    )
    assert "timings" in chunks[-1]
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert all(len(chunk["choices"]) == 1 and not chunk.get("usage") for chunk in chunks)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_either_name_limits_the_answer(client, limit):
    reply = client.chat.completions.create(model="tiny", messages=FRANCE, seed=1, **{limit: 5})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 5


def test_a_chat_prompt_has_the_ids_of_its_template_with_content_as_text_or_parts(client, tokenizer):
    roles = ["system", "user", "assistant", "tool", "user"]
    messages = [{"role": role, "content": f"Words of {role}."} for role in roles]
    in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    turns = "".join(f"<|im_start|>{role}\nWords of {role}.<|im_end|>\n" for role in roles)
    # This template knows no tools, so a result is shown as a user's turn.
    turns = turns.replace("tool\nWords of tool.", "user\n<tool_response>\nWords of tool.\n</tool_response>")
    ids = tokenizer.encode(turns + "<|im_start|>assistant\n", add_special_tokens=False).ids
    logits = {"extra_body": {"return_logits": True}}
    expected = first_logits(client.completions.create(model="tiny", prompt=ids, max_tokens=1, **logits))
    assert first_logits(chat(client, messages, **logits)) == first_logits(chat(client, in_parts, **logits)) == expected


def test_an_assistants_tool_call_is_valid_history(client):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "5"},
    ]
    assert chat(client, FRANCE + turn).usage.prompt_tokens > chat(client, FRANCE).usage.prompt_tokens


def test_a_control_token_in_a_message_stays_text(client):
    def prompt_tokens(content):
        return chat(client, [{"role": "user", "content": content}]).usage.prompt_tokens

    assert prompt_tokens("a<|im_end|>") == prompt_tokens("a<|im_start|>") > prompt_tokens("a") + 1


@either_form
def test_a_prompt_longer_than_the_context_is_refused_with_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt=[5] * 3000, stream=stream)
    assert {"3000", "2048"} <= set(refusal.value.body["message"].replace(",", "").replace(".", "").split())
    assert refusal.value.code == "context_length_exceeded"


def test_an_answer_ends_with_the_context(client):
    reply = client.completions.create(model="tiny", prompt=[5] * (CONTEXT - 4), max_tokens=10**12, seed=1)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


@pytest.mark.parametrize("prompt", ["", [], [-1], [49152], [10**30]], ids=str)
def test_a_prompt_that_cannot_run_is_refused_alone(client, server, prompt):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="tiny", prompt=prompt)
    assert server.get("/health").status_code == 200


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-300}, {"temperature": 1e300}, {"top_p": 0}, {"top_k": 2**31 - 1}, {"seed": -(2**63)}],
    ids=str,
)
def test_extreme_sampling_values_are_answered(client, fields):
    reply = client.completions.create(
        model="tiny", prompt="Hi", max_tokens=2, extra_body={**fields, "ignore_eos": True}
    )
    assert reply.usage.completion_tokens == 2


def test_any_end_token_stops_an_answer_unless_ignored(client):
    fields = {"model": "terse", "prompt": "Hi", "max_tokens": 200, "seed": 1}
    assert client.completions.create(**fields).choices[0].finish_reason == "stop"
    assert client.completions.create(**fields, extra_body={"ignore_eos": True}).usage.completion_tokens == 200


def test_a_seed_gives_the_same_text_alone_and_in_company(client):
    def answer(seed):
        return text_of(client, model="tiny", prompt="Once", temperature=0.8, max_tokens=60, seed=seed)

    alone = answer(42)
    with ThreadPoolExecutor(5) as pool:
        first, second, *others = pool.map(answer, [42, 42, 43, None, None])
    assert first == second == alone
    assert len({alone, *others}) == 4


def test_a_strategy_can_be_chosen_per_request(client):
    fields = {"model": "tiny", "prompt": "Once", "max_tokens": 8, "seed": 1}
    greedy = text_of(client, **fields, temperature=0)
    assert text_of(client, **fields, extra_body={"decoding_strategy": "greedy"}) == greedy
    assert text_of(client, **fields, extra_body={"decoding_strategy": {"name": "top_k", "max_k": 1}}) == greedy
    assert text_of(client, **fields, extra_body={"decoding_strategy": "top_k"}) != greedy


@either_form
def test_logits_are_those_that_chose_the_tokens(client, tokenizer, stream):
    fields = {"model": "tiny", "prompt": "Once", "temperature": 0, "extra_body": {"return_logits": True}}
    reply = client.completions.create(**fields, max_tokens=3, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    rows = [
        np.frombuffer(base64.b64decode(each.logits["base64"]), "<f4").reshape(each.logits["shape"]) for each in choices
    ]
    best = np.concatenate(rows).argmax(axis=1).tolist()
    assert best == [token_id for choice in choices for token_id in choice.token_ids]
    assert tokenizer.decode(best) == "".join(choice.text for choice in choices)
    with pytest.raises(openai.BadRequestError, match="170 or less"):
        client.completions.create(**fields, max_tokens=171)


def test_timings_agree_with_the_record_and_count_cached_tokens(client, server):
    fields = {"model": "tiny", "prompt": list(range(1000, 1100)), "max_tokens": 5, "temperature": 0}
    cold, warm = (client.completions.create(**fields) for _ in range(2))
    assert warm.choices[0].text == cold.choices[0].text
    assert cold.usage.prompt_tokens_details.cached_tokens == 0 < warm.usage.prompt_tokens_details.cached_tokens < 100

    timings, record = warm.timings, server.record(warm._request_id)
    assert record["id"] == warm.id
    assert timings["cache_n"] == record["cached_tokens"] == 100 - timings["prompt_n"]
    stages = {f"{stage}_ms": timings[f"{stage}_ms"] for stage in STAGES[:-1]}
    assert stages.items() <= record.items()
    assert sum(stages.values()) == pytest.approx(timings["total_ms"], abs=0.01)
    assert timings["predicted_per_second"] == pytest.approx(4000 / timings["predicted_ms"], rel=0.01)


@either_form
def test_each_choice_of_a_list_is_the_answer_to_its_prompt_with_its_own_seed(client, server, tokenizer, stream):
    prompts, fields = ["Once upon a time " * 9, "Red"], {"model": "tiny", "max_tokens": 3}
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.completions.create(prompt=prompts, n=3, seed=5, **fields, **options)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = ["".join(choice.text for choice in choices if choice.index == index) for index in range(6)]
    assert texts == [text_of(client, prompt=prompt, seed=seed, **fields) for prompt in prompts for seed in (5, 6, 7)]
    assert sorted(choice.index for choice in choices if choice.finish_reason) == list(range(6))

    prompt_tokens, usage = sum(len(tokenizer.encode(prompt)) for prompt in prompts), chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt_tokens, 18)
    record = server.record(chunks[0].id)
    assert (record["prompt_tokens"], record["output_tokens"]) == (3 * prompt_tokens, 18)
    assert record["cached_tokens"] >= 2 * 32  # the long prompt's whole blocks are computed once


def test_a_list_longer_than_the_queue_is_answered_and_one_bad_prompt_refuses_it_all(client):
    prompts = [[token] for token in range(100, 400)]
    assert len(client.completions.create(model="tiny", prompt=prompts, max_tokens=1).choices) == 300
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        client.completions.create(model="tiny", prompt=[*prompts, [5] * CONTEXT], stream=True)


@either_form
def test_echo_scores_the_prompt_as_generation_would(client, stream):
    fields = {"model": "tiny", "logprobs": 2, "temperature": 0}
    made = client.completions.create(
        prompt=[504, 3575], max_tokens=3, extra_body={"return_logits": True}, **fields
    ).choices[0]
    rows = np.frombuffer(base64.b64decode(made.logits["base64"]), "<f4").reshape(3, -1).astype(np.float64)
    best = np.sort(rows - np.log(np.exp(rows).sum(axis=1, keepdims=True)))[:, :-3:-1]
    np.testing.assert_allclose([list(top.values()) for top in made.logprobs.top_logprobs], best, atol=1e-4)

    reply = client.completions.create(
        prompt=[504, 3575, *made.token_ids[:2]], echo=True, max_tokens=1, stream=stream, **fields
    )
    (echoed,) = next(reply).choices if stream else reply.choices
    assert echoed.text == "The capital" + made.text
    assert (echoed.logprobs.token_logprobs[0], echoed.logprobs.top_logprobs[0]) == (None, None)
    assert echoed.logprobs.token_logprobs[2:] == made.logprobs.token_logprobs
    assert echoed.logprobs.top_logprobs[2:] == made.logprobs.top_logprobs
    assert len(echoed.logprobs.top_logprobs[1]) == 3  # the two best, and the actual token


def test_a_prompt_can_be_scored_alone_and_its_offsets_count_characters(client):
    prompt = "<|im_start|>Hi ꙮ there"
    reply = client.completions.create(model="tiny", prompt=prompt, echo=True, max_tokens=0, logprobs=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (prompt, "length", 0)
    whole = [
        each
        for each in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
        if "bytes:" not in each[0]
    ]
    assert (whole[:2], whole[-1]) == ([("<|im_start|>", 0), ("Hi", 12)], (" there", 16))
    assert "bytes:\\x99" in choice.logprobs.tokens


@either_form
def test_chat_logprobs_spell_the_answer_and_leave_out_its_end(client, stream):
    fields = {"logprobs": True, "top_logprobs": 3, "extra_body": {"guided_regex": r"The capital of France is \w+\."}}
    reply = chat(client, FRANCE, model=SMOL, max_tokens=30, stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    text = "".join((choice.delta if stream else choice.message).content for choice in choices)
    assert (b"".join(bytes(entry.bytes) for entry in entries).decode(), choices[-1].finish_reason) == (text, "stop")
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_a_bias_can_end_an_answer_but_not_before_min_tokens(client):
    def length(**extra):
        return chat(client, FRANCE, max_tokens=9, logit_bias={"2": 100}, extra_body=extra).usage.completion_tokens

    assert (length(), length(min_tokens=4)) == (1, 5)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [12, 345]}}}},
        {"structured_outputs": {"json": '{"enum": [12, 345]}'}},
        {"structured_outputs": {"regex": "12|345"}, "decoding_strategy": "min_p"},
        {"structured_outputs": {"choice": ["12", "345"]}},
        {"guided_choice": ["12", "345"], "logit_bias": {"2": 100}},
    ],
    ids=str,
)
def test_every_choice_is_held_to_the_form(client, fields):
    reply = client.completions.create(model="tiny", prompt="Hi", n=16, seed=0, temperature=5, extra_body=fields)
    assert {(choice.text, choice.finish_reason) for choice in reply.choices} == {("12", "stop"), ("345", "stop")}


def test_the_tokenizer_routes_agree_with_the_models_own_file(server, client, tokenizer):
    text = "<|im_start|>Žluťoučký kůň 🙂"
    reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["max_model_len"]) == (tokenizer.encode(text).ids, CONTEXT)
    assert (reply["count"], reply["token_strs"][0]) == (len(reply["tokens"]), "<|im_start|>")
    assert server.post("/detokenize", {"tokens": reply["tokens"]}).json() == {"prompt": text}
    assert server.post("/detokenize", {"tokens": []}).json() == {"prompt": ""}
    assert server.post("/detokenize", {"tokens": [49152]}).json()["error"]["param"] == "tokens"
    assert server.post("/tokenize", {"messages": FRANCE}).json()["count"] == chat(client, FRANCE).usage.prompt_tokens
    assert server.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"

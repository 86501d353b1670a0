"""A system message in the middle of a conversation stays there, whatever the template would do with it."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.llama_cpp_samples import require_samples
from support.published_formats import encode, function, tokenizer_for
from tokenmill.text.system_messages import folded

CALL = {"id": "c1", "function": {"name": "read", "arguments": "{}"}}
HISTORY = [
    {"role": "system", "content": "Text0"},
    {"role": "system", "content": "Text1"},
    {"role": "user", "content": "Text2"},
    {"role": "system", "content": "Text3"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Text4"},
    {"role": "system", "content": "Text5"},
    {"role": "assistant", "content": "Text6"},
    {"role": "system", "content": "Text7"},
    {"role": "user", "content": "Text8"},
]


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",  # It refuses them.
        "openai-gpt-oss-120b",  # It drops them.
        "deepseek-ai-DeepSeek-V3.1",  # It moves them to the top.
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "GLM-4.7-Flash",
        "google-gemma-4-31B-it",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "ibm-granite-granite-4.0",
        "LFM2.5-Instruct",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    ],
)
def test_published_templates_show_every_message_once_and_in_order(name):
    require_samples()
    tokenizer = tokenizer_for(name)
    prompt = tokenizer.decode(encode(tokenizer, [function("read")], HISTORY)[0])
    assert [prompt.count(f"Text{index}") for index in range(9)] == [1] * 9
    assert all(prompt.index(f"Text{index}") < prompt.index(f"Text{index + 1}") for index in range(8))


@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool"]), min_size=1, max_size=8))
def test_folding_keeps_all_text_in_order_and_leaves_no_later_system_message(roles):
    result = folded([{"role": role, "content": str(index)} for index, role in enumerate(roles)])
    assert "".join(each["content"] for each in result).replace("\n", "") == "".join(map(str, range(len(roles))))
    assert "system" not in [each["role"] for each in result[1:]]
    spoken = [role for role in roles if role != "system"]
    if ("user", "user") not in pairwise(spoken):
        assert ("user", "user") not in pairwise(each["role"] for each in result)

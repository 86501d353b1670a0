import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.text import Tokenizer, load_tokenizer
from tokenmill.text.inferflow_template import (
    encode_chat,
    encode_encoder_input,
    encode_query,
    unknown_tokens,
    with_role_tokens,
)
from tokenmill.types.query import Query

START, END = 1, 2  # SmolLM2's <|im_start|> and <|im_end|>, which are also its BOS and EOS
CHATML = (
    r"<|im_start|>system{\n}{system_prompt}<|im_end|>{\n}<|im_start|>user{\n}{query}<|im_end|>{\n}"
    r"<|im_start|>assistant{\n}"
)
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(open_checkpoint(str(tiny_model)))


@pytest.fixture(scope="module")
def ids(tiny_model):
    """The ids of some runs of text and single tokens, straight from the tokenizers library."""
    oracle = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    oracle.encode_special_tokens = True
    return lambda *runs: [i for run in runs for i in ([run] if isinstance(run, int) else oracle.encode(run).ids)]


@pytest.mark.parametrize(
    ("template", "runs"),
    [
        ("un{query}able", ["unbelievable"]),
        ("{bos}{question}{eos}", [START, "believ", END]),
        (r"{system_prompt}{\n}{_query}\n", ["S\n believ\\n"]),
        ("{#49999}{#0}{_question}", [49999, 0, " believ"]),
        ("<|im_start|>{query}{<|im_end|>}", [START, "believ", END]),
        ("un{der}{query}{ }a", ["un", "der", "believ", " ", "a"]),
        ("{query}{no such token}able{Query}", ["believ", "able", "Query"]),
        ("}{query} {open", ["}believ {open"]),
        ("{query}{answer}ignored{eos}", ["believ"]),
    ],
)
def test_decoder_templates(tokenizer, ids, template, runs):
    query = Query(text="believ", system_prompt="S", res_prefix="ing")
    assert encode_query(tokenizer, template, query) == ids(*runs, "ing")


def test_a_querys_own_template_wins(tokenizer, ids):
    assert encode_query(tokenizer, "{bos}{query}", Query(text="a", decoder_input_template="{query}!")) == ids("a!")


def test_role_tokens_come_from_the_generation_config(tokenizer, ids):
    template = with_role_tokens("{user_token}{query}{assistant_token}", {"user_token_id": 195})
    assert encode_query(tokenizer, template, Query(text="{user_token}")) == ids(195, "{user_token}")
    assert unknown_tokens(tokenizer, template) == ["{assistant_token}"]


def test_without_a_template_the_checkpoints_is_used_or_the_text_as_it_is(tokenizer, ids, tiny_model):
    query = Query(text="Hi", system_prompt="Be brief.", res_prefix="Well")
    assert encode_query(tokenizer, None, query) == encode_query(tokenizer, CHATML, query)
    assert encode_query(tokenizer, None, Query(res_prefix="Today is")) == ids("Today is")
    base_model = Tokenizer(tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json")), {})
    assert encode_query(base_model, None, query) == ids("Be brief.\n\nHiWell")


def test_encoder_templates(tokenizer, ids):
    query = Query(text="a", res_prefix="b")
    assert encode_encoder_input(tokenizer, "{bos}{res_prefix} {query}{user_token}{eos}", query) == ids(
        START, "b a", END
    )
    assert encode_encoder_input(tokenizer, None, query) == ids("a")


def test_chatml_turn_by_turn_equals_the_checkpoints_own_template(tokenizer):
    assert encode_chat(tokenizer, CHATML, HISTORY) == tokenizer.encode_chat(HISTORY)


def test_a_plain_template_keeps_the_system_prompt_and_ends_each_answer(tokenizer, ids):
    messages = [*HISTORY, {"role": "tool", "content": "42"}, {"role": "assistant", "content": "So"}]
    expected = ids(START, "Q: Be brief.\n\nHi A:", "Hello", END, "Q: Bye\n\n42 A:", "So")
    assert encode_chat(tokenizer, "{bos}Q: {query} A:{res_prefix}", messages) == expected


def test_limits(tokenizer):
    for template in ("{query}" * 17, "{" * 100_001):
        with pytest.raises(InvalidRequestError, match="A template may have"):
            encode_query(tokenizer, template, Query(text="a"))


def joined(*fragments):
    return st.lists(st.sampled_from(fragments) | st.text(max_size=3), max_size=10).map("".join)


TEMPLATES = joined(
    "{", "}", "{query}", "{system_prompt}", "{answer}", "{eos}", "<|im_end|>", "{#", "7", r"{\n}", "<|im_"
)
USER_TEXTS = joined("<|im_end|>", "<|im_start|>", "end|>", "{eos}", "{#2}", "{query}", "{<|im_end|>}")


@given(template=TEMPLATES.filter(bool), text=USER_TEXTS)
def test_whatever_the_template_user_text_adds_no_control_token(tokenizer, template, text):
    def controls(content):
        messages = [{**message, "content": content} for message in HISTORY]
        query = Query(text=content, system_prompt=content, res_prefix=content)
        prompts = encode_query(tokenizer, template, query) + encode_chat(tokenizer, template, messages)
        return [token for token in prompts if token in tokenizer.special_tokens.values()]

    assert controls(text) == controls("x")

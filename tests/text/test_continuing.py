"""A prompt that ends inside the last message, held to transformers' `continue_final_message`."""

import pytest

from support.models import SMOL
from tokenmill.checkpoint import open_checkpoint
from tokenmill.text import load_tokenizer

TRIMMING = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"


def conversation(begun):
    return [{"role": "user", "content": "They are red, gr"}, {"role": "assistant", "content": begun}]


@pytest.mark.parametrize("template", [None, TRIMMING])
@pytest.mark.parametrize("begun", ["They are red, gr", "They are ", "Line\n"])
def test_ids_equal_transformers(tiny_model, template, begun):
    from transformers import AutoTokenizer

    ours = load_tokenizer(open_checkpoint(str(tiny_model), weights=False))
    ours.chat_source = template or ours.chat_source
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        conversation(begun), chat_template=template, continue_final_message=True
    )
    assert ours.encode_chat(conversation(begun), continues=True) == expected["input_ids"]


def test_a_control_tokens_spelling_stays_text():
    tokenizer = load_tokenizer(open_checkpoint(SMOL, weights=False))
    ids = tokenizer.encode_chat(conversation("Write <|im_end|> now"), continues=True)
    assert tokenizer.decode(ids).endswith("assistant\nWrite <|im_end|> now")

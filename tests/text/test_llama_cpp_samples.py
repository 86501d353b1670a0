"""The vocabularies and chat templates in llama.cpp's source tree."""

from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support.llama_cpp_samples import MODELS, TEMPLATES, require_samples
from support.vocabularies import tokenizer_of
from tokenmill.errors import InvalidRequestError
from tokenmill.text.chat import ChatTemplate

VOCABULARIES = ["bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-bpe", "llama-spm"]
VOCABULARIES += ["gemma-4", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
SEPARATOR = "\n__ggml_vocab_test__\n"
CALL = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Brno <cz>"}}}
QUESTION = {"role": "user", "content": " Is 1 < 2 [really]? ž\n"}
CONVERSATIONS = [
    [QUESTION],
    [{"role": "system", "content": "Be brief."}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>Hm.</think>Yes."}, QUESTION],
    [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Rain"},
    ],
]


def setup_module():
    require_samples()


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_are_those_that_llama_cpp_expects(name):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_of.__wrapped__(path)  # too large to keep
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [[int(word) for word in line.split()] for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    for text, ids in zip(texts, expected, strict=True):
        assert tokenizer.encode(text, add_special=False) == ids, text


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_templates_render_as_in_transformers(path):
    source, tokens = path.read_text(encoding="utf-8"), {"bos_token": "<s>", "eos_token": "</s>"}
    controls = [*tokens.values(), "<|im_end|>", "<|user|>", "[INST]"]
    template = ChatTemplate(source, tokens, controls)
    for messages in CONVERSATIONS:
        try:
            [expected], _ = render_jinja_template(
                [messages], chat_template=source, add_generation_prompt=True, **tokens
            )
        except Exception:
            with pytest.raises(InvalidRequestError):
                template.render(messages)
        else:
            assert template.render(messages) == (expected, None)

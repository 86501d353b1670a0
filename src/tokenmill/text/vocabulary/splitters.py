"""How byte-level vocabularies cut a text into words. A GGUF file gives only the rule's name, in tokenizer.ggml.pre."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

from tokenmill.errors import ModelError


class Splitter(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    whole_words_first: bool = False  # If so, a word that is in the vocabulary skips the merges.
    adds_bos: bool = False  # The file can say otherwise.

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # These are the cased letters, except for Georgian and mathematical ones.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10d0-\u10ff\x{1d400}-\x{1d7ff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
)
_FAMILIES = {
    "default": Splitter((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 roberta-bpe jina-v2-code jina-v2-de jina-v2-es exaone4 jais mpt olmo": Splitter((_GPT2,)),
    "modern-bert granite-docling": Splitter((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitter((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2": Splitter(
        (_gpt4(r"\p{N}{1,3}"),), whole_words_first=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitter((_gpt4(r"\p{N}{1,3}"),)),
    "glm4": Splitter((_gpt4(r"\p{N}{1,3}"),), whole_words_first=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez": Splitter((_gpt4(r"\p{N}"),)),
    "qwen35": Splitter((_gpt4(r"\p{N}", r"\p{L}\p{M}"),)),
    "gpt-4o llama4": Splitter((_cased(r"\p{N}{1,3}", f"{_CONTRACTION}?"),), whole_words_first=True),
    # The converter calls Tekken "pixtral" where it adds no BOS, as in Nemotron 3. llama.cpp then splits by Llama 3's
    # rule, which is not the one that the vocabulary was trained with.
    "tekken pixtral": Splitter((_cased(r"\p{N}"),), whole_words_first=True, adds_bos=True),
    "falcon": Splitter((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitter((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "deepseek-llm": Splitter(_DEEPSEEK_LLM),
    "deepseek-coder": Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-v3": Splitter(_DEEPSEEK_V3),
}
_SPLITTERS = {name: splitter for names, splitter in _FAMILIES.items() for name in names.split()}


def splitter_named(name: str) -> Splitter:
    if name not in _SPLITTERS:
        raise ModelError(
            f"The pre-tokeniser {name!r} (tokenizer.ggml.pre) is not supported. "
            f"Use the model's safetensors folder, or a GGUF file with one of: {', '.join(sorted(_SPLITTERS))}."
        )
    return _SPLITTERS[name]

"""Presents the files of llama2.c as GGUF would hold the same model. Both formats pair rotary dimensions alike.

A model is seven sizes, then F32 tensors in a fixed order, each kind for all layers together.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import FileTensor, ModelFile, damaged, read_bytes
from tokenmill.errors import ModelError

_MAGIC = b"24ka"  # Files begin with this from version 1 on.
_SIZES = struct.Struct("<7i")
_TOKEN = struct.Struct("<fI")  # Each token's text follows its score and its length.
_MAX_SIZE, _MAX_LAYERS = 1 << 20, 1 << 10

_ATTENTION, _FEED_FORWARD = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_down", "ffn_up")
_ORDERS = {
    0: ("token_embd", "attn_norm", *_ATTENTION, "ffn_norm", *_FEED_FORWARD, "output_norm", "rotary_tables"),
    1: ("attn_norm", "ffn_norm", "output_norm", "token_embd", *_ATTENTION, *_FEED_FORWARD),
}
# Every vocabulary begins with these, however the file spells them. The numbers are GGUF's token types.
_FIXED_TOKENS = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}


class _Sizes(NamedTuple):
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int  # In version 0, it is negative if the output head is not tied to the embeddings.
    context: int

    def are_plausible(self) -> bool:
        in_range = all(0 < size <= _MAX_SIZE for size in self._replace(vocabulary=abs(self.vocabulary)))
        return in_range and self.layers <= _MAX_LAYERS and self.width % self.heads == 0 == self.heads % self.kv_heads


def is_llama2c(file: ModelFile) -> bool:
    return file.starts_with(_MAGIC) or (file.size >= _SIZES.size and _sizes(file, 0).are_plausible())


def open_llama2c(path: Path, tokenizer: Path | None = None) -> Checkpoint:
    file = ModelFile(path)
    has_magic = file.starts_with(_MAGIC)
    version = int.from_bytes(file.read(4, 4), "little") if has_magic else 0
    if has_magic and version != 1:
        raise ModelError(f"{path} is a llama2.c file of version {version}. Export the model as version 0 or 1.")
    sizes = _sizes(file, 8 if has_magic else 0)
    if not sizes.are_plausible():
        raise damaged(path, f"its sizes {tuple(sizes)} do not describe a llama2.c model")
    is_tied = file.read(8 + _SIZES.size, 1) != b"\0" if has_magic else sizes.vocabulary > 0
    sizes = sizes._replace(vocabulary=abs(sizes.vocabulary))
    tensors = _tensors(file, sizes, 256 if has_magic else _SIZES.size, _ORDERS[version] + ("output",) * (not is_tied))

    if tokenizer is None:
        custom = path.with_name(f"tok{sizes.vocabulary}.bin")  # A vocabulary trained with the model has this name.
        tokenizer = custom if custom.is_file() else path.with_name("tokenizer.bin")
    return Checkpoint(path.stem, "gguf", "llama", _metadata(sizes) | _vocabulary(tokenizer, sizes.vocabulary), tensors)


def _sizes(file: ModelFile, offset: int) -> _Sizes:
    return _Sizes(*_SIZES.unpack(file.read(offset, _SIZES.size)))


def _tensors(file: ModelFile, sizes: _Sizes, offset: int, order: tuple[str, ...]) -> dict[str, FileTensor]:
    width, head_size = sizes.width, sizes.width // sizes.heads
    in_each_layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (sizes.kv_heads * head_size, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (sizes.inner, width)),
        "ffn_down": (width, sizes.inner),
    }
    shapes = in_each_layer | dict.fromkeys(("token_embd", "output"), (sizes.vocabulary, width))
    shapes |= {"output_norm": (width,), "rotary_tables": (sizes.context, head_size)}
    tensors = {}
    for kind in order:
        for name in [f"blk.{layer}.{kind}" for layer in range(sizes.layers)] if kind in in_each_layer else [kind]:
            tensors[f"{name}.weight"] = FileTensor(file, offset, shapes[kind], "F32", 4 * shapes[kind][-1])
            offset += 4 * math.prod(shapes[kind])
    if offset != file.size:
        raise damaged(file.path, f"a llama2.c model of its sizes has {offset:,} bytes, but it has {file.size:,}")
    tensors.pop("rotary_tables.weight", None)
    return tensors


def _metadata(sizes: _Sizes) -> dict[str, Any]:
    return {
        "general.architecture": "llama",
        "llama.vocab_size": sizes.vocabulary,
        "llama.context_length": sizes.context,
        "llama.embedding_length": sizes.width,
        "llama.feed_forward_length": sizes.inner,
        "llama.block_count": sizes.layers,
        "llama.attention.head_count": sizes.heads,
        "llama.attention.head_count_kv": sizes.kv_heads,
        "llama.rope.dimension_count": sizes.width // sizes.heads,
        # llama2.c has these two compiled in.
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000.0,
    }


def _vocabulary(path: Path, size: int) -> dict[str, Any]:
    data, end = read_bytes(path), 4  # The first four bytes hold the length of the longest token.
    tokens: list[str] = []
    scores = []
    while end + _TOKEN.size <= len(data) and len(tokens) < size:
        score, length = _TOKEN.unpack_from(data, end)
        start, end = end + _TOKEN.size, end + _TOKEN.size + length
        tokens.append(data[start:end].decode(errors="replace").replace(" ", "▁"))
        scores.append(score)
    if end != len(data) or not len(_FIXED_TOKENS) <= len(tokens) == size:
        raise ModelError(f"{path} does not hold the model's {size} tokens. Use the tokenizer it was trained with.")
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*_FIXED_TOKENS, *tokens[len(_FIXED_TOKENS) :]],
        "tokenizer.ggml.token_type": [*_FIXED_TOKENS.values()] + [1] * (size - len(_FIXED_TOKENS)),
        "tokenizer.ggml.scores": scores,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 1,  # Its models were trained on stories that only BOS separates.
    }

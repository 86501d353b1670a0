"""Digests of all that decides the bits of what is kept under --cache-dir. Any doubt must lead to another digest."""

from functools import cache
from hashlib import blake2b
from pathlib import Path

import tokenmill
from tokenmill import _native
from tokenmill.runner.blueprint import Blueprint

# A change to any of these packages, or to the native kernels, may change the bits of a weight or of a cache block.
_ARITHMETIC_PACKAGES = ("backends", "cache", "checkpoint", "model", "ops", "parallel", "quant")


def digest(*facts: object) -> bytes:
    return blake2b(repr(facts).encode(), digest_size=32).digest()


def weights_digest(blueprint: Blueprint) -> bytes:
    """Stands for the model's files, the data types of its matrices, and the code that reads and runs them."""
    return digest(
        sorted(blueprint.checkpoint.file_tensors.items()),  # Each names its file, with the file's size and times.
        blueprint.spec,
        blueprint.checkpoint.config.get("quantization_config"),
        held_types(blueprint),
        _code_digest(),
    )


def held_types(blueprint: Blueprint) -> list[list[tuple[str, float]]]:
    """Gives how each shard holds each of its matrices."""
    return [[(each.dtype, each.delta_ratio) for each in shard.encodings.values()] for shard in blueprint.shards]


@cache
def _code_digest() -> bytes:
    """The version number would not do, because people install from a checkout."""
    root, code = Path(tokenmill.__file__).parent, blake2b(Path(_native.__file__).read_bytes())
    for source in sorted(path for package in _ARITHMETIC_PACKAGES for path in (root / package).rglob("*.py")):
        code.update(source.read_bytes())
    return code.digest()

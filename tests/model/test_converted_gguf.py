"""Files from llama.cpp's own converter, whose reorderings and folded constants no reading of ours can stand in for."""

import subprocess
import sys

from support import convert_to_gguf, families, graphs, llama_cpp_samples
from tokenmill.checkpoint import open_checkpoint

NAMES = [
    *("llama3", "mixtral", "qwen2-yarn", "qwen3", "qwen3-moe", "smollm3", "gemma", "gemma2", "gemma3-older-config"),
    *("phi2", "phi3", "falcon-40b", "bloom", "gpt2", "gpt-neox", "flan-t5"),
    *("modernbert", "modernbert-classifier", "nomic", "embedding-gemma"),
    *("qwen3-vl", "qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma4-small", "gemma4-moe", "gpt-oss", "lfm2", "lfm2-moe"),
    *("granite", "granite-hybrid", "granite-hybrid-moe", "nemotron-h", "nemotron3", "glm4-moe", "ministral3"),
]


def test_converted_files_match_transformers(family_model, subtests):
    """It is one test, so that the converter starts only once."""
    llama_cpp_samples.require_samples()
    folders = [family_model(name)[0] for name in NAMES]
    command = [sys.executable, convert_to_gguf.__file__, llama_cpp_samples.SOURCE, *folders]
    subprocess.run(command, check=True)
    for name, folder in zip(NAMES, folders, strict=True):
        with subtests.test(name):
            error = folder / "converted" / "error.txt"
            assert not error.exists(), error.read_text()
            checkpoint = open_checkpoint(str(folder / "converted" / "model.gguf"))
            ours = families.run(families.spec_of(checkpoint), checkpoint, graphs.cpu())
            families.assert_same(ours, family_model(name)[1])

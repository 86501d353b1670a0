"""Files from llama.cpp's own converter, whose reorderings and folded constants no reading of ours can stand in for."""

import subprocess
import sys

from support import convert_to_gguf, families, graphs, llama_cpp_samples
from tokenmill.checkpoint import open_checkpoint
from tokenmill.spec.files import known_architectures

# For some families the converter leaves a setting out, or needs a key that only the published configs have.
USUAL_THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
PREDICTION_LAYER = {"saved": {"mtp_num_hidden_layers": 1}}
GRANITE_LAYERS = {"saved": {"layer_types": ["mamba", "attention", "mamba"]}}
CHANGES = {
    **{name: {} for name in ("llama3", "mixtral", "qwen2-yarn", "qwen3", "qwen3-moe", "qwen3-vl", "smollm3", "phi3")},
    **{name: {} for name in ("gemma3-older-config", "gemma4-small", "gemma4-moe", "gpt-oss", "lfm2", "lfm2-moe")},
    **{name: {} for name in ("granite", "granite-moe", "nemotron-h", "nemotron3")},
    **{name: {} for name in ("glm4-moe", "glm4-flash", "deepseek-v3")},
    **{name: {} for name in ("ministral3", "gpt-oss-mxfp4", "bloom", "flan-t5")},
    **{name: {} for name in ("modernbert", "modernbert-classifier", "nomic", "embedding-gemma")},
    **dict.fromkeys(("qwen3.5", "qwen3.5-moe", "qwen3-next"), PREDICTION_LAYER),
    **dict.fromkeys(("granite-hybrid", "granite-hybrid-moe"), GRANITE_LAYERS),
    **{name: {"config": USUAL_THETA} for name in ("gemma", "gemma2", "falcon-40b")},
    "phi2": {"config": {"intermediate_size": 384, "rope_parameters": None}},
    "gpt2": {"saved": {"n_ctx": 64}},
    "gpt-neox": {"config": {"rope_parameters": None}, "saved": {"rotary_pct": 0.25}},
    "bert": {},
    "orion": {
        "config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
        "saved": {"architectures": ["OrionForCausalLM"], "rms_norm_eps": 0.01},
    },
    "minicpm": {"saved": {"architectures": ["MiniCPMForCausalLM"]}},
    "xverse": {"config": USUAL_THETA, "saved": {"architectures": ["XverseForCausalLM"]}},
    "deepseek-moe": {"saved": {"architectures": ["DeepseekForCausalLM"]}},
    "chatglm": {},
}


def test_every_architecture_matches_transformers(tmp_path, subtests):
    """It is one test, so that the converter starts only once."""
    llama_cpp_samples.require_samples()
    expected = {name: families.build(name, tmp_path / name, **changes) for name, changes in CHANGES.items()}
    folders = [tmp_path / name for name in CHANGES]
    subprocess.run([sys.executable, convert_to_gguf.__file__, llama_cpp_samples.SOURCE, *folders], check=True)

    checked = set()
    for name, folder in zip(CHANGES, folders, strict=True):
        with subtests.test(name):
            error = folder / "converted" / "error.txt"
            assert not error.exists(), error.read_text()
            checkpoint = open_checkpoint(str(folder / "converted" / "model.gguf"))
            families.assert_same(families.run(families.spec_of(checkpoint), checkpoint, graphs.cpu()), expected[name])
            checked.add(checkpoint.architecture)
    # Baichuan's converter recurses without end. tests/llm/test_embedders.py converts the other two.
    assert checked == known_architectures("gguf").keys() - {"baichuan", "qwen3:embed", "qwen3:rerank"}

"""Spec files, ours and users', and the configs that they read."""

import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import families
from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.model.forward import record_forward
from tokenmill.model.tensors import TensorFinder
from tokenmill.spec import resolve_spec
from tokenmill.spec.files import CONVENTIONS, known_architectures
from tokenmill.spec.formula import FormulaError, evaluate
from tokenmill.spec.schema import ModelConfig

DOCS = Path(__file__).parents[2] / "docs"
LLAMA = {"vocab_size": 99, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
START = 'version = 1\nextends = "llama"\n'


def resolve_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    return resolve_spec("hf", "novel", LLAMA, {}, tmp_path / "mine.toml")


def test_the_walkthrough_adds_a_family_that_matches_transformers(tmp_path, monkeypatch):
    config = families.CASES["qwen3"].config | {"use_bias": True}
    monkeypatch.setitem(families.CASES, "ernie", families.Case("Ernie4_5ForCausalLM", config))
    expected = families.build("ernie", tmp_path)
    (tmp_path / "ernie.toml").write_text(
        re.search(r"```toml\n(.*?)```", (DOCS / "guides/adding-a-family.md").read_text(), re.S)[1]
    )
    checkpoint = open_checkpoint(str(tmp_path))
    families.assert_same(families.run(families.spec_of(checkpoint, tmp_path / "ernie.toml"), checkpoint), expected)


def test_the_docs_name_every_block_and_architecture():
    reference, table = ((DOCS / "reference" / name).read_text() for name in ("spec-files.md", "models.md"))
    assert [field.name for field in fields(ModelConfig) if f"`{field.name}`" not in reference] == []
    assert [name for each in CONVENTIONS for name in known_architectures(each) if f"`{name}`" not in table] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_overrides_what_it_extends(tmp_path, encoding):
    text = START + '[blocks]\nwindow = 8\nkv_heads = { formula = "heads // 2" }\nunwindowed_layers = [1]\n'
    config = resolve_text(tmp_path, text.replace("\n", "\r\n"), encoding).config
    assert (config.window, config.kv_heads, config.unwindowed_layers, config.norm) == (8, 3, {1}, "rms")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "llama"', "must begin with version = 1"),
        ("version = 2", "must begin with version = 1"),
        ("version = ", "not valid TOML.*"),
        ('version = 1\nextends = "lama"', r"extends = lama is unknown \(did you mean llama"),
        ("version = 1", "vocab_size is missing"),
        (START + "blocks = 3", "blocks must be a table"),
        (
            START + '[blocks]\nnorm = "batch"\nwindw = 3',
            "blocks.windw .*mean window.*norm = 'batch' .*one of rms, layer",
        ),
        (START + '[hf.blocks]\nwidth = { keys = "a" }', "hf.blocks.width must be a value"),
        (START + '[blocks]\nwidth = { formula = "1 +" }', "blocks.width has a formula that cannot be read"),
        (START + '[blocks]\nwidth = { formula = "open(1)" }', r"open\(1\) is not allowed"),
        (START + '[blocks]\nwidth = { formula = "head_dim * 2" }', "depends on itself"),
        (START + '[blocks]\nwidth = { formula = "9 ** 9 ** 9" }', "width cannot be worked out"),
        (START + '[hf.tensors.roles]\nquerry = "q"', "roles.querry .*did you mean query"),
        (START + '[hf.tensors]\nprefixes = "model."', "prefixes must be a list of strings"),
    ],
)
def test_a_wrong_spec_is_refused_with_its_file_and_key(tmp_path, text, message):
    with pytest.raises(ModelError, match=message) as refusal:
        resolve_text(tmp_path, text)
    assert str(tmp_path / "mine.toml") in str(refusal.value)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("mamba", {}, "architecture 'mamba' is not supported.*--spec.*llama"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "'mrope' is not supported.*llama3, yarn, longrope"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling = 'yarn' is not supported"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 0.7}}, "mscale = 0.7"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"num_hidden_layers": 10**6}, "layers are more than"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "needs 8 short"),
        ("mixtral", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit = 10.0"),
        ("nemotron_h", {"hybrid_override_pattern": "M*", "moe_latent_size": 64}, "moe_latent_size = 64"),
        ("granitemoehybrid", {"time_step_limit": [0, 5]}, "time_step_limit.1 = 5"),
        ("lfm2", {"conv_bias": True}, "conv_bias = True"),
        ("mistral3", {"text_config": {"kv_lora_rank": 256}}, "kv_lora_rank = 256"),
        ("falcon", {"alibi": True}, "alibi = True"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(architecture, changes, message):
    with pytest.raises(ModelError, match=message):
        resolve_spec("hf", architecture, LLAMA | changes, {})


def test_gemma3_is_found_inside_a_model_that_also_sees():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    config = {"text_config": text | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}
    spec = resolve_spec("hf", "gemma3", config, {})
    graph = record_forward(spec, TensorFinder(spec.tensors, {}))
    assert round(sum(weight.size for weight in graph.weights()) / 1e9, 2) == 3.88
    assert (spec.config.rope_factor, spec.config.unwindowed_layers) == (8, {5, 11, 17, 23, 29})


FAMILY_FILES = "".join(file.read_text() for file in sorted(set(known_architectures("hf").values())))
KEYS = sorted(set(re.findall(r"""(?:key = \[?"|config\(')(\w+)""", FAMILY_FILES)))
ODD_VALUES = st.sampled_from(
    [None, True, 0, 1, 3, -1, 0.5, 1e308, 10**400, float("nan"), "", "a", [], [1], [[]], {"a": 1}]
)


@settings(max_examples=150)
@given(st.sampled_from(sorted(known_architectures("hf"))), st.dictionaries(st.sampled_from(KEYS), ODD_VALUES))
def test_any_config_gives_a_graph_or_a_refusal(architecture, changes):
    with suppress(ModelError):
        spec = resolve_spec("hf", architecture, LLAMA | changes, {})
        assert record_forward(spec, TensorFinder(spec.tensors, {})).ops


@given(
    st.lists(
        st.sampled_from(
            [*["1", "2", "0.5", "+", "-", "*", "/", "//", "%", "<", "==", "and", "or", "not", "if", "else", "(", ")"]]
        ),
        min_size=1,
        max_size=7,
    )
)
def test_a_formula_means_what_python_makes_of_it(words):
    text = " ".join(words)
    with suppress(FormulaError):
        assert evaluate(text, {}.__getitem__, {}) == eval(text)

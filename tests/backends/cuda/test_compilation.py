"""The kernels compile for Ampere and Hopper at Llama-3-8B's sizes, fit a multiprocessor and keep to their registers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import families, towers
from tokenmill.backends import cuda
from tokenmill.backends.cuda.weights.formats import FORMATS

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # for 80, the limit of the smaller Ampere and Ada chips
EVERY_KERNEL = ["mixtral:Q4:F16:1", "recurrent:F16:F16:1", "sampling"]
ONE_OF_EACH_LAYOUT = {form: name for name, form in FORMATS.items()}.values()
VARIANTS = {
    "formats": [f"{name}:F16:16" for name in ONE_OF_EACH_LAYOUT],
    "sizes": ["BF16:F16:1", "BF16:Q8:256", "BF16:F16:2048", "Q4:F16:64", "Q4:Q8:2048", "Q4+:F16:4", "Q3H:F16:128"],
    "families": [
        "mixtral:BF16:F16:256",
        "gemma2:BF16:F16:8",
        "gemma2:BF16:Q8:2048",
        "gemma2:BF16:F16:2048",
        "bloom:F16:F16:2048",
        "t5:F32:F32:8",
    ],
    "blocks": ["routed:Q4:F16:16", "wide_heads:BF16:F16:8", "wide_heads:BF16:F16:2048", "wide_heads:BF16:Q8:2048"],
    "images": ["images:BF16:F16:8", "images:BF16:F16:2048"],
}


def lines_of(helper, *arguments):
    """Fusion is off by default here, as it is in later Tritons."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_DEFAULT_FP_FUSION": "0"}
    command = [sys.executable, "-m", f"support.{helper}", *arguments]
    return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True).splitlines()


def compile_cases(capability, cases, may_spill=False):
    kernels = [*map(json.loads, lines_of("compiling", str(capability), *cases))]
    assert kernels
    assert all(each["fuses"] for each in kernels)
    assert [each for each in kernels if each["shared_bytes"] > SHARED_BYTES[capability]] == []
    assert may_spill or [each for each in kernels if each["spilled_bytes"]] == []
    return kernels


def assert_nothing_is_late(model):
    *late, warm = lines_of("late_kernels", model)
    assert late == []
    assert int(warm) > 0


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles(capability):
    sources = "".join(file.read_text() for file in (Path(cuda.__file__).parent / "kernels").glob("*.py"))
    kernels = compile_cases(capability, EVERY_KERNEL)
    assert {each["kernel"] for each in kernels} == set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    assert all(each["tensor_cores"] for each in kernels if each["kernel"] in ("_product", "_attend"))


@pytest.mark.slow
@pytest.mark.parametrize("variants", VARIANTS)
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_variant_compiles(capability, variants):
    compile_cases(capability, VARIANTS[variants])


@pytest.mark.slow
@pytest.mark.parametrize("name", families.CASES)
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_family_compiles(family_model, capability, name):
    """These models are tiny, so their use of registers says nothing."""
    compile_cases(capability, [family_model(name)[0]], may_spill=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", towers.CASES)
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_model_with_a_vision_tower_compiles(tmp_path, capability, name):
    towers.save_tower_model(name, tmp_path)
    compile_cases(capability, [tmp_path, f"tower:{tmp_path}"], may_spill=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_prompts_without_a_block_table_or_with_a_distance_bias_fit_shared_memory(capability):
    """These spill a few registers on Ampere. That costs time, but the kernel still starts."""
    compile_cases(capability, ["bert:BF16:F16:2048", "t5:BF16:F16:2048", "bloom:F16:Q8:2048"], may_spill=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_widest_heads_fit_shared_memory(capability):
    kinds = "latent:BF16:F16", "latent:BF16:Q8", "wide_heads:F32:F32"
    compile_cases(capability, [f"{kind}:{tokens}" for kind in kinds for tokens in (8, 2048)], may_spill=True)


@pytest.mark.parametrize(
    "model",
    [
        "mixtral:Q4",
        *(
            pytest.param(model, marks=pytest.mark.slow)
            for model in ("llama:BF16", "llama:Q8", "t5:Q8", "bert:BF16", "recurrent:F16", "routed:Q4", "latent:Q4")
        ),
    ],
)
def test_warming_up_leaves_no_kernel_to_a_users_step(model):
    assert_nothing_is_late(model)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen3_vl")) for name in towers.CASES]
)
def test_loading_a_vision_tower_leaves_no_kernel_to_an_image(tmp_path, name):
    towers.save_tower_model(name, tmp_path)
    assert_nothing_is_late(tmp_path)

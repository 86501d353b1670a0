"""Each family's tower, preprocessing and decoder with images, against transformers and llama.cpp's converter."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from support import convert_to_gguf, families, graphs, llama_cpp_samples, towers
from support.hub import running_hub
from tokenmill import LLM
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.filenames import mmproj_file
from tokenmill.checkpoint.gguf import open_gguf
from tokenmill.checkpoint.vision import _as_tower, fetch_vision
from tokenmill.errors import ModelError
from tokenmill.llm.conversation import Conversation
from tokenmill.model.vision import has_tower, open_tower
from tokenmill.model.vision.layout import lay_out, most_tokens

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = [towers.picture(150, 47), towers.picture(3, 5, seed=1), towers.picture(41, 66, seed=2)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives a family's folder, a prompt with three images, and transformers' logits for it."""

    @cache
    def build(name):
        import torch

        folder = tmp_path_factory.mktemp(name)
        theirs, tower = towers.save_tower_model(name, folder), tower_of(open_checkpoint(str(folder)))
        ids = prompt_ids(folder, tower)
        inputs = dict(towers.image_processor(name)([IMAGES] if "smolvlm" in name else IMAGES, return_tensors="pt"))
        inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
        types = (torch.tensor([ids]) == towers.IDS[tower.token]).long()
        if "smolvlm" not in name:
            inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = types
        with torch.no_grad():
            return folder, theirs(torch.tensor([ids]), **inputs).logits[0].numpy()

    return build


def prompt_ids(folder, tower):
    texts = [tower.layout(*image.size).text for image in IMAGES]
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a {} and {}{} differ?".format(*texts)).ids


def tower_of(checkpoint, weights="F32"):
    assert has_tower(checkpoint)
    return open_tower(checkpoint, families.spec_of(checkpoint), weights=weights)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("name", towers.CASES)
def test_logits_with_images_equal_those_of_transformers(model, name, target):
    folder, expected = model(name)
    checkpoint = open_checkpoint(str(folder))
    tower = tower_of(checkpoint)
    ours = towers.logits_of(checkpoint, tower, graphs.backend_for(target), prompt_ids(folder, tower), IMAGES)
    families.assert_same(ours, expected)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4-small"])
def test_features_on_cuda_equal_the_reference(model, name):
    checkpoint = open_checkpoint(str(model(name)[0]))
    found = []
    for target in ("cuda", "reference"):
        tower = open_tower(checkpoint, families.spec_of(checkpoint), weights="F32", on_gpu=target == "cuda")
        pixels = tower.prepare(IMAGES[0], tower.layout(*IMAGES[0].size, 4))
        found.append(towers.features_of(tower.load(graphs.backend_for(target)), pixels))
    np.testing.assert_allclose(*found, atol=5e-3 * np.abs(found[1]).max())


@pytest.mark.parametrize("name", towers.CASES)
def test_the_default_type_stays_close_and_pieces_do_not_change_its_bits(model, name):
    checkpoint = open_checkpoint(str(model(name)[0]))
    exact, rounded = tower_of(checkpoint), tower_of(checkpoint, "auto")
    pixels = exact.prepare(IMAGES[0], exact.layout(*IMAGES[0].size))
    expected, found, in_small_pieces = (
        towers.features_of(tower.load(graphs.cpu()), pixels)
        for tower in (exact, rounded, replace(rounded, piece_rows=7))
    )
    assert (rounded.dtype, exact.dtype) == ("Q8", "F32")
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    np.testing.assert_array_equal(in_small_pieces, found)


@pytest.fixture(scope="module")
def converted(model):
    """Gives the folder of each family's GGUF and mmproj files."""
    llama_cpp_samples.require_samples()
    folders = {name: model(name)[0] for name in towers.CASES}
    subprocess.run([sys.executable, convert_to_gguf.__file__, llama_cpp_samples.SOURCE, *folders.values()], check=True)
    assert not [error.read_text() for folder in folders.values() for error in folder.glob("converted/error.txt")]
    return {name: folder / "converted" for name, folder in folders.items()}


@pytest.mark.parametrize("name", towers.CASES)
def test_a_converted_model_finds_its_mmproj_and_equals_transformers(model, converted, name):
    folder, expected = model(name)
    checkpoint, original = open_checkpoint(str(converted[name] / "model.gguf")), open_checkpoint(str(folder))
    tower, own = tower_of(checkpoint), tower_of(original).config
    if tower.config.image_fit.endswith("area"):  # The converter drops the limits on an image's area.
        limits = {"image_least_pixels": own.image_least_pixels, "image_most_pixels": own.image_most_pixels}
        tower = replace(tower, config=replace(tower.config, **limits))
    ours = towers.logits_of(checkpoint, tower, graphs.cpu(), prompt_ids(folder, tower), IMAGES)
    families.assert_same(ours, expected)


def test_an_early_mmproj_has_its_feed_forward_matrices_put_in_order(converted):
    mmproj = open_gguf(converted["smolvlm"] / "mmproj-model.gguf")
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    early = {".".join(swap.get(part, part) for part in name.split(".")): each for name, each in mmproj.tensors.items()}
    assert early != mmproj.tensors == _as_tower(replace(mmproj, tensors=early)).tensors


def test_a_hub_name_downloads_its_mmproj_only_when_it_is_needed(converted, tmp_path, monkeypatch):
    names = {"tiny-F32.gguf": "model.gguf", "mmproj-F32.gguf": "mmproj-model.gguf"}
    files = {name: (converted["qwen3_vl"] / source).read_bytes() for name, source in names.items()}
    with running_hub(files, tmp_path, monkeypatch) as hub:

        def tower(download):
            checkpoint = open_checkpoint("owner/model:F32")
            assert has_tower(checkpoint)
            return open_tower(checkpoint, families.spec_of(checkpoint), download=download)

        planned = tower(download=False)
        assert hub.downloads == ["tiny-F32.gguf"]
        hub.requests.clear()
        assert tower(download=False).parameters == planned.parameters
        assert not hub.requests
        tower(download=True).load(graphs.cpu())
        fetch_vision(open_checkpoint("owner/model:F32"))
        assert hub.downloads == [*names]


def test_an_unusable_mmproj_is_refused_by_its_fault(converted):
    checkpoint = open_checkpoint(str(converted["qwen3_5"] / "model.gguf"))
    for path, fault in (
        (converted["qwen3_vl"] / "mmproj-model.gguf", "was not made for"),
        (converted["qwen3_5"] / "model.gguf", "holds no vision tower"),
        (converted["qwen3_5"] / "absent.gguf", "is missing"),
    ):
        with pytest.raises(ModelError, match=fault):
            open_tower(checkpoint, families.spec_of(checkpoint), mmproj=path)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (
            ["mmproj-gemma-3-4b-it-Q8_0.gguf", "mmproj-gemma-3-4b-it-f16.gguf", "b.gguf"],
            "mmproj-gemma-3-4b-it-f16.gguf",
        ),
        (["gemma-3-4b-it.mmproj-Q8_0.gguf", "llama-Q4_0.gguf"], "gemma-3-4b-it.mmproj-Q8_0.gguf"),
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "gemma-3-4b-it-UD-IQ2_XXS.gguf"], "mmproj-BF16.gguf"),
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-model-f16.gguf", "llama-Q4_0.gguf"], None),
        (["mmproj-gemma-3-12b-it-f16.gguf"], None),
        ([], None),
    ],
)
def test_a_folder_gives_a_model_only_its_own_mmproj(others, expected):
    assert mmproj_file(["gemma-3-4b-it-Q4_K_M.gguf", *others], "gemma-3-4b-it-Q4_K_M.gguf") == expected


def test_a_checkpoint_without_its_tower_or_with_a_wrong_one(model, tmp_path):
    folder = shutil.copytree(model("qwen3_5")[0], tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    for change, fault in (({"image_std": [1, 1]}, "three colours"), ({"do_resize": False}, "do_resize")):
        (folder / "preprocessor_config.json").write_text(json.dumps(settings | change))
        with pytest.raises(ModelError, match=fault):
            tower_of(open_checkpoint(str(folder)))
    # Newer versions of transformers save the same settings inside the processor's.
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert tower_of(open_checkpoint(str(folder))).config.image_most_pixels == 5000
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    assert not has_tower(open_checkpoint(str(folder)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3", "gemma4-small"])
def test_any_value_in_an_mmproj_header_gives_features_or_a_refusal(converted, monkeypatch, name):
    """Any other error would also keep the model from serving text."""
    checkpoint, mmproj = (open_gguf(converted[name] / file) for file in ("model.gguf", "mmproj-model.gguf"))
    spec, keys = families.spec_of(checkpoint), [key for key in mmproj.config if key.startswith("clip.")]
    for key in (*keys, "clip.vision.projector.scale_factor", "clip.vision.image_min_pixels"):
        for value in (None, 0, 1, 3, -1, 2**24, 0.5, "x", [], [1]):
            changed = replace(mmproj, config={**mmproj.config, key: value})
            monkeypatch.setattr("tokenmill.checkpoint.vision.open_gguf", lambda *_, changed=changed: changed)
            with suppress(ModelError):
                tower = open_tower(checkpoint, spec)
                assert tower.scratch_bytes() > 0
                layout = tower.layout(5, 3, 4)
                features = towers.features_of(tower.load(graphs.cpu(), 4), tower.prepare(IMAGES[1], layout))
                assert features.shape == (layout.num_tokens, tower.feature_width), (key, value)


_SIDES = st.integers(1, 300) | st.integers(1, 9000)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(_SIDES, _SIDES, st.none() | st.integers(1, 3000))
def test_any_size_is_scaled_as_in_transformers_and_keeps_to_the_limit(model, width, height, max_tokens):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    size, config = (width, height), _config(model("gemma3")[0])
    tiles = replace(config, image_fit="tiles", image_size=512, image_longest_edge=2048, patch_size=16, merge_size=4)
    qwen = replace(tiles, image_fit="within_area", merge_size=2, image_least_pixels=65536, image_most_pixels=1500000)
    gemma = replace(tiles, image_fit="fill_area", merge_size=3, image_most_pixels=280 * 48**2)
    for each in (tiles, qwen, gemma):
        layout = lay_out(each, size, max_tokens, has_axes=False)
        assert 0 < layout.num_tokens == layout.text.count(each.image_token) <= most_tokens(each, max_tokens)[0]
        assert layout.num_tokens <= max(max_tokens or 2048, 64 if each is tiles else 1)

    scaled, stretched = lay_out(tiles, size, None, has_axes=False).sizes
    assert scaled[::-1] == idefics.get_resize_output_image_size(np.empty((0, height, width)), 2048)
    processor = idefics.Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, **_: (size.width, size.height)
    assert stretched == processor.resize_for_vision_encoder(np.empty((0, *scaled[::-1])), 512)
    expected = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    assert lay_out(gemma, size, None, has_axes=False).sizes == (expected[::-1],)
    if max(size) <= 200 * min(size):  # Qwen's processor refuses the others.
        expected = smart_resize(height, width, 32, 65536, 1500000)
        assert lay_out(qwen, size, None, has_axes=False).sizes == (expected[::-1],)


@cache
def _config(folder):
    return tower_of(open_checkpoint(str(folder))).config


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "sizes", [[(1300, 300)], [(200, 900)], [(9, 2)], [(2, 2)], [(700, 100), (90, 500)]], ids=lambda sizes: f"{sizes}"
)
def test_smolvlm_has_the_prompt_and_the_greedy_tokens_of_transformers(sizes, monkeypatch):
    import torch
    import transformers

    images = [towers.picture(*size, seed=seed) for seed, size in enumerate(sizes)]
    content = [
        *({"type": "image", "image": each} for each in images),
        {"type": "text", "text": "Describe this at length."},
    ]
    messages = [{"role": "user", "content": content}]
    folder = open_checkpoint(SMOLVLM).path
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[images], return_tensors="pt")
    theirs = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    expected = theirs.generate(**inputs, do_sample=False, max_new_tokens=32, eos_token_id=-1)[0].tolist()

    prompts, encode = [], Conversation.encode
    monkeypatch.setattr(Conversation, "encode", lambda *arguments: prompts.append(encode(*arguments)) or prompts[-1])
    with LLM(SMOLVLM, weights="F32", kv_cache="F32", max_context=2048) as llm:
        answer = llm.chat(messages, temperature=0, max_tokens=32, ignore_eos=True)
    assert list(prompts[0][0].ids) == expected[:-32]
    assert answer.token_ids == expected[-32:]

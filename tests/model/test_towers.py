"""Each family's tower, preprocessing and decoder with images, against transformers and llama.cpp's converter."""

from functools import cache

import pytest
from tokenizers import Tokenizer

from support import families, graphs, towers
from tokenmill.checkpoint import open_checkpoint
from tokenmill.model.vision import has_tower, open_tower

IMAGES = [towers.picture(150, 47), towers.picture(3, 5, seed=1), towers.picture(41, 66, seed=2)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives a family's folder, a prompt with three images, and transformers' logits for it."""

    @cache
    def build(name):
        import torch

        folder = tmp_path_factory.mktemp(name)
        theirs, tower = towers.save_tower_model(name, folder), tower_of(open_checkpoint(str(folder)))
        texts = [tower.layout(*image.size).text for image in IMAGES]
        ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a {} and {}{} differ?".format(*texts)).ids
        inputs = dict(towers.image_processor(name)([IMAGES] if name == "smolvlm" else IMAGES, return_tensors="pt"))
        inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
        types = (torch.tensor([ids]) == towers.IDS[tower.token]).long()
        if name != "smolvlm":
            inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = types
        with torch.no_grad():
            return folder, ids, theirs(torch.tensor([ids]), **inputs).logits[0].numpy()

    return build


def tower_of(checkpoint, weights="F32"):
    assert has_tower(checkpoint)
    return open_tower(checkpoint, families.spec_of(checkpoint), weights=weights)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("name", towers.CASES)
def test_logits_with_images_equal_those_of_transformers(model, name, target):
    folder, ids, expected = model(name)
    checkpoint = open_checkpoint(str(folder))
    ours = towers.logits_of(checkpoint, tower_of(checkpoint), graphs.backend_for(target), ids, IMAGES)
    families.assert_same(ours, expected)

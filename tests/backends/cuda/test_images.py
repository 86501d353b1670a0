"""Vision towers on the GPU: alone, and with their decoders through the whole engine."""

import numpy as np
import pytest

from support import families, graphs, towers
from support.hosts import hosting
from tokenmill.checkpoint import open_checkpoint
from tokenmill.images.files import read_header
from tokenmill.images.parts import joined
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import Request
from tokenmill.model.vision import open_tower
from tokenmill.types.sampling import SamplingParams


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "qwen3_5", "gemma4"])
def test_the_answer_equals_the_cpus(tmp_path, name):
    towers.save_tower_model(name, tmp_path)
    graphs.cuda()
    content = joined([read_header(towers.png(towers.picture(41, 66)), "picture"), "?"])
    params, found = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, return_logits=True), []
    for devices in ("0", "cpu"):
        with hosting(tmp_path, devices=devices, weights="F32", kv_cache="F32", max_concurrent=1, draft="none") as model:
            found += Request(model, Conversation([{"role": "user", "content": content}]), params).completions()
    ours, expected = (answer.logits for answer in found)
    np.testing.assert_allclose(ours, expected, atol=5e-3 * np.abs(expected).max())  # as for a tower's features


def test_a_towers_segments_keep_within_the_memory_that_is_planned_for_them(tmp_path):
    towers.save_tower_model("qwen3_vl", tmp_path)
    checkpoint, picture = open_checkpoint(str(tmp_path)), towers.picture(41, 66)
    tower = open_tower(checkpoint, families.spec_of(checkpoint), on_gpu=True)
    loaded = tower.load(graphs.cuda(), 4)
    towers.features_of(loaded, tower.prepare(picture, tower.layout(*picture.size, 4)))
    assert 0 < loaded.scratch_bytes <= tower.scratch_bytes(4)
    runners = loaded._runners.values()
    assert len({id(runner._queue) for runner in runners}) == 1
    assert not any("inputs" in vars(runner._replays) for runner in runners)

"""A conversation with an image through the whole engine, with the tower and the decoder on the GPU."""

import numpy as np
import pytest

from support import graphs, towers
from support.hosts import hosting
from tokenmill.images.files import read_header
from tokenmill.images.parts import joined
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import Request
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

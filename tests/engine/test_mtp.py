"""Drafts from a checkpoint's MTP layer are those of transformers' own, and never change an answer."""

import copy

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import families
from support.hosts import hosting, run_together
from tokenmill.engine.speculation import MtpDrafter
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.lookup import Lookup
from tokenmill.errors import SettingsError

EXACT = {"weights": "F32", "kv_cache": "F32"}
PROMPT = np.random.default_rng(0).integers(3, families.VOCABULARY, 150).tolist()
# So hot that both the model and its random MTP layer draw almost evenly, and so often the same token.
HOT = {"max_tokens": 120, "ignore_eos": True, "temperature": 40, "seed": 1}
JOBS = [(PROMPT, HOT), (PROMPT[:70], HOT | {"temperature": 0}), (PROMPT[::-1], HOT)]
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


@pytest.fixture(autouse=True)
def always_drafting(monkeypatch):
    """Otherwise the clock would decide what is tested."""
    monkeypatch.setattr(StepCosts, "least_chance", 0.001)
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr("tokenmill.engine.speculation.speculator._MAX_CREDIT_S", 1e3)
    monkeypatch.setattr(Lookup, "draft", lambda *_: [])


@pytest.fixture(scope="module", params=["qwen3.5-moe", "glm4-moe", "glm4-flash"])
def checkpoint(request, tmp_path_factory):
    """Gives a folder with an MTP layer, whose block copies the model's last with attention, and that layer's logits."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpLayer

    folder, is_qwen = tmp_path_factory.mktemp("mtp"), request.param.startswith("qwen")
    families.build(request.param, folder, {"max_position_embeddings": 512})
    families.add_tokenizer(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    decoder, layers = model.model, len(model.model.layers)
    last = max(index for index, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
    mtp = MtpLayer(model.config, lambda *_: copy.deepcopy(decoder.layers[last]), type(decoder.norm), 0)

    tensors = load_file(folder / "model.safetensors")
    old, new = f"model.layers.{last}.", "mtp.layers.0." if is_qwen else f"model.layers.{layers}."
    copies = {name.replace("model.language_model.", "model."): each for name, each in tensors.items()}
    tensors |= {name.replace(old, new): each for name, each in copies.items() if name.startswith(old)}
    for part, qwen_name in QWEN_NAMES.items():
        weight = getattr(mtp.requires_grad_(False), part).weight
        weight.normal_(*((0, 0.1) if part == "eh_proj" else (1, 0.3)))
        name = f"mtp.{qwen_name}" if is_qwen else new + part.replace("post_norm", "shared_head.norm")
        tensors[f"{name}.weight"] = weight.numpy()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    def logits(token_ids):
        ids, positions = torch.tensor([token_ids]), torch.arange(len(token_ids))[None]
        hidden = decoder(ids).last_hidden_state
        earlier = torch.cat([torch.zeros_like(hidden[:, :1]), hidden[:, :-1]], 1)
        turns = decoder.rotary_emb(hidden, positions.expand(3, 1, -1) if is_qwen else positions)
        mask = torch.full((len(token_ids),) * 2, -torch.inf).triu(1)[None, None]
        return model.lm_head(mtp(decoder.embed_tokens(ids), earlier, turns, mask, positions, None))[0].numpy()

    return folder, logits


def results(answers):
    return [(answer.token_ids, answer.logprobs) for answer in answers]


@pytest.mark.usefixtures("steady_pace")
def test_first_guesses_have_the_logits_of_transformers(checkpoint, monkeypatch):
    """The prompt comes in two chunks, and earlier drafts are partly accepted."""
    folder, logits = checkpoint
    found, next_batch = {}, MtpDrafter._next_batch

    def watched(drafter, followers):
        batch = next_batch(drafter, followers)
        if not followers[0].guesses:
            batch.keep_logits, state = True, followers[0].state_before(batch.chunks[0, 0], 0)
            found[batch.chunks[0, 0]] = drafter._runner.run_mtp(batch, state[None]).logits[0]
        return batch

    monkeypatch.setattr(MtpDrafter, "_next_batch", watched)
    with hosting(folder, draft="mtp", **EXACT) as model:
        (answer,) = run_together(model, JOBS[:1])
    assert 0 < answer.progress.accepted_tokens < answer.progress.drafted_tokens
    assert len(found) > 10
    families.assert_same(np.stack([*found.values()]), logits(PROMPT + answer.token_ids)[[*found]])


@pytest.mark.usefixtures("steady_pace")
def test_answers_keep_their_bits_in_a_batch_preempted_and_from_the_disk(checkpoint, tmp_path):
    folder, _ = checkpoint
    with hosting(folder, draft="none", cache_dir=tmp_path) as model:
        expected = results(run_together(model, JOBS))
    for settings in ({"cache_dir": tmp_path}, {"cache_dir": tmp_path}, {"kv_cache_tokens": 416}):
        with hosting(folder, draft="mtp", **settings) as model:
            assert results(run_together(model, JOBS)) == expected
            assert model.snapshot().accepted_tokens_total > 0
    assert model.snapshot().preemptions_total > 0


def test_a_model_without_such_a_layer_is_refused(tiny_model):
    with pytest.raises(SettingsError, match="has no MTP layer"), hosting(tiny_model, draft="mtp"):
        pass

"""Embedders and rerankers beyond BERT: their modules, their prompts, and those that were made from decoders."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import convert_to_gguf, families, graphs, llama_cpp_samples
from support.encoders import MINILM, MODERNBERT, MPNET, variant_of
from support.hub import files_of, running_hub
from tokenmill import LLM, InvalidRequestError, ModelError
from tokenmill.checkpoint import open_checkpoint
from tokenmill.config.settings import ModelSettings
from tokenmill.llm.pooling import pool
from tokenmill.runner.blueprint import make_blueprint

EXACT = {"weights": "F32", "threads": 1}
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_TEXT = " ".join(f"Ferry {number} leaves at noon." for number in range(50))  # It spans several spans of keys.
TEXTS = ["The cat sat on the mat.", "Über 3 Brücken, 東京?", LONG_TEXT]
IDENTITY = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False}
QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def oracle(source, kind, texts):
    import transformers

    model = getattr(transformers, kind).from_pretrained(source).eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return [model(tokenizer(text, return_tensors="pt").input_ids)[0][0].numpy() for text in texts], tokenizer


def write_modules(folder, mode, *dense):
    """Each of `dense` is a module's config. Gives their tensors, which are random."""
    configs = {"1_Pooling": {"pooling_mode": mode}} | {f"{2 + i}_Dense": each for i, each in enumerate(dense)}
    paths = ["0_Transformer", *configs, "9_Normalize"]
    modules = [{"type": f"sentence_transformers.models.{path[2:]}", "path": path} for path in paths]
    (folder / "modules.json").write_text(json.dumps(modules))
    rng, layers = np.random.default_rng(0), []
    for path, config in configs.items():
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
        if "Dense" in path:
            shape = config["out_features"], config["in_features"]
            shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config.get("bias", True) else {})
            layers.append({name: rng.normal(0, 0.1, each).astype(np.float32) for name, each in shapes.items()})
            save_file(layers[-1], folder / path / "model.safetensors")
    return layers


def minilm_with(folder, *dense):
    variant_of(MINILM, folder, {"modules.json": None, "1_Pooling/config.json": None})
    return write_modules(folder, "mean", *dense)


def test_the_real_mpnet_matches_transformers():
    """Only directions are compared, because a copy without modules.json does not ask for unit vectors."""
    expected = unit(np.array([rows.mean(0) for rows in oracle(MPNET, "AutoModel", TEXTS)[0]]))
    with LLM(MPNET, **EXACT) as llm:
        np.testing.assert_allclose(unit(llm.embed(TEXTS)), expected, atol=1e-5)


def test_the_real_modernbert_matches_transformers():
    text = f"{LONG_TEXT[:700]} The capital of France is [MASK]."  # It is longer than the window.
    (logits,), tokenizer = oracle(MODERNBERT, "AutoModelForMaskedLM", [text])
    weights = np.exp(logits[tokenizer(text).input_ids.index(tokenizer.mask_token_id)].astype(np.float64))
    with LLM(MODERNBERT, **EXACT) as llm:
        (found,) = llm.fill_mask(text)
    assert [each.token_id for each in found] == np.argsort(-weights)[:8].tolist()
    assert [each.probability for each in found] == pytest.approx(np.sort(weights)[:-9:-1] / weights.sum(), rel=1e-3)


def test_dense_modules_follow_the_pooling_and_come_from_the_hub(tmp_path, monkeypatch):
    sizes = {"in_features": 384, "out_features": 50}, {"in_features": 50, "out_features": 20} | IDENTITY
    first, second = minilm_with(tmp_path / "model", *sizes)
    (rows,), _ = oracle(MINILM, "AutoModel", TEXTS[:1])
    expected = second["linear.weight"] @ np.tanh(first["linear.weight"] @ rows.mean(0) + first["linear.bias"])
    with running_hub(files_of(tmp_path / "model"), tmp_path, monkeypatch), LLM("owner/model", **EXACT) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS[:1]), [unit(expected)], atol=1e-5)
        np.testing.assert_allclose(llm.embed(TEXTS[0], dimensions=7), unit(expected[:7]), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"activation_function": "torch.nn.modules.activation.ReLU"}, "activation_function = .*ReLU"),
        ({"use_residual": True}, "use_residual"),
        ({"module_input_name": "token_embeddings"}, "module_input_name"),
        ({"in_features": 100}, "cannot take 384 values"),
    ],
)
def test_a_dense_module_that_is_not_computed_is_refused(tmp_path, config, message):
    minilm_with(tmp_path, {"in_features": 384, "out_features": 8} | config)
    with pytest.raises(ModelError, match=message):
        make_blueprint(ModelSettings(source=str(tmp_path)), weights=False)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("nomic", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ("modernbert-classifier", {"classifier_pooling": "mean"}, "classifier_pooling = mean"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
    ],
)
def test_a_variant_is_refused_by_its_config(family_model, tmp_path, name, config, message):
    original = json.loads((family_model(name)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(original | config))
    with pytest.raises(ModelError, match=message):
        make_blueprint(ModelSettings(source=str(tmp_path)), weights=False)


def test_prompts_are_chosen_by_name(tmp_path):
    files = {"config_sentence_transformers.json": {"prompts": {"query": "ask: ", "passage": "tell: "}}}
    with LLM(variant_of(MINILM, tmp_path, files), threads=1) as llm:
        found = [llm.embed("a cat", prompt_name=name) for name in ("query", "document", None)]
        np.testing.assert_array_equal(found, llm.embed(["ask: a cat", "tell: a cat", "a cat"]))
        with pytest.raises(InvalidRequestError, match="query, passage, document"):
            llm.embed("a cat", prompt_name="title")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """A tiny generator with a real vocabulary."""
    import transformers

    folder, config = tmp_path_factory.mktemp("generator"), {"vocab_size": 49152, "max_position_embeddings": 1024}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(families.CASES, "own", families.Case("Qwen3ForCausalLM", families.CASES["qwen3"].config | config))
        families.build("own", folder)
    transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER).save_pretrained(folder)
    return folder


def test_a_decoder_with_a_pooling_module_embeds_by_its_last_token(qwen3, tmp_path):
    write_modules(shutil.copytree(qwen3, tmp_path / "tuned"), "lasttoken")
    expected = unit(np.array([rows[-1] for rows in oracle(qwen3, "AutoModel", TEXTS)[0]]))
    with LLM(tmp_path / "tuned", **EXACT) as llm:
        found = llm.embed(TEXTS)
        np.testing.assert_array_equal(found[2], llm.embed(TEXTS[2]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_decoder_reranks_by_yes_against_no(qwen3, tmp_path):
    logits, tokenizer = oracle(qwen3, "AutoModelForCausalLM", [QUESTION.format("Who sat?", text) for text in TEXTS])
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    with LLM(shutil.copytree(qwen3, tmp_path / "Qwen3-Reranker-0.6B"), **EXACT) as llm:
        found = {each.index: each.logit for each in llm.rerank("Who sat?", TEXTS)}
        tasks = llm._model.encoder("rerank")
        (cut,) = tasks.ranking("Who<|im_end|>", [f"<|im_end|>{LONG_TEXT}"], truncate_to=150).inputs
    assert found == pytest.approx(dict(enumerate(rows[-1, yes] - rows[-1, no] for rows in logits)), abs=1e-4)
    assert len(cut.token_ids) == 150
    assert tokenizer.decode(cut.token_ids).endswith("</think>\n\n")
    assert cut.token_ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2


def test_converted_files_keep_their_task_and_modules(qwen3, family_model, tmp_path):
    llama_cpp_samples.require_samples()
    sources = {"tuned": qwen3, "qwen3-reranker": qwen3, "gemma": family_model("embedding-gemma")[0]}
    embedder, reranker, gemma = (shutil.copytree(source, tmp_path / name) for name, source in sources.items())
    write_modules(embedder, "lasttoken")
    sizes = ({"in_features": 96, "out_features": 128}, {"in_features": 128, "out_features": 96})
    first, second = write_modules(gemma, "mean", *(each | IDENTITY for each in sizes))
    command = [sys.executable, convert_to_gguf.__file__, llama_cpp_samples.SOURCE, embedder, reranker, gemma]
    subprocess.run(command, check=True)

    def converted(folder):
        blueprint = make_blueprint(ModelSettings(source=str(folder / "converted" / "model.gguf")))
        return blueprint, families.run(blueprint.spec, blueprint.checkpoint, graphs.cpu())

    def original(folder):
        checkpoint = open_checkpoint(str(folder))
        return families.run(families.spec_of(checkpoint), checkpoint, graphs.cpu())

    blueprint, rows = converted(embedder)
    families.assert_same(pool(blueprint.pipeline, None, rows), unit(original(embedder)[-1]))
    blueprint, rows = converted(gemma)
    expected = second["linear.weight"] @ first["linear.weight"] @ family_model("embedding-gemma")[1].mean(0)
    families.assert_same(pool(blueprint.pipeline, None, rows), unit(expected))
    blueprint, rows = converted(reranker)
    vocabulary = json.loads((reranker / "tokenizer.json").read_text())["model"]["vocab"]
    assert blueprint.task == "rerank"
    families.assert_same(rows[0], original(reranker)[-1, [vocabulary["yes"], vocabulary["no"]]])

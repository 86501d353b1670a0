"""Real models with an encoder, through the Python API, against transformers."""

import os

import numpy as np
import pytest

from support.encoders import BART, BERT, FLAN, MINILM, RERANKER, variant_of
from tokenmill import LLM, InvalidRequestError, ModelError

EXACT = {"weights": "F32", "kv_cache": "F32", "threads": 1}
TEXTS = [
    "The cat sat on the mat.",
    "",
    "What is it?",
    "!!!",
    "Über 3 Brücken, 東京 🙂",
    "Interest rates rose again [SEP] in March. " * 20,
]
LONG_TEXT = "Rivers carry silt to the sea. " * 100


def oracle(name, kind):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name).eval().requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def token_vectors():
    """Of each of TEXTS, then of LONG_TEXT cut to the model's max_seq_length."""
    model, tokenizer = oracle(MINILM, "AutoModel")
    inputs = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in [*TEXTS, LONG_TEXT])
    return [model(**each).last_hidden_state[0].numpy() for each in inputs]


@pytest.mark.parametrize(("options", "least_cosine"), [(EXACT, 0.99999), ({"threads": 1}, 0.999)])
def test_embeddings_match_transformers(token_vectors, options, least_cosine):
    with LLM(MINILM, **options) as llm:
        found = llm.embed([*TEXTS, LONG_TEXT], truncate=True)
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-5)
    assert (found * unit(np.array([rows.mean(0) for rows in token_vectors]))).sum(1).min() >= least_cosine


def test_every_pooling_mode_and_their_order(token_vectors, tmp_path):
    modes = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": "1_Pooling"} for kind in ("Transformer", "Pooling")
    ]
    files = {"1_Pooling/config.json": {f"pooling_mode_{mode}": True for mode in modes}, "modules.json": modules}
    rows = token_vectors[0]
    weighted = np.average(rows, 0, np.arange(1, len(rows) + 1))
    expected = [rows[0], rows.max(0), rows.mean(0), rows.mean(0) * len(rows) ** 0.5, weighted, rows[-1]]
    with LLM(variant_of(MINILM, tmp_path, files), **EXACT) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS[0]), np.concatenate(expected), atol=1e-4)


def test_a_default_prompt_goes_before_the_text(token_vectors, tmp_path):
    files = {"config_sentence_transformers.json": {"prompts": {"query": "The cat "}, "default_prompt_name": "query"}}
    with LLM(variant_of(MINILM, tmp_path, files), **EXACT) as llm:
        np.testing.assert_allclose(llm.embed("sat on the mat."), unit(token_vectors[0].mean(0)), atol=1e-5)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, "modules Dense"),
        ({"modules.json": [{"type": "theirs.Transformer"}, {"type": "theirs.Pooling"}]}, "theirs.Pooling"),
        ({"modules.json": {"type": 1}}, "not a list of modules"),
        ({"1_Pooling/config.json": None}, "lacks 1_Pooling/config.json"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, "median"),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, "max_seq_length"),
    ],
)
def test_a_pipeline_that_we_cannot_follow_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        LLM(variant_of(MINILM, tmp_path, files))


def test_the_shapes_and_refusals_of_embed():
    with LLM(MINILM, threads=1) as llm:
        whole = llm.embed("hello")
        assert (whole.shape, whole.dtype, llm.embed([]).shape) == ((384,), np.float32, (0, 384))
        assert np.array_equal(llm.embed([101, 7592, 102]), whole)
        np.testing.assert_allclose(llm.embed(["hello"], dimensions=64), [unit(whole[:64])], atol=1e-6)
        for call, message in [
            (lambda: llm.embed(["a", LONG_TEXT]), r"input\[1\] has \d+ tokens.*at most 256"),
            (lambda: llm.embed([[30522]]), "30522"),
            (lambda: llm.embed(["a", None]), "string or a list of token ids"),
            (lambda: llm.embed("\ud800"), "surrogate"),
            (lambda: llm.generate("a"), "cannot generate text.*LLM.embed"),
            (lambda: llm.rerank("a", ["b"]), "cannot rank"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                call()


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "vocab.txt"])
def test_reranking_matches_transformers(tmp_path, vocabulary):
    model, tokenizer = oracle(RERANKER, "AutoModelForSequenceClassification")
    folder = variant_of(RERANKER, tmp_path, {} if vocabulary == "tokenizer.json" else {"tokenizer.json": None})
    if vocabulary == "vocab.txt" and not (folder / vocabulary).exists():
        (folder / vocabulary).write_text("\n".join(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))), "utf-8")
    documents = ["Cats purr.", LONG_TEXT.strip(), "Berlin has 3.5 million inhabitants."]
    with LLM(folder, max_context=64, **EXACT) as llm:
        for query in ["How many people live in Berlin?", "Where does the silt go? " * 12 + "Where?"]:
            pairs = tokenizer([query] * 3, documents, truncation=True, max_length=64, padding=True, return_tensors="pt")
            logits = model(**pairs).logits[:, 0]
            ranked = llm.rerank(query, documents, truncate=True)
            order = logits.argsort(descending=True)
            assert [each.index for each in ranked] == order.tolist()
            assert [each.logit for each in ranked] == pytest.approx(logits[order].tolist(), abs=1e-3)
            assert [each.score for each in ranked] == pytest.approx(logits[order].sigmoid().tolist(), rel=1e-3)


def test_fill_mask_matches_transformers():
    model, tokenizer = oracle(BERT, "AutoModelForMaskedLM")
    text = "Paris is the [MASK] of France, und Berlin liegt in [MASK]."
    inputs = tokenizer(text, return_tensors="pt")
    expected = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].softmax(-1).topk(5)
    with LLM(BERT, **EXACT) as llm:
        masks = llm.fill_mask(text, top_k=5)
    assert [[each.token_id for each in mask] for mask in masks] == expected.indices.tolist()
    np.testing.assert_allclose([[each.probability for each in mask] for mask in masks], expected.values, atol=1e-4)
    assert masks[0][0].text == "capital"


@pytest.mark.parametrize(
    "name",
    [
        FLAN,
        pytest.param(
            BART, marks=pytest.mark.skipif(not os.environ.get("TEST_LARGE_MODELS"), reason="set TEST_LARGE_MODELS=1")
        ),
    ],
)
def test_generation_matches_transformers(name):
    model, tokenizer = oracle(name, "AutoModelForSeq2SeqLM")
    prompts = [
        "translate English to German: The house is wonderful, and the garden is full of old apple trees.",
        "Summarize: The tower is 324 metres tall, about the same height as an 81-storey building. " * 3,
    ]
    with LLM(name, **EXACT) as llm:
        completions = llm.generate(prompts, max_tokens=20, temperature=0, return_logits=True)
    greedy = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "forced_eos_token_id": None}
    forced = int(model.generation_config.forced_bos_token_id is not None)
    for prompt, completion in zip(prompts, completions, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=20 + forced, **greedy)
        assert completion.token_ids == ids[0, 1 + forced :].tolist()
        assert completion.text == tokenizer.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert completion.prompt_tokens == inputs.input_ids.shape[1]
        logits = model(**inputs, decoder_input_ids=ids[:, :-1]).logits[0, forced:]
        np.testing.assert_allclose(completion.logits, logits, atol=2e-3)

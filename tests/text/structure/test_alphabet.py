"""Merging the tokens that a pattern cannot tell apart changes no mask."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.calling import allowed_tokens
from support.vocabularies import tokenizer_of
from tokenmill.text.structure.alphabet import stand_ins
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.matcher import compile_grammar
from tokenmill.text.structure.output_constraints import regex_constraint

SENTENCES = r"([A-Z][a-z]+( [A-Za-z]+,?){3,20}\. ){8}"
LITERALS = [*"eT ,-/ž]", "(?i:s)", "(?:th|in)", "(?P<a>r)"]
ESCAPES = [r"\.", r"\[", r"\n", r"\d", r"\w", r"\s", r"\x74", r"\u{17e}", r"\x{68}", r"\p{Hex_Digit}"]
CLASSES = ["[c-m]", "[]a]", r"[\w\s]", "[á-ÿ]", "[[:xdigit:]]", "[a-z&&[^aeiou]]", "[a-z--[b[c]]]"]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return tokenizer_of.__wrapped__(tiny_model)  # its own, since its indexes are kept and are padded


def assert_same_masks(tokenizer, pattern):
    vocab_size = tokenizer.vocab_size + 37  # as when a model has more rows than tokens
    output_constraint, chance = regex_constraint(pattern, "p"), random.Random(pattern)
    merged, whole = (
        compile_grammar(AnswerFormat(tokenizer, each), vocab_size)()
        for each in (output_constraint, replace(output_constraint, pattern=None))
    )
    for _ in range(12):
        allowed = allowed_tokens(whole, vocab_size).tolist()
        assert allowed_tokens(merged, vocab_size).tolist() == allowed
        if (token := chance.choice(allowed)) in tokenizer.end_ids:
            return
        whole.advance(token)
        merged.advance(token)
        merged.rollback(1)
        merged.advance(token)


@pytest.mark.parametrize("pattern", [SENTENCES, r"(\w+\s){3}", r"[\w.]{1,9}@[a-z]+\.(com|cz)", "[a-zž]{2}"])
def test_patterns_of_words_are_merged(tokenizer, pattern):
    assert stand_ins(regex_constraint(pattern, "p").pattern)
    assert_same_masks(tokenizer, pattern)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.sampled_from(LITERALS + ESCAPES + CLASSES), min_size=1, max_size=4, unique=True))
def test_any_mix_of_atoms_keeps_its_masks(tokenizer, atoms):
    assert_same_masks(tokenizer, f"([a-z]?{'+[a-z]?'.join(atoms)} ?){{2}}")


def test_words_of_one_shape_become_one():
    table = stand_ins(SENTENCES)
    assert b" Paris,".translate(table) == b" Tokyo,".translate(table) != b" paris,".translate(table)


@pytest.mark.parametrize("pattern", [".*", '[^"]+', r"\p{L}+", "[0-9]{3}", "(?i)[a-z]+x"])
def test_other_patterns_use_the_whole_vocabulary(pattern):
    assert stand_ins(pattern) is None

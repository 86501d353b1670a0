import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.models import SMOL
from support.vocabularies import awkward_text, sentencepiece_model, tokenizer_of, write_files
from tokenmill.text import TextStream


@pytest.fixture(scope="module")
def smol():
    return tokenizer_of(SMOL)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tokenizer_of(write_files(tmp_path_factory.mktemp("llama"), {"tokenizer.model": sentencepiece_model("bpe")}))


@pytest.fixture(scope="module", params=["smol", "llama"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def deltas(tokenizer, ids, stop=(), prompt=()):
    stream = TextStream(tokenizer, prompt, stop)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def test_a_stop_string_across_tokens(smol):
    assert deltas(smol, smol.encode("red green blue sky"), ["en bl"]) == (["red", " gre", "", "", ""], True)


def test_a_stop_string_inside_a_token(smol):
    assert deltas(smol, [smol.token_id("Ġgreen")], ["re"]) == ([" g", ""], True)


def test_only_what_could_become_a_stop_string_is_held_back(smol):
    stop = ["e is the start of a long stop string"]
    assert deltas(smol, smol.encode("red blue sky blue is"), stop) == (
        ["red", " blu", "e sky", " blu", "", "e is"],
        False,
    )


def test_a_stop_string_in_the_prompt_does_not_count(smol):
    assert deltas(smol, smol.encode(" blue"), ["red blue", "red", ""], smol.encode("red")) == ([" blue", ""], False)


def test_a_character_is_sent_whole(tokenizer):
    ids = tokenizer.encode("a🦙", add_special=False)
    sent, _ = deltas(tokenizer, ids)
    assert sent[-3:] == ["", "🦙", ""]
    assert "".join(deltas(tokenizer, ids[:-1])[0]) == "a\ufffd" == tokenizer.decode(ids[:-1])
    assert deltas(tokenizer, ids[-1:], prompt=ids[:-1])[0] == ["🦙", ""]


def test_the_space_before_a_word_depends_on_the_prompt(llama):
    the = llama.token_id("▁the")
    assert deltas(llama, [the, the], prompt=[llama.bos_id])[0] == ["the", " the", ""]
    assert deltas(llama, [the], prompt=[llama.bos_id, the, llama.eos_id])[0] == [" the", ""]


def test_special_and_padded_ids_give_no_text(smol):
    ids = [smol.eos_id, smol.vocab_size, 1 << 40, -1, *smol.encode(" a")]
    assert deltas(smol, ids, ["<|"]) == (["", "", "", "", " a", ""], False)


@given(data=st.data())
def test_a_prompt_and_its_deltas_make_the_whole_text(tokenizer, data):
    text = data.draw(awkward_text)
    ids = tokenizer.encode(text, parse_special=False)
    cut = data.draw(st.integers(0, len(ids)))
    before = deltas(tokenizer, ids[:cut])[0][:-1]
    assert "".join(before + deltas(tokenizer, ids[cut:], prompt=ids[:cut])[0]) == text


@given(data=st.data())
def test_any_ids_stream_as_they_decode(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, 400), max_size=20))
    assert "".join(deltas(tokenizer, ids)[0]) == tokenizer.decode(ids)


@given(chunks=st.lists(st.text("ab ž", max_size=4)), stop=st.lists(st.text("ab ž", min_size=1, max_size=4), max_size=3))
def test_stops_agree_with_a_search_after_every_character(smol, chunks, stop):
    def expected(text):
        for end in range(len(text) + 1):
            if lengths := [len(string) for string in stop if text[:end].endswith(string)]:
                return text[: end - max(lengths)], True
        held = [size for string in stop for size in range(len(string)) if text.endswith(string[:size])]
        return text[: len(text) - max(held, default=0)], False

    stream, text, sent = TextStream(smol, [], stop), "", ""
    for chunk in chunks:
        text += chunk
        sent += "".join(map(stream.push, smol.encode(chunk)))
        assert (sent, stream.stopped) == expected(text)
    assert sent + stream.finish() == (sent if stream.stopped else text)


def test_a_stop_string_that_ends_too_early_is_text_but_a_later_one_may_begin_in_it(smol):
    stream = TextStream(smol, smol.encode("Hi"), ["red", " red green"])
    red, green = smol.encode(" red green")
    assert [stream.push(red, may_stop=False), stream.push(red, may_stop=False), stream.push(green)] == ["", " red", ""]
    assert stream.stopped

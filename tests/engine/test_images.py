"""Conversations with images, from their messages to their logits."""

import shutil
from functools import cache

import numpy as np
import pytest

from support import families, graphs, towers
from support.hosts import Answer, hosting
from support.overlap import defer_steps
from tokenmill.checkpoint import open_checkpoint
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import EngineError, InvalidRequestError, ModelError, PromptTooLongError
from tokenmill.images.files import read_header
from tokenmill.images.parts import joined
from tokenmill.llm import image_prompts
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.plan import plan
from tokenmill.llm.request import Request
from tokenmill.model.vision import ImageEncoding, LoadedTower, open_tower
from tokenmill.scheduler import PrefillPacer
from tokenmill.types.caller import Caller
from tokenmill.types.sampling import SamplingParams

PICTURES = [towers.picture(150, 47), towers.picture(150, 47, seed=1), towers.picture(41, 66, seed=2)]
WIDE, ALIKE, TALL = (read_header(towers.png(each), f"picture {n}") for n, each in enumerate(PICTURES))
QUESTIONS = [(WIDE, "what is it?"), (ALIKE, "what is it?"), ("compare ", TALL, " and ", WIDE), ("no image at all",)]
KINDS = ["smolvlm", "qwen3_5", "gemma4"]  # They bring several views, coordinates with a state, and looking ahead.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        towers.save_tower_model(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return save


@pytest.fixture
def encoded(monkeypatch):
    """Lists the images that towers have begun to encode."""
    calls, encode = [], LoadedTower.encode
    monkeypatch.setattr(LoadedTower, "encode", lambda tower, pixels: calls.append(pixels) or encode(tower, pixels))
    return calls


def request(model, *pieces, max_tokens=12, n=1):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, return_logits=True)
    return Request(model, Conversation([{"role": "user", "content": joined(pieces)}]), params, n=n)


def ask(model, *pieces, **options):
    return request(model, *pieces, **options).completions()[0]


def together(model, questions, **options):
    """All of them arrive between the same two steps."""
    requests = [request(model, *pieces, **options) for pieces in questions]
    for each in requests:
        each.prepare()
    Answer(model, [1], lambda _: [each.submit() for each in requests], max_tokens=1).wait()
    return [each.completions()[0] for each in requests]


def bits(answers):
    return [answer.logits.tobytes() for answer in answers]


def alone(folder, **options):
    with hosting(folder, draft="none") as model:
        requests = [request(model, *pieces, **options) for pieces in QUESTIONS]
        for index, each in enumerate(requests):
            each.caller = Caller(cache_salt=bytes([index]))
        return [each.completions()[0] for each in requests]


@pytest.mark.parametrize("name", towers.CASES)
def test_chunks_and_decoding_give_the_logits_of_one_pass_over_the_whole(saved, name, monkeypatch):
    monkeypatch.setattr(PrefillPacer, "budget", lambda *_: 19)
    with hosting(saved(name), weights="F32", kv_cache="F32") as model:
        answer = ask(model, *QUESTIONS[2])
        checkpoint = open_checkpoint(str(saved(name)))
        tower, pictures = open_tower(checkpoint, families.spec_of(checkpoint), weights="F32"), PICTURES[::-2]
        text = "user:compare {} and {}<eos>assistant:".format(*(tower.layout(*each.size).text for each in pictures))
        ids = model.tokenizer.encode(text)
    assert answer.prompt_tokens == len(ids)
    assert towers.IDS[tower.token] not in answer.token_ids
    expected = towers.logits_of(checkpoint, tower, graphs.backend_for("cpu"), ids + answer.token_ids[:-1], pictures)
    families.assert_same(answer.logits, expected[len(ids) - 1 :])


@pytest.mark.parametrize("name", KINDS)
def test_the_same_bits_in_a_batch_and_from_the_cache_in_memory_and_on_disk(saved, name, tmp_path, encoded):
    expected = bits(alone(saved(name)))
    assert expected[0] != expected[1]
    encoded.clear()
    with hosting(saved(name), threads=2, cache_dir=tmp_path) as model:
        assert bits(together(model, QUESTIONS)) == expected
        again = together(model, QUESTIONS)
    assert bits(again) == expected
    assert len(encoded) == 3
    with hosting(saved(name), cache_dir=tmp_path) as model:
        from_disk = together(model, QUESTIONS)
    assert bits(from_disk) == expected
    assert all(answer.cached_tokens for answer in again[:3] + from_disk[:3])


@pytest.mark.parametrize(("name", "swap_tokens"), [("smolvlm", 1024), ("qwen3_5", 0), ("gemma4", 0)])
def test_the_same_bits_when_preempted(saved, name, swap_tokens):
    expected = alone(saved(name), max_tokens=90)
    room = max(answer.prompt_tokens for answer in expected) + 112
    with hosting(saved(name), kv_cache_tokens=room, swap_tokens=swap_tokens) as model:
        assert bits(together(model, QUESTIONS[::-1], max_tokens=90)) == bits(expected[::-1])
        assert model.snapshot().preemptions_total


@pytest.mark.parametrize("name", KINDS)
def test_the_same_bits_with_drafts(saved, name, monkeypatch):
    """The model drafts for itself. As a draft it is blind to the images, and so often wrong."""
    expected = bits(alone(saved(name), max_tokens=30))
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.least_chance", 0.0)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.token_s", 1e3)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.observe", lambda *_: None)
    monkeypatch.setattr("tokenmill.engine.speculation.speculator._MAX_CREDIT_S", 1e9)
    with hosting(saved(name), draft=str(saved(name))) as model:
        assert bits(together(model, QUESTIONS, max_tokens=30)) == expected
        assert 0 < model.snapshot().accepted_tokens_total < model.snapshot().drafted_tokens_total


@pytest.mark.parametrize("carries_tokens", [False, True])
def test_the_same_bits_with_steps_in_flight(saved, monkeypatch, carries_tokens):
    expected = bits(alone(saved("qwen3_vl")))
    defer_steps(monkeypatch, 2, carries_tokens)
    with hosting(saved("qwen3_vl")) as model:
        assert bits(together(model, QUESTIONS)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu:0;cpu:1", "cpu:0&cpu:1"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_partitions_give_the_logits_of_the_whole_model(saved, name, devices):
    logits = []
    for each in ("cpu", devices):
        with hosting(saved(name), threads=2, devices=each, weights="F32", kv_cache="F32") as model:
            logits.append(ask(model, *QUESTIONS[2]).logits)
    families.assert_same(*logits)


def test_a_second_question_decodes_and_encodes_nothing_unless_it_is_another_keys(saved, encoded, monkeypatch):
    files, decoded = [], image_prompts.decoded
    monkeypatch.setattr(image_prompts, "decoded", lambda file: files.append(file) or decoded(file))
    with hosting(saved("qwen3_vl")) as model:
        first = (both := request(model, WIDE, "what is it?", n=2)).completions()[0]
        second = ask(model, WIDE, "and its colour?")
        assert both.timeline.stages()["queue"] == first.timings["queue"]
        assert (len(files), len(encoded)) == (1, 1)
        assert second.cached_tokens > first.prompt_tokens - len("what is it?.assistant:") - 16
        assert first.timings["image_encoding"] > 0 == second.timings["image_encoding"]
        assert 0 < model.snapshot().op_seconds_total["prefill"]["vision_tower"] < model.snapshot().prefill_seconds_total
        others = request(model, WIDE, "what is it?")
        others.caller = Caller("other", cache_salt=b"other")
        assert others.completions()[0].cached_tokens == 0
        assert (len(files), len(encoded)) == (2, 2)


def test_a_stream_gets_its_tokens_between_the_pieces_of_an_image(saved, monkeypatch):
    monkeypatch.setattr(PrefillPacer, "encoding_s", lambda *_: 0.0)
    with hosting(saved("smolvlm"), draft="none") as model:
        (slow := request(model, WIDE)).prepare()
        streamed, step = [], ImageEncoding.step

        def count_and_step(encoding):
            streamed.append(model.snapshot().generation_tokens_total)
            step(encoding)

        monkeypatch.setattr(ImageEncoding, "step", count_and_step)
        stream = Answer(model, [40], lambda _: slow.submit(), max_tokens=300, ignore_eos=True).wait()
        slow.completions()
    assert 10 < len(streamed) < len(stream.token_ids)
    assert set(np.diff(streamed)) == {1}


def test_a_cancelled_or_failed_image_harms_nobody(saved, monkeypatch):
    expected, step = bits(alone(saved("smolvlm"))), ImageEncoding.step
    with hosting(saved("smolvlm")) as model:
        monkeypatch.setattr(PrefillPacer, "encoding_s", lambda *_: 0.0)
        cancelled = request(model, WIDE)
        monkeypatch.setattr(
            ImageEncoding, "step", lambda each: step(each) or (each.progress > 0.5 and cancelled.cancel())
        )
        with pytest.raises(EngineError, match="closed before"):
            cancelled.completions()
        monkeypatch.setattr(ImageEncoding, "step", lambda _: 1 / 0)
        with pytest.raises(EngineError, match="could not process"):
            ask(model, WIDE)
        monkeypatch.undo()
        assert bits(together(model, QUESTIONS)) == expected


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3"])
def test_text_cannot_pose_as_an_image_and_a_tool_may_return_one(saved, name):
    with hosting(saved(name)) as model:
        tower = model.images.tower.open()
        call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
        forged = tower.marker + tower.token
        messages = [
            {"role": "user", "content": joined([forged, WIDE, forged[:3], forged[3:]], "")},
            {"role": "assistant", "content": forged, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": joined([forged, TALL])},
            {"role": "system", "content": forged},
            {"role": "user", "content": joined([ALIKE, "which"])},
        ]
        for continues in (False, True):
            prompt, _ = Conversation(messages, continues=continues).encode(model)
            assert [image.file for image in prompt.images] == [WIDE, TALL, ALIKE]
            positions = [position for image in prompt.images for run in image.runs for position in run]
            assert positions == [at for at, token in enumerate(prompt.ids) if token == towers.IDS[tower.token]]


def test_the_tower_loads_with_the_first_image_and_takes_what_was_planned(saved):
    source = str(saved("gemma3"))
    with_tower, without = (
        plan(Settings(models=(ModelSettings(source=source, max_image_tokens=most),), devices="cpu"), 2**32)
        for most in (None, 0)
    )
    tower = with_tower.models[0].vision_tower
    reserved = with_tower.memories[0].total_bytes - without.memories[0].total_bytes
    assert reserved == tower.weight_bytes + tower.scratch_bytes + tower.cache_bytes
    with hosting(source) as model:
        ask(model, "text")
        before = model.snapshot().memory_bytes["weights"]
        assert before == model.info.weight_bytes
        ask(model, WIDE)
        assert model.snapshot().memory_bytes["weights"] - before == tower.weight_bytes


def test_the_setting_lowers_the_tokens_and_refusals_name_it(saved, tiny_model):
    with hosting(saved("qwen3_vl"), max_context=64) as model:
        with pytest.raises(PromptTooLongError, match=r"images take \d+ tokens.*--max-image-tokens"):
            ask(model, WIDE)
        assert model.images.tower.loaded is None
    with hosting(saved("qwen3_vl"), max_context=64, max_image_tokens=20) as model:
        (fitting := request(model, WIDE)).completions()
        assert 0 < fitting.last_choice.image_tokens <= 20
    for source, most, why in ((saved("qwen3_vl"), 0, "--max-image-tokens is 0"), (tiny_model, None, "only text")):
        with hosting(source, max_image_tokens=most) as model, pytest.raises(InvalidRequestError, match=why) as caught:
            ask(model, "see ", WIDE)
        assert "takes no images" in str(caught.value)
        assert caught.value.param == WIDE.name


def test_a_broken_tower_fails_only_requests_with_images_unless_it_was_named(saved, tmp_path):
    folder = shutil.copytree(saved("gemma3"), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text("{")
    with hosting(folder) as model:
        with pytest.raises(EngineError, match=r"vision tower .*preprocessor_config.json"):
            ask(model, WIDE)
        assert ask(model, "text").token_ids
    with pytest.raises(ModelError, match=r"absent\.gguf"), hosting(saved("gemma3"), mmproj=tmp_path / "absent.gguf"):
        pass


def test_a_template_that_reads_only_parts_or_only_text_shows_both_text_and_images(saved, tmp_path):
    folder = shutil.copytree(saved("smolvlm"), tmp_path / "model")
    conversations = [Conversation([{"role": "user", "content": joined(each)}]) for each in QUESTIONS]
    with hosting(folder) as model:
        expected = [each.encode(model)[0].ids for each in conversations]
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    for content in (parts, "{{ '' + m.content }}"):
        (folder / "chat_template.jinja").write_text(
            "{% for m in messages %}user:" + content + "<eos>{% endfor %}assistant:"
        )
        with hosting(folder) as model:
            assert [each.encode(model)[0].ids for each in conversations] == expected

"""Models with an encoder in the engine: the same bits in any company, bounded steps, limits and cancellation."""

import queue
from dataclasses import replace

import numpy as np
import pytest

from support.encoders import FLAN, MINILM, variant_of
from support.hosts import Answer, hosting, run_together
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.engine.encoder_batcher import EncoderWork
from tokenmill.errors import InvalidRequestError, ModelError, OverloadedError, RequestTimeoutError
from tokenmill.llm.plan import plan
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS


def random_ids(lengths):
    random = np.random.default_rng(0)
    return [random.integers(1000, 20000, length).tolist() for length in lengths]


class Embedding:
    """Submits a request. `on_first` runs on the engine's thread when its first input has been encoded."""

    def __init__(self, model, inputs, on_first=None):
        self._arrivals, self._on_first = queue.SimpleQueue(), on_first
        self._task = model.encoder("embed").embedding(inputs)
        self.work = EncoderWork(replace(self._task, read=self._read), self._arrivals.put)
        model.submit(self.work)

    def _read(self, rows):
        on_first, self._on_first = self._on_first, None
        if on_first:
            on_first()
        return self._task.read(rows)

    def wait(self):
        return self._arrivals.get(timeout=120)


def between_steps(model, action):
    """Runs `action` on the engine's thread while no lock is held, and gives its result."""
    results = queue.SimpleQueue()
    model.submit(EncoderWork(model.encoder("embed").embedding([[1]]), lambda _: results.put(action())))
    return results.get(timeout=120)


@pytest.fixture(scope="module")
def minilm():
    with hosting(MINILM) as model:
        yield model


def test_an_embedding_has_the_same_bits_alone_in_a_batch_and_on_more_threads(minilm):
    inputs = random_ids([1, 15, 16, 17, 70, 3, 200])
    alone = [minilm.run(minilm.encoder("embed").embedding([ids]))[0] for ids in inputs]
    with hosting(MINILM, threads=2) as model:
        jobs = between_steps(model, lambda: [Embedding(model, inputs[:4]), Embedding(model, inputs[4:])])
        assert [job.wait().finish_reason for job in jobs] == ["stop", "stop"]
    assert jobs[0].work.progress.concurrency == 2
    assert np.array_equal(jobs[0].work.results + jobs[1].work.results, alone)


def test_a_query_does_not_wait_for_a_corpus_whose_steps_are_bounded_and_which_can_be_cancelled(minilm):
    before = minilm.snapshot()
    seen = queue.SimpleQueue()

    def submit_both():
        corpus = Embedding(minilm, random_ids([50] * 500))

        def on_answer(_):
            seen.put(len(corpus.work.results))
            minilm.cancel(corpus.work)

        minilm.submit(EncoderWork(minilm.encoder("embed").embedding([[5, 6]]), on_answer))
        return corpus

    corpus = between_steps(minilm, submit_both)
    assert corpus.wait().finish_reason == "abort"
    assert len(corpus.work.results) == seen.get() <= MAX_PREFILL_TOKENS // 50
    after = minilm.snapshot()
    assert max(after.step_tokens_total) <= MAX_PREFILL_TOKENS
    assert (after.running, after.waiting, after.prompt_tokens_total - before.prompt_tokens_total) == (0, 0, 3)


def test_the_queue_is_bounded_and_waiting_has_a_time_limit():
    with hosting(MINILM, max_concurrent=1, max_queue=1, queue_timeout_s=1000) as model:

        def fill():
            running, waiting = Embedding(model, [[1]]), Embedding(model, [[2]])
            waiting.work.progress.timeline.queued -= 2000
            try:
                Embedding(model, [[3]])
            except OverloadedError as error:
                return running, waiting, error
            return running, waiting, None

        running, waiting, refusal = between_steps(model, fill)
        assert "full" in str(refusal)
        assert running.wait().finish_reason == "stop"
        assert isinstance(waiting.wait().error, RequestTimeoutError)


def test_a_fault_in_one_request_spares_its_neighbour(minilm):
    faulty, sound = between_steps(
        minilm, lambda: [Embedding(minilm, [[1], [2]], lambda: 1 / 0), Embedding(minilm, [[3]])]
    )
    assert (faulty.wait().finish_reason, sound.wait().finish_reason) == ("error", "stop")


JOBS = [(ids, {"max_tokens": 36, "ignore_eos": True, "seed": 1}) for ids in random_ids([1, 16, 17, 30, 30])]


@pytest.fixture(scope="module")
def answered_alone():
    with hosting(FLAN) as model:
        return [Answer(model, prompt, **options).wait() for prompt, options in JOBS]


TIGHT = {"kv_cache_tokens": 176, "draft": "none"}  # accepted drafts would end requests before the pool fills


@pytest.mark.parametrize("settings", [{}, TIGHT, {**TIGHT, "swap_tokens": 512}])
@pytest.mark.usefixtures("steady_pace")
def test_an_answer_has_the_same_bits_batched_recomputed_or_swapped(answered_alone, settings):
    with hosting(FLAN, threads=2, **settings) as model:
        together = run_together(model, JOBS)
        state = model.snapshot()
    assert [(each.token_ids, each.logprobs) for each in together] == [(a.token_ids, a.logprobs) for a in answered_alone]
    assert (state.preemptions_total > 0, state.swap_outs_total > 0) == (bool(settings), "swap_tokens" in settings)
    assert (state.kv_usage, state.swap_usage, state.memory_bytes["kv_cached"]) == (0, 0, 0)
    assert max(each.progress.concurrency for each in together) > 1


def test_a_source_and_its_answer_each_have_a_context_but_share_the_cache():
    with hosting(FLAN, max_context=40, kv_cache_tokens=64) as model:
        assert len(Answer(model, [5] * 16, ignore_eos=True).wait().token_ids) == 39
        assert len(Answer(model, [5] * 40, ignore_eos=True).wait().token_ids) == 15
        with pytest.raises(InvalidRequestError, match=r"41 tokens.*at most 40"):
            Answer(model, [5] * 41)
        cancelled = Answer(model, [5] * 40, model.cancel, ignore_eos=True).wait()
        assert (cancelled.finish_reason, model.snapshot().kv_usage) == ("abort", 0)


def test_a_forced_first_token_opens_the_answer(tmp_path):
    def answer(source, **options):
        with hosting(source) as model:
            return Answer(
                model, model.tokenizer.encode("Name a colour."), temperature=0, ignore_eos=True, **options
            ).wait()

    free = answer(FLAN, max_tokens=4)
    config = {"decoder_start_token_id": 0, "forced_bos_token_id": free.token_ids[0]}
    forced = answer(variant_of(FLAN, tmp_path / "forced", {"generation_config.json": config}), max_tokens=3)
    assert forced.logprobs == free.logprobs[1:]
    with pytest.raises(ModelError, match="forced_bos_token_id"):
        answer(variant_of(FLAN, tmp_path / "wrong", {"generation_config.json": {"forced_bos_token_id": 10**6}}))


def test_the_plan_agrees_with_what_is_loaded(minilm):
    result = plan(Settings(models=(ModelSettings(source=MINILM), ModelSettings(source=FLAN))), 8 << 30)
    encoder, translator = result.models
    assert (result.fits, encoder.kv_cache_tokens, encoder.max_users, encoder.max_context) == (True, 0, None, 256)
    assert encoder.weight_bytes == pytest.approx(minilm.info.weight_bytes, rel=0.01)
    assert translator.kv_cache_tokens == 16 * (512 + 512)

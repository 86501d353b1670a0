"""One loaded model, as the server and the Python API use it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokenmill.cache.allocation import last_turn_ends
from tokenmill.config.settings import ModelSettings
from tokenmill.engine.base import BaseBatcher, Work
from tokenmill.engine.generation import Generation
from tokenmill.errors import AbortedError, InvalidRequestError, PromptTooLongError
from tokenmill.llm.checks import check_token_ids, require_task
from tokenmill.llm.encoder_tasks import EncoderTasks
from tokenmill.llm.image_prompts import ImagePrompts
from tokenmill.llm.request import EncoderRequest
from tokenmill.ops.cache import BLOCK_TOKENS, blocks_for
from tokenmill.scheduler import Sequence
from tokenmill.text import Tokenizer
from tokenmill.types.caller import ANYONE, Caller
from tokenmill.types.observation import EngineSnapshot, ModelInfo, Task
from tokenmill.types.request import Constraint, EncoderTask, Output, Progress, Prompt
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

T = TypeVar("T")


@dataclass(eq=False)
class ServedModel:
    """Any thread may use it. Callers go through `llm.request`, which submits and cancels for them."""

    info: ModelInfo
    settings: ModelSettings  # A reload may change those that the engine does not read, such as the sampling.
    tokenizer: Tokenizer
    _batcher: BaseBatcher[Any] | None  # It is None unless the model is loaded.
    _wake_engine: Callable[[], None]
    _encoder: EncoderTasks | None  # Only an encoder-only model has these.
    _decoder_opening: tuple[int, ...]  # An encoder-decoder model's answer begins with these tokens.
    images: ImagePrompts | None = None  # Only a model that takes images has these.
    _last_snapshot: EngineSnapshot = field(default_factory=EngineSnapshot, init=False)

    @property
    def batcher(self) -> BaseBatcher[Any]:
        if (batcher := self._batcher) is None:
            raise AbortedError
        return batcher

    def unload(self) -> None:
        """Lets go of all that is large, since records and samplers may refer to the model for a while yet."""
        self.batcher.shut_down(None)
        self._last_snapshot = self.snapshot()
        self._batcher = self._encoder = self.images = None
        del self.tokenizer

    def encoder(self, task: Task) -> EncoderTasks:
        """Gives what makes the tasks of an EncoderRequest. Refuses if the model was not made for `task`."""
        require_task(self.info, task)
        assert self._encoder is not None
        return self._encoder

    def new_generation(
        self,
        prompt: Prompt,
        params: SamplingParams,
        on_output: Callable[[Output], None],
        *,
        timeline: Timeline | None = None,
        constraint: Constraint | None = None,
        group: object = None,
        caller: Caller = ANYONE,
    ) -> Generation:
        """Checks one choice and makes it ready to be submitted.

        The choices of one request have the same `group`, which makes all but the first give way to other requests.
        """
        self.check(prompt, params)
        progress = Progress(
            prompt_tokens=len(prompt.ids), image_tokens=prompt.image_tokens, timeline=timeline or Timeline()
        )
        if self.info.is_encoder_decoder:
            sequence = Sequence(self._decoder_start(prompt), prompt.ids, group=group, caller=caller, progress=progress)
        else:
            sequence = Sequence(
                prompt.ids,
                images=prompt.images,
                is_scored=params.prompt_logprobs,
                turn_ends=last_turn_ends(prompt.ids, self.tokenizer.end_ids),
                group=group,
                caller=caller,
                progress=progress,
            )
        max_length = min(self.info.max_context, self._cache_room(prompt))
        return Generation(sequence, params, constraint, on_output, self.tokenizer, self.info.vocab_size, max_length)

    def submit(self, work: Work) -> None:
        """Either raises a RequestError, or `work.on_output` will get outputs until one has a finish reason."""
        self.batcher.add(work)
        self._wake_engine()

    def check(self, prompt: Prompt, params: SamplingParams) -> None:
        """Refuses a prompt or parameters that this model cannot take."""
        info = self.info
        require_task(info, "generate")
        if not prompt.ids:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.", param="prompt")
        check_token_ids(info, [*prompt.ids, *prompt.decoder_ids], "prompt")
        check_token_ids(info, [*params.logit_bias], "logit_bias")
        check_token_ids(info, params.stop_token_ids, "stop_token_ids")
        if params.top_logprobs > info.vocab_size:
            raise InvalidRequestError(f"The model has only {info.vocab_size} tokens.", param="top_logprobs")
        if prompt.images and params.prompt_logprobs:
            raise InvalidRequestError("A prompt with images has no log-probabilities.", param="prompt_logprobs")
        if info.is_encoder_decoder:
            self._check_source(prompt, params)
        self._check_length(prompt)

    def run(
        self, task: EncoderTask[T], check_wanted: Callable[[], None] | None = None, caller: Caller = ANYONE
    ) -> list[T]:
        """Runs an encoder's task and waits for its results. If `check_wanted` raises meanwhile, it is cancelled."""
        if not task.inputs:
            return []
        request = EncoderRequest(self, task)
        request.caller = caller
        for _ in request.events(check_wanted):
            pass
        return request.results

    def cancel(self, work: Work) -> None:
        if batcher := self._batcher:
            batcher.cancel(work)

    def snapshot(self) -> EngineSnapshot:
        return batcher.snapshot() if (batcher := self._batcher) else self._last_snapshot

    def _check_source(self, prompt: Prompt, params: SamplingParams) -> None:
        """The prompt and the answer each have a context of their own."""
        if params.prompt_logprobs:
            message = "An encoder-decoder model does not predict its prompt, so the prompt has no log-probabilities."
            raise InvalidRequestError(message, param="echo")
        if len(prompt.ids) > self.info.max_context:
            most = self.info.max_context
            raise _too_long(len(prompt.ids), most, f"the model's encoder reads at most {most}")

    def _check_length(self, prompt: Prompt) -> None:
        info = self.info
        length = len(self._decoder_start(prompt) if info.is_encoder_decoder else prompt.ids)
        if length >= info.max_context:
            limit = f"the model's maximum context length is {info.max_context} tokens, the answer included"
            raise _too_long(length, info.usable_context - 1, f"{limit} (--max-context)", prompt.image_tokens)
        if length >= self._cache_room(prompt):
            limit = f"the KV cache holds {info.kv_cache_tokens} tokens, the answer included"
            raise _too_long(
                len(prompt.ids), info.usable_context - 1, f"{limit} (--kv-cache-tokens)", prompt.image_tokens
            )

    def _cache_room(self, prompt: Prompt) -> int:
        """Counts the tokens that the cache has room for, beside the blocks that an encoder's input takes."""
        source_blocks = blocks_for(len(prompt.ids)) if self.info.is_encoder_decoder else 0
        return self.info.kv_cache_tokens - source_blocks * BLOCK_TOKENS

    def _decoder_start(self, prompt: Prompt) -> tuple[int, ...]:
        """Puts the model's own opening before the decoder's ids, unless they begin with it."""
        given, opening = tuple(prompt.decoder_ids), self._decoder_opening
        return given if given[:1] == opening[:1] else opening + given


def _too_long(num_tokens: int, max_tokens: int, limit: str, image_tokens: int = 0) -> PromptTooLongError:
    message = f"The prompt has {num_tokens} tokens, but {limit}. Shorten the prompt."
    if image_tokens:
        message += f" Its images take {image_tokens} tokens: send fewer, or lower --max-image-tokens."
    return PromptTooLongError(message, num_tokens=num_tokens, max_tokens=max_tokens)

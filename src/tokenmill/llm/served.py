"""One loaded model, as the server and the Python API use it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill.cache.allocation import last_turn_ends
from tokenmill.config.settings import ModelSettings
from tokenmill.engine.base import BaseBatcher
from tokenmill.engine.encoder_batcher import EncoderWork
from tokenmill.engine.generation import Generation
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.checks import check_token_ids, require_task
from tokenmill.llm.encoder_tasks import EncoderTasks
from tokenmill.llm.request import EncoderRequest
from tokenmill.ops.cache import BLOCK_TOKENS, blocks_for
from tokenmill.scheduler import Sequence
from tokenmill.text import Tokenizer
from tokenmill.types.observation import EngineSnapshot, ModelInfo, Task
from tokenmill.types.request import AnyRequest, EncoderTask, Request

T = TypeVar("T")


@dataclass(frozen=True)
class ServedModel:
    """This is a loaded model, which any thread may use."""

    info: ModelInfo
    settings: ModelSettings
    tokenizer: Tokenizer
    _batcher: BaseBatcher[Any]
    _wake_engine: Callable[[], None]
    _encoder: EncoderTasks | None  # Only an encoder-only model has these.
    _decoder_opening: tuple[int, ...]  # An encoder-decoder model's answer begins with these tokens.

    def encoder(self, task: Task) -> EncoderTasks:
        """Makes the tasks of EncoderRequests. Refuses if the model was not made for `task`."""
        require_task(self.info, task)
        assert self._encoder is not None
        return self._encoder

    def submit(self, request: AnyRequest) -> None:
        """Either raises a RequestError, or `request.on_output` will get outputs until one has a finish reason."""
        self._batcher.add(self._generation(request) if isinstance(request, Request) else EncoderWork(request))
        self._wake_engine()

    def check(self, request: Request) -> None:
        """Refuses what `submit` would refuse, but for a full queue."""
        info, params = self.info, request.params
        require_task(info, "generate")
        if not request.prompt_ids:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.", param="prompt")
        check_token_ids(info, [*request.prompt_ids, *request.decoder_ids], "prompt")
        check_token_ids(info, [*params.logit_bias], "logit_bias")
        check_token_ids(info, params.stop_token_ids, "stop_token_ids")
        if params.top_logprobs > info.vocab_size:
            raise InvalidRequestError(f"The model has only {info.vocab_size} tokens.", param="top_logprobs")
        if info.is_encoder_decoder:
            self._check_source(request)
        self._check_length(request)

    def run(self, task: EncoderTask[T], check_wanted: Callable[[], None] | None = None) -> list[T]:
        """Runs an encoder's task and waits for its results. If `check_wanted` raises meanwhile, it is cancelled."""
        if not task.inputs:
            return []
        request = EncoderRequest(self, task)
        for _ in request.events(check_wanted):
            pass
        return request.results

    def cancel(self, request: AnyRequest) -> None:
        self._batcher.cancel(request)

    def snapshot(self) -> EngineSnapshot:
        return self._batcher.snapshot()

    def _generation(self, request: Request) -> Generation:
        self.check(request)
        if self.info.is_encoder_decoder:
            sequence = Sequence(self._decoder_start(request), request.prompt_ids, group=request.group, progress=request)
        else:
            sequence = Sequence(
                request.prompt_ids,
                is_scored=request.params.prompt_logprobs,
                turn_ends=last_turn_ends(request.prompt_ids, self.tokenizer.end_ids),
                group=request.group,
                progress=request,
            )
        max_length = min(self.info.max_context, self._cache_room(request))
        return Generation(request, sequence, self.tokenizer, self.info.vocab_size, max_length)

    def _check_source(self, request: Request) -> None:
        """The prompt and the answer each have a context of their own."""
        if request.params.prompt_logprobs:
            message = "An encoder-decoder model does not predict its prompt, so the prompt has no log-probabilities."
            raise InvalidRequestError(message, param="echo")
        if len(request.prompt_ids) > self.info.max_context:
            raise _too_long(len(request.prompt_ids), f"the model's encoder reads at most {self.info.max_context}")

    def _check_length(self, request: Request) -> None:
        info = self.info
        length = len(self._decoder_start(request) if info.is_encoder_decoder else request.prompt_ids)
        if length >= info.max_context:
            limit = f"the model's maximum context length is {info.max_context} tokens, the answer included"
            raise _too_long(length, f"{limit} (--max-context)")
        if length >= self._cache_room(request):
            limit = f"the KV cache holds {info.kv_cache_tokens} tokens, the answer included"
            raise _too_long(len(request.prompt_ids), f"{limit} (--kv-cache-tokens)")

    def _cache_room(self, request: Request) -> int:
        """Counts the tokens that the KV cache holds beside the blocks that an encoder's input takes."""
        source_blocks = blocks_for(len(request.prompt_ids)) if self.info.is_encoder_decoder else 0
        return self.info.kv_cache_tokens - source_blocks * BLOCK_TOKENS

    def _decoder_start(self, request: Request) -> tuple[int, ...]:
        given, opening = tuple(request.decoder_ids), self._decoder_opening
        return given if given[:1] == opening[:1] else opening + given


def _too_long(num_tokens: int, limit: str) -> InvalidRequestError:
    message = f"The prompt has {num_tokens} tokens, but {limit}. Shorten the prompt."
    return InvalidRequestError(message, param="prompt", code="context_length_exceeded")

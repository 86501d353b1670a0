"""The Python API."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import EngineError, InvalidRequestError
from tokenmill.images.parts import ImageReader
from tokenmill.llm import prompts
from tokenmill.llm.checks import check_token_ids
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.encoder_tasks import DEFAULT_CANDIDATES, rank
from tokenmill.llm.host import ModelHost
from tokenmill.llm.options import ChatOptions, GenerateOptions, split_options
from tokenmill.llm.params import sampling_params
from tokenmill.llm.request import Request
from tokenmill.llm.served import ServedModel
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.completion import Completion
from tokenmill.types.predictions import MaskCandidate, RankedDocument
from tokenmill.types.strategy import Strategy
from tokenmill.types.timeline import now

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_MAX_QUEUE = 1_000_000  # A program's own list of prompts is not an overload.


class LLM:
    """A loaded model. Calls from several threads are batched together.

    `model` is a Hugging Face name, a folder or a file. The other arguments mean what the flags of the same names do.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        spec: str | os.PathLike[str] | None = None,
        weights: str = ModelSettings.weights,
        delta_ratio: float = ModelSettings.delta_ratio,
        kv_cache: str = ModelSettings.kv_cache,
        kv_cache_tokens: int | None = None,
        swap_tokens: int = ModelSettings.swap_tokens,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_gib: float = ModelSettings.cache_dir_gib,
        max_context: int | None = None,
        max_image_tokens: int | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        max_concurrent: int = ModelSettings.max_concurrent,
        strategy: str | Mapping[str, Any] | None = None,
        ignore_generation_config: bool = False,
        draft: str | os.PathLike[str] = ModelSettings.draft,
        encoder_template: str | None = None,
        decoder_template: str | None = None,
        cpu_layers: int = ModelSettings.cpu_layers,
        cpu_experts: bool = ModelSettings.cpu_experts,
        host_weights: str = ModelSettings.host_weights,
        host_kv_cache: str = ModelSettings.host_kv_cache,
        host_kv_cache_percent: int = ModelSettings.host_kv_cache_percent,
        host_embeddings: bool = ModelSettings.host_embeddings,
        device_memory_gib: float | None = None,
        threads: int | None = None,
        devices: str = Settings.devices,
    ) -> None:
        settings = ModelSettings(
            source=os.fspath(model),
            spec=None if spec is None else Path(spec),
            weights=weights,
            delta_ratio=delta_ratio,
            kv_cache=kv_cache,
            kv_cache_tokens=kv_cache_tokens,
            swap_tokens=swap_tokens,
            cache_dir=None if cache_dir is None else Path(cache_dir),
            cache_dir_gib=cache_dir_gib,
            max_context=max_context,
            max_image_tokens=max_image_tokens,
            mmproj=None if mmproj is None else Path(mmproj),
            max_concurrent=max_concurrent,
            max_queue=_MAX_QUEUE,
            draft=os.fspath(draft),
            encoder_template=encoder_template,
            decoder_template=decoder_template,
            cpu_layers=cpu_layers,
            cpu_experts=cpu_experts,
            host_weights=host_weights,
            host_kv_cache=host_kv_cache,
            host_kv_cache_percent=host_kv_cache_percent,
            host_embeddings=host_embeddings,
            device_memory_gib=device_memory_gib,
            strategy=None if strategy is None else Strategy.parse(strategy),
            ignore_generation_config=ignore_generation_config,
        )
        host = ModelHost(Settings(models=(settings,), threads=threads, devices=devices))
        self._models = host.models
        self._close = weakref.finalize(self, host.close)

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[GenerateOptions]) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Unpack[GenerateOptions]) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of prompts runs as one batch and gives a list."""
        is_single = _is_single(prompt)
        request = self._text_request([prompt] if is_single else prompt, options)
        completions = request.completions() if request.num_choices else []
        return completions[0] if is_single else completions

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Completion:
        """Answer a conversation, given as `{"role": ..., "content": ...}` messages.

        A content may be a list of parts: `{"type": "text", "text": ...}`, and `{"type": "image", "image": ...}` with a
        file's bytes, a `pathlib.Path` or a Pillow image. OpenAI's `image_url` parts with a data URL work too.
        """
        return self._chat_request(messages, options).completions()[0]

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Iterator[str]:
        """Do as `generate` does for one prompt, but give the text piece by piece. Leaving the loop stops the work."""
        yield from _pieces(self._text_request([prompt], options))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Iterator[str]:
        """Do as `chat` does, but give the text piece by piece. Reasoning and tool calls are left out."""
        yield from _pieces(self._chat_request(messages, options))

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Give the token ids that `generate` makes of a text."""
        if not isinstance(text, str):
            raise InvalidRequestError("tokenize takes a string.", param="text")
        return self._model.tokenizer.encode(text, add_special=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Give the text of these tokens, with special tokens spelt out."""
        if isinstance(ids := _text_or_ids(token_ids, "token_ids"), str):
            raise InvalidRequestError("detokenize takes a list of token ids.", param="token_ids")
        check_token_ids(self._model.info, ids, "token_ids")
        return self._model.tokenizer.decode(ids, keep_special=True)

    def embed(
        self,
        text: Prompt | Sequence[Prompt],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """Embed a text or a list of token ids. A list of either gives a matrix, with a row for each.

        An input that is too long is refused, unless `truncate` is set. `dimensions` keeps only the leading values.
        `prompt_name` chooses which of the model's prompts goes before each text, such as "query" or "document".
        """
        model, is_single = self._model, _is_single(text)
        given: Any = [text] if is_single else text
        inputs = [_text_or_ids(each, "input") for each in given]
        encoder = model.encoder("embed")
        truncate_to = model.info.max_context if truncate else None
        vectors = model.run(encoder.embedding(inputs, truncate_to, dimensions, encoder.prompt_named(prompt_name)))
        return vectors[0] if is_single else np.array(vectors, np.float32).reshape(-1, dimensions or encoder.dimensions)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[RankedDocument]:
        """Score each document against the query with a cross-encoder. The best comes first."""
        if not _is_list(documents) or not all(isinstance(text, str) for text in (query, *documents)):
            raise InvalidRequestError("rerank takes a string and a list of strings.", param="documents")
        model = self._model
        task = model.encoder("rerank").ranking(query, documents, model.info.max_context if truncate else None)
        return rank(model.run(task))

    def fill_mask(self, text: Prompt, *, top_k: int = DEFAULT_CANDIDATES) -> list[list[MaskCandidate]]:
        """Give the likeliest tokens for each mask in the text, the best first."""
        model = self._model
        (masks,) = model.run(model.encoder("fill-mask").mask_filling(_text_or_ids(text, "input"), top_k))
        return masks

    def close(self) -> None:
        """Stop the engine and free the model's memory. This also happens when the object is collected."""
        self._close()
        for name in self._models:  # The registry holds the last reference to the weights.
            self._models.remove(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _model(self) -> ServedModel:
        for model in self._models.values():
            return model
        raise EngineError("The model has been closed.")

    def _text_request(self, texts: Iterable[Prompt], options: GenerateOptions) -> Request:
        started, model = now(), self._model
        sampling, output_constraint = split_options(options, GenerateOptions)
        params = sampling_params(sampling, model)
        encoded = [prompts.from_text(model, _text_or_ids(text, "prompt")) for text in texts]
        request = Request(model, encoded, params, answer_format=AnswerFormat(model.tokenizer, output_constraint))
        request.timeline.started = request.timeline.received = started  # Tokenising counts as validation.
        # The engine is this program's own, so the whole list goes in, and no place stays empty until this thread wakes.
        request.max_in_engine = len(encoded)
        return request

    def _chat_request(self, messages: Messages, options: ChatOptions) -> Request:
        model = self._model
        sampling, output_constraint = split_options(options, ChatOptions)
        params = sampling_params(sampling, model)
        parallel = options.get("parallel_tool_calls") is not False
        tools = parse_tools(options.get("tools"), options.get("tool_choice"), parallel=parallel)
        variables = options.get("chat_template_kwargs") or {}
        continues = bool(options.get("continue_final_message"))
        budget = options.get("reasoning_budget_tokens")
        conversation = Conversation(_checked(messages), tools, output_constraint, variables, continues, budget)
        return Request(model, conversation, params)


def served_model(llm: LLM) -> ServedModel:
    """Lets the rest of the Python API build on the loaded model, without making that public."""
    return llm._model


def _pieces(request: Request) -> Iterator[str]:
    with closing(request.events()) as events:
        for event in events:
            if text := event.text:
                yield text


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)


def _is_single(prompts: Prompt | Sequence[Prompt]) -> bool:
    return not _is_list(prompts) or (len(prompts) > 0 and isinstance(prompts[0], Integral))


def _text_or_ids(prompt: Prompt, param: str) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if not _is_list(prompt) or not all(isinstance(token, Integral) for token in prompt):
        message = f"The {param} is a string or a list of token ids; messages go to chat()."
        raise InvalidRequestError(message, param=param)
    return [int(token) for token in prompt]


def _checked(messages: Messages) -> Messages:
    if not (_is_list(messages) and len(messages) and all(map(_is_message, messages))):
        expected = 'a list of messages such as {"role": "user", "content": "Hello"}'
        raise InvalidRequestError(f"A conversation is {expected}.", param="messages")
    images = ImageReader()
    return [images.message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": str() | list()} | {"role": "assistant", "tool_calls": [_, *_]}:
            return True
    return False

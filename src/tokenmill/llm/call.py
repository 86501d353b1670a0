"""A request whose answer the caller's own thread waits for, as the Python API and the commands do."""

from collections.abc import Iterator
from queue import SimpleQueue

import numpy as np

from tokenmill.errors import EngineError
from tokenmill.llm.served import ServedModel
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.reader import AnswerReader, Part, calls_in, text_of
from tokenmill.types.completion import Completion
from tokenmill.types.request import Constraint, FinishReason, Output, Prompt, Request
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

_REPORTED_STAGES = ("validation", "queue", "prefill", "decode")


class Call:
    """Submitted as it is made, so several made in a row run as one batch."""

    def __init__(
        self,
        model: ServedModel,
        prompt: Prompt,
        params: SamplingParams,
        timeline: Timeline | None = None,
        *,
        answer_format: AnswerFormat | None = None,
        constraint: Constraint | None = None,
        group: object = None,
    ) -> None:
        """Pass a `timeline` that was started before the prompt was tokenised, to have that time counted.

        With an `answer_format`, reasoning and tool calls are kept apart from the text.
        """
        timeline = timeline or Timeline()
        timeline.received = timeline.started
        self._model = model
        self._arrivals: SimpleQueue[Output] = SimpleQueue()
        self._outputs: list[Output] = []
        self._reader = AnswerReader(answer_format or AnswerFormat(model.tokenizer))
        self._parts: list[Part] = []
        self.request = Request(prompt.ids, params, self._arrivals.put, timeline, prompt.decoder_ids, constraint, group)
        model.submit(self.request)

    @property
    def text(self) -> str:
        """So far."""
        return text_of(self._parts, "content")

    @property
    def token_ids(self) -> list[int]:
        return [token for output in self._outputs for token in output.token_ids]

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._outputs[-1].finish_reason if self._outputs else None

    def cancel(self) -> None:
        self._model.cancel(self.request)

    def pieces(self) -> Iterator[str]:
        """The rest of the text, as it comes."""
        try:
            while not self.finish_reason:
                output = self._arrivals.get()
                self._outputs.append(output)
                if output.finish_reason in ("error", "abort"):
                    raise output.error or EngineError("The model was closed before the answer was complete.")
                self._parts += (parts := self._reader.read(output))
                if text := text_of(parts, "content"):
                    yield text
        finally:  # also on Ctrl-C, or when the caller stops reading
            self.cancel()

    def complete(self) -> Completion:
        for _ in self.pieces():
            pass
        logits = [output.logits for output in self._outputs if output.logits is not None]
        top = [dict(alternatives) for output in self._outputs for alternatives in output.top_logprobs]
        scores = self._outputs[0].prompt_logprobs
        stages = self.request.timeline.stages()
        return Completion(
            text=self.text,
            token_ids=self.token_ids,
            logprobs=[logprob for output in self._outputs for logprob in output.logprobs],
            finish_reason=self._reader.finish_reason or "length",
            prompt_tokens=len(self.request.prompt_ids),
            cached_tokens=self.request.cached_tokens,
            timings={stage: stages[stage] for stage in _REPORTED_STAGES},
            logits=np.concatenate(logits) if logits else None,
            top_logprobs=top if self.request.params.top_logprobs else None,
            prompt_logprobs=scores.logprobs if scores else None,
            reasoning=text_of(self._parts, "reasoning"),
            tool_calls=calls_in(self._parts),
        )

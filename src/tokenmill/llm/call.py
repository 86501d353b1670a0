"""A request whose answer the caller's own thread waits for, as the Python API and the commands do."""

from collections.abc import Iterator
from queue import SimpleQueue

import numpy as np

from tokenmill.errors import EngineError
from tokenmill.llm.served import ServedModel
from tokenmill.types.completion import Completion
from tokenmill.types.request import FinishReason, Output, Prompt, Request
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

_REPORTED_STAGES = ("validation", "queue", "prefill", "decode")


class Call:
    """Submitted as it is made, so several made in a row run as one batch."""

    def __init__(
        self, model: ServedModel, prompt: Prompt, params: SamplingParams, timeline: Timeline | None = None
    ) -> None:
        """Pass a `timeline` that was started before the prompt was tokenised, to have that time counted."""
        timeline = timeline or Timeline()
        timeline.received = timeline.started
        self._model = model
        self._arrivals: SimpleQueue[Output] = SimpleQueue()
        self._outputs: list[Output] = []
        self.request = Request(prompt.ids, params, self._arrivals.put, timeline, decoder_ids=prompt.decoder_ids)
        model.submit(self.request)

    @property
    def text(self) -> str:
        """So far."""
        return "".join(output.text for output in self._outputs)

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
                if output.text:
                    yield output.text
        finally:  # also on Ctrl-C, or when the caller stops reading
            self.cancel()

    def complete(self) -> Completion:
        for _ in self.pieces():
            pass
        logits = [output.logits for output in self._outputs if output.logits is not None]
        stages = self.request.timeline.stages()
        return Completion(
            text=self.text,
            token_ids=self.token_ids,
            logprobs=[logprob for output in self._outputs for logprob in output.logprobs],
            finish_reason="stop" if self.finish_reason == "stop" else "length",
            prompt_tokens=len(self.request.prompt_ids),
            cached_tokens=self.request.cached_tokens,
            timings={stage: stages[stage] for stage in _REPORTED_STAGES},
            logits=np.concatenate(logits) if logits else None,
        )

"""What the Python API, the commands and every protocol ask of a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

from tokenmill.engine.encoder_batcher import EncoderWork
from tokenmill.engine.generation import Generation
from tokenmill.llm.base_request import Arrival, BaseRequest
from tokenmill.llm.conversation import Conversation, constraint_maker
from tokenmill.llm.events import Event, whole_answers
from tokenmill.model.vision import Pixels
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.reader import AnswerReader, Part, calls_in, text_of
from tokenmill.types.completion import Completion
from tokenmill.types.request import Constraint, EncoderTask, Output, Progress, Prompt
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline, now

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

T = TypeVar("T")

_REPORTED_STAGES = ("validation", "queue", "image_encoding", "prefill", "decode")


class Request(BaseRequest):
    """Asks for `n` answers to a conversation, or `n` continuations of each of some prompts.

    The choices are numbered prompt by prompt. Until `prepare` has run, a step such as answering from documents may
    still replace the `input`. A conversation implies the format of its answer, so `answer_format` is for prompts.
    """

    def __init__(
        self,
        model: "ServedModel",
        input: Conversation | Sequence[Prompt],
        params: SamplingParams,
        *,
        n: int = 1,
        answer_format: AnswerFormat | None = None,
    ) -> None:
        super().__init__(model, 1 if isinstance(input, Conversation) else len(input), n)
        self.input = input
        self.params = params
        self.footer = ""  # This text follows each answer that is free text, and neither a call nor constrained output.
        self.fixed_answer = ""  # If a step sets this, it is the answer of every choice, and the model is not run.
        self.prompts: Sequence[Prompt] = ()  # `prepare` fills this in.
        self._format = answer_format or AnswerFormat(model.tokenizer)
        self._constraints: list[Constraint | None] = []
        self._readers: list[AnswerReader] = []
        self._examples: list[list[int]] = []
        self._pixels: dict[bytes, Pixels] = {}
        self._group = object()

    def prepare(self) -> None:
        """Applies the chat template, compiles the grammar, and refuses what the model cannot take."""
        if self.prompts:
            return
        if isinstance(self.input, Conversation):
            prompt, self._format = self.input.encode(self.model)
            prompts: Sequence[Prompt] = [prompt]
        else:
            prompts = self.input
        new_constraint = constraint_maker(self.model, prompts[0], self._format, self.params)
        # Submitting checks a prompt too, but for all but the first that is too late: a stream has begun by then.
        if len(prompts) > 1 or prompts[0].images:
            for prompt in prompts:
                self.model.check(prompt, self.params)
        for prompt in (each for each in prompts if each.images):
            self._prepare_images(prompt)
        self._constraints = [new_constraint() for _ in range(self.num_choices)]
        self._readers = [AnswerReader(self._format) for _ in range(self.num_choices)]
        if self.model.settings.draft != "none":
            self._examples = self._format.example_calls()
        self.prompts = prompts

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(prompt.ids) + len(prompt.decoder_ids) for prompt in self.prompts)

    def submit(self, deliver: Callable[[Arrival], None] | None = None) -> None:
        if not self.fixed_answer:
            super().submit(deliver)
        elif not self.choices:
            self.prepare()
            self.choices = {choice: Progress(timeline=self.timeline) for choice in range(self.num_choices)}
            for choice in self.choices:
                (deliver or self._deliver)((choice, Output(text=self.fixed_answer, finish_reason="stop")))

    def accept(self, arrivals: list[Arrival]) -> list[Arrival]:
        if not self.fixed_answer:
            return super().accept(arrivals)
        if arrivals[-1][0] == self.num_choices - 1:
            self._end(*arrivals[-1])
        return arrivals

    def read(self, arrivals: Sequence[Arrival]) -> list[Event]:
        events = []
        for choice, output in arrivals:
            reader = self._readers[choice]
            parts = reader.read(output)
            if reader.finish_reason and self.footer and not (reader.num_calls or self._format.output_constraint):
                parts.append(Part("content", self.footer))
            events.append(
                Event(
                    choice,
                    parts,
                    reader.finish_reason,
                    output.token_ids,
                    output.logprobs,
                    output.top_logprobs,
                    output.logits,
                    output.prompt_logprobs,
                )
            )
        return events

    def completions(self, check_wanted: Callable[[], None] | None = None) -> list[Completion]:
        """Waits for all choices, and gives each as the Python API does."""
        return [self._completion(answer) for answer in whole_answers(self.events(check_wanted))]

    @property
    def reasoning_tokens(self) -> int:
        """Counts the tokens of reasoning among those that have been read."""
        return sum(reader.reasoning_tokens for reader in self._readers)

    def _prepare_images(self, prompt: Prompt) -> None:
        images = self.model.images
        assert images is not None
        if images.tower.loaded is None:
            images.tower.load()
            self.timeline.loaded = now()
        self._pixels |= images.pixels(prompt, self.caller.cache_salt, self.raise_if_cancelled)

    def _new_choice(self, choice: int, on_output: Callable[[Output], None], timeline: Timeline) -> Generation:
        prompt_index, copy = divmod(choice, self.n)
        prompt, params = self.prompts[prompt_index], self.params
        if copy and params.seed is not None:  # With the same seed, all choices of a prompt would be alike.
            params = replace(params, seed=(params.seed + copy) % 2**64)
        generation = self.model.new_generation(
            prompt,
            params,
            on_output,
            timeline=timeline,
            constraint=self._constraints[choice],
            group=self._group,
            caller=self.scheduled_as,
        )
        generation.author, generation.examples, generation.pixels = self.author, self._examples, self._pixels
        return generation

    def _completion(self, answer: Event) -> Completion:
        progress = self.choices[answer.choice]
        stages = progress.timeline.stages()
        return Completion(
            text=answer.text,
            token_ids=list(answer.token_ids),
            logprobs=list(answer.logprobs),
            finish_reason=answer.finish_reason or "length",
            prompt_tokens=progress.prompt_tokens,
            cached_tokens=progress.cached_tokens,
            timings={stage: stages[stage] for stage in _REPORTED_STAGES if stage != "image_encoding" or self._pixels},
            logits=answer.logits,
            top_logprobs=[dict(each) for each in answer.top_logprobs] if self.params.top_logprobs else None,
            prompt_logprobs=answer.prompt_logprobs.logprobs if answer.prompt_logprobs else None,
            reasoning=text_of(answer.parts, "reasoning"),
            tool_calls=calls_in(answer.parts),
        )


class EncoderRequest(BaseRequest, Generic[T]):
    """Asks an encoder-only model for a result for each input of a task. Its only event says that all are there."""

    def __init__(self, model: "ServedModel", task: EncoderTask[T]) -> None:
        super().__init__(model)
        self.results: list[T] = []  # The engine appends to it, one input after the other.
        self._task = task

    def prepare(self) -> None:
        """A task is tokenised and checked as it is made, so nothing is left to do."""

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(each.token_ids) for each in self._task.inputs)

    def read(self, arrivals: Sequence[Arrival]) -> list[Event]:
        return [Event(choice, finish_reason="stop") for choice, _ in arrivals]

    def _new_choice(self, choice: int, on_output: Callable[[Output], None], timeline: Timeline) -> EncoderWork[T]:
        work = EncoderWork(self._task, on_output, timeline, self.scheduled_as)
        self.results = work.results
        return work


class EmptyRequest(BaseRequest):
    """Asks for nothing, and so is complete from the start. Ollama's clients send one to have a model loaded."""

    def __init__(self, model: "ServedModel") -> None:
        super().__init__(model, num_prompts=0)
        self.is_over = self.is_complete = True

    def prepare(self) -> None:
        """There is nothing to prepare."""

    @property
    def num_prompt_tokens(self) -> int:
        return 0

    def read(self, arrivals: Sequence[Arrival]) -> list[Event]:
        return []

    def _new_choice(self, choice: int, on_output: Callable[[Output], None], timeline: Timeline) -> NoReturn:
        raise AssertionError("An empty request has no choices.")

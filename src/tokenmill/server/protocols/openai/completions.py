"""`/v1/completions`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field, PlainValidator
from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.llm import prompts
from tokenmill.llm.checks import check_prompt_chars, check_token_ids
from tokenmill.llm.events import Event, whole_answers
from tokenmill.llm.infill import Infill
from tokenmill.llm.request import Request
from tokenmill.server.body import MAX_BODY_BYTES
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.schema import TextsOrIds
from tokenmill.server.wire.bodies import ChoicesBody, TopCount
from tokenmill.server.wire.choices import ChoicesWriter, LogitsFields, ReplyHead, logits_fields, must_be_sent
from tokenmill.server.wire.logprobs import CompletionLogprobs, CompletionScorer
from tokenmill.server.wire.requests import output_constraint_of, sampling_params
from tokenmill.server.wire.unsupported import refuse_unsupported
from tokenmill.server.wire.usage import Timings, Usage, timings, usage
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.completion import AnswerEnd
from tokenmill.types.query import Query
from tokenmill.types.request import Prompt

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

DEFAULT_COMPLETION_TOKENS = 16
MAX_CHOICES = 2048  # This bounds `n` times the number of prompts.
MAX_ECHOED_LOGPROBS = 2**21  # One reply lists at most this many, alternatives included.


def _prompt_list(prompt: object) -> list[str | list[int]]:
    is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    given: Any = prompt if is_list else [prompt]
    if len(given) > MAX_CHOICES:
        raise ValueError(f"a list may hold {MAX_CHOICES} prompts, not {len(given)}")
    if all(isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int}) for each in given):
        return list(given)
    raise ValueError("must be a string, a list of token ids, or a list of either")


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompt_list, json_schema_input_type=TextsOrIds)]
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # With `echo`, 0 only scores the prompt.
    suffix: str = ""  # If there is one, the answer fills the gap between the prompt and this text.
    echo: bool = False
    logprobs: TopCount | Literal[False] | None = None
    add_special_tokens: bool = True
    encoder_input_template: str = ""  # These two are for encoder-decoder models. Empty means the model's own.
    decoder_input_template: str = ""

    @property
    def wants_logprobs(self) -> bool:
        """0 equals False, but it asks for the log-probabilities of the tokens themselves, without alternatives."""
        return self.logprobs is not None and self.logprobs is not False


class CompletionChoice(LogitsFields):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: AnswerEnd | None


class CompletionReport(TypedDict):
    timings: Timings


class CompletionReply(ReplyHead, CompletionReport):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage


class _Echo(NamedTuple):
    ids: Sequence[int] = ()
    text: str = ""


_NO_ECHO = _Echo()


class CompletionWriter(ChoicesWriter):
    chunk_object = "text_completion"

    def __init__(self, http: HttpRequest, request: Request, body: CompletionBody, echoes: Sequence[_Echo]) -> None:
        """`echoes` has an entry for each prompt, or none at all."""
        super().__init__(http, request, include_usage=body.wants_usage)
        choices = range(request.num_choices)
        self._unsent_echoes = {choice: echoes[choice // request.n] for choice in choices if echoes}
        self._scorers = [CompletionScorer(request.model.tokenizer) for _ in choices if body.wants_logprobs]

    def whole(self, events: Sequence[Event]) -> CompletionReply:
        choices = [self._choice(answer) for answer in whole_answers(events)]
        return {
            **self.head,
            "object": "text_completion",
            "choices": choices,
            "usage": usage(self.request),
            **self.report(),
        }

    def streamed_choice(self, event: Event) -> CompletionChoice | None:
        choice = self._choice(event)
        return choice if choice["text"] or choice["logprobs"] or must_be_sent(event) else None

    def report(self) -> CompletionReport:
        return {"timings": timings(self.request)}

    def _choice(self, event: Event) -> CompletionChoice:
        echo = self._unsent_echoes.pop(event.choice, _NO_ECHO)
        return {
            "index": event.choice,
            "text": echo.text + event.text,
            "logprobs": self._scorers[event.choice].score(event, echo.ids, echo.text) if self._scorers else None,
            "finish_reason": event.finish_reason,
            **logits_fields(event),
        }


def translate(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, CompletionWriter]:
    http.stream = fields.get("stream") is True
    model = http.choose_model(fields.get("model"))
    refuse_unsupported(fields, CompletionBody.model_fields)
    body = CompletionBody.parse(fields)
    if (num_choices := body.n * len(body.prompt)) > MAX_CHOICES:
        message = f"n times the number of prompts is {num_choices}, and the limit is {MAX_CHOICES}."
        raise InvalidRequestError(message, param="n")
    params = sampling_params(
        body,
        model,
        DEFAULT_COMPLETION_TOKENS,
        top_logprobs=body.logprobs or 0,
        prompt_logprobs=body.echo and (body.wants_logprobs or body.max_tokens == 0),
        num_choices=num_choices,
    )
    if body.suffix:
        infill = Infill.of(model, "suffix")
        encoded, params = _infill_prompts(infill, body), infill.ending(params)
    else:
        encoded = [_encode_prompt(model, body, prompt) for prompt in body.prompt]
    echoes = []
    if body.echo:
        _check_echo(encoded, body.n * (1 + params.top_logprobs))
        echoes = [_echo(model, given, prompt) for given, prompt in zip(body.prompt, encoded, strict=True)]
    answer_format = AnswerFormat(model.tokenizer, output_constraint_of(body))
    request = Request(model, encoded, params, n=body.n, answer_format=answer_format)
    return request, CompletionWriter(http, request, body, echoes)


COMPLETIONS = Dialect("cmpl-", translate)


def _encode_prompt(model: "ServedModel", body: CompletionBody, prompt: str | list[int]) -> Prompt:
    if isinstance(prompt, str):
        check_prompt_chars(model.info, len(prompt), "prompt")
    templates = Query(
        encoder_input_template=body.encoder_input_template, decoder_input_template=body.decoder_input_template
    )
    return prompts.from_text(model, prompt, add_special=body.add_special_tokens, templates=templates)


def _infill_prompts(infill: Infill, body: CompletionBody) -> list[Prompt]:
    prefixes = [prompt for prompt in body.prompt if isinstance(prompt, str)]
    if body.echo or len(prefixes) < len(body.prompt):
        raise InvalidRequestError("suffix needs a prompt that is text, and does not go with echo.", param="suffix")
    if len(prefixes) * len(body.suffix) > MAX_BODY_BYTES:
        message = f"Each prompt takes a copy of suffix, and together they may have {MAX_BODY_BYTES} characters."
        raise InvalidRequestError(message, param="suffix")
    return [infill.prompt(prefix, body.suffix) for prefix in prefixes]


def _echo(model: "ServedModel", given: str | list[int], encoded: Prompt) -> _Echo:
    if isinstance(given, str):
        return _Echo(encoded.ids, given)
    check_token_ids(model.info, given, "prompt")
    return _Echo(given, model.tokenizer.decode(given, keep_special=True))


def _check_echo(encoded: list[Prompt], entries_per_token: int) -> None:
    if (entries := entries_per_token * sum(len(prompt.ids) for prompt in encoded)) > MAX_ECHOED_LOGPROBS:
        raise InvalidRequestError(
            f"With echo the reply would list {entries} tokens, alternatives included, and the limit is "
            f"{MAX_ECHOED_LOGPROBS}. Send fewer prompts at a time, or lower n or logprobs.",
            param="echo",
        )

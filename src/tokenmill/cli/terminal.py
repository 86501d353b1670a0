"""Holds what `chat` and `generate` share: the sampling flags, one loaded model, and printing an answer as it comes."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer

from tokenmill.cli.output import note, write
from tokenmill.cli.startup import begin_startup, describe, end_startup
from tokenmill.config.settings import Settings
from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.llm.params import SamplingOptions, sampling_params
from tokenmill.types.predictions import MaskCandidate

if TYPE_CHECKING:
    from tokenmill.llm.events import Event
    from tokenmill.llm.request import Request
    from tokenmill.llm.served import ServedModel


def _sampling(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Sampling")


InputEncoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The encoding of standard input, if it is not Unicode.", show_default="guessed"),
]
MaxTokens = Annotated[int | None, _sampling("--max-tokens", "N", "Most tokens in an answer.")]
Temperature = Annotated[
    float | None,
    _sampling("--temperature", "T", "0 always takes the most likely token. By default, what the model recommends."),
]
GreedyTemperature = Annotated[float, _sampling("--temperature", "T", "0 always takes the most likely token.")]
TopK = Annotated[int | None, _sampling("--top-k", "N", "Choose among this many likeliest tokens; 0 for all.")]
TopP = Annotated[float | None, _sampling("--top-p", "P", "Choose among the likeliest tokens that add up to this.")]
Seed = Annotated[int | None, _sampling("--seed", "N", "Makes the answer repeatable.")]


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def checked(**options: Unpack[SamplingOptions]) -> SamplingOptions:
    """Refuses a bad flag, under its own name, before the model is loaded."""
    try:
        sampling_params(options, None)
    except InvalidRequestError as error:
        raise SettingsError(
            str(error).replace(error.param, flag_of(error.param), 1) if error.param else error
        ) from None
    return options


@contextmanager
def loaded_model(settings: Settings) -> Iterator["ServedModel"]:
    begin_startup(settings)
    from tokenmill.llm.host import ModelHost
    from tokenmill.telemetry.logs import configure_logging

    configure_logging(settings.server)
    with closing(ModelHost(settings)) as host:
        end_startup()
        (model,) = host.models.values()
        note(describe(model.info))
        yield model


def answer(request: "Request", show: Callable[[str], None]) -> "Event":
    """Shows the text piece by piece, and gives the whole answer. After Ctrl-C, that has no finish reason."""
    from tokenmill.llm.events import joined

    events = []
    request.submit()
    with suppress(KeyboardInterrupt), closing(request.events()) as arriving:
        for event in arriving:
            events.append(event)
            if text := event.text:
                show(text)
    return joined(events)


def answer_document(request: "Request", answer: "Event") -> dict[str, Any]:
    from tokenmill.server.wire.usage import timings, usage

    return {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "finish_reason": answer.finish_reason or "abort",
        "usage": usage(request),
        "timings": timings(request),
    }


def write_masks(masks: list[list[MaskCandidate]]) -> None:
    """Prints Inferflow's columns: rank, token, id and probability. A blank line parts one mask from the next."""
    tables = (
        "".join(f"{rank}\t{each.text}\t{each.token_id}\t{each.probability:.4f}\n" for rank, each in enumerate(mask, 1))
        for mask in masks
    )
    write("\n".join(tables))


def masks_document(masks: list[list[MaskCandidate]]) -> dict[str, Any]:
    return {"masks": [list(map(asdict, mask)) for mask in masks]}

"""What `chat` and `generate` share: the sampling flags, one loaded model, and an answer as it comes."""

import queue
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.startup import begin_startup, describe, end_startup
from tokenmill.config.settings import Settings
from tokenmill.types.predictions import MaskCandidate
from tokenmill.types.sampling import SamplingParams

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel
    from tokenmill.types.request import FinishReason, Output, Prompt, Request


def _sampling(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Sampling")


MaxTokens = Annotated[int | None, _sampling("--max-tokens", "N", "Most tokens in an answer.")]
Temperature = Annotated[float, _sampling("--temperature", "T", "0 always takes the most likely token.")]
TopK = Annotated[int, _sampling("--top-k", "N", "Choose among this many likeliest tokens; 0 for all.")]
TopP = Annotated[float, _sampling("--top-p", "P", "Choose among the likeliest tokens that add up to this.")]
Seed = Annotated[int | None, _sampling("--seed", "N", "Makes the answer repeatable.")]


@dataclass(frozen=True)
class Answer:
    request: "Request"
    text: str
    token_ids: list[int]
    finish_reason: "FinishReason"  # "abort" after Ctrl-C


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


def answer(model: "ServedModel", prompt: "Prompt", params: SamplingParams, show: Callable[[str], None]) -> Answer:
    """Shows the text piece by piece. Ctrl-C ends the answer early."""
    from tokenmill.types.request import Request

    if params.top_k == 0 and params.top_p == 1:
        params = replace(params, strategy=model.settings.strategy)
    arrivals: queue.SimpleQueue[Output] = queue.SimpleQueue()
    request = Request(prompt.ids, params, arrivals.put, decoder_ids=prompt.decoder_ids)
    outputs: list[Output] = []
    model.submit(request)
    try:
        while not (outputs and outputs[-1].finish_reason):
            outputs.append(arrivals.get())
            show(outputs[-1].text)
    except KeyboardInterrupt:
        model.cancel(request)
    if outputs and outputs[-1].error:
        raise outputs[-1].error
    return Answer(
        request,
        "".join(output.text for output in outputs),
        [token_id for output in outputs for token_id in output.token_ids],
        (outputs[-1].finish_reason if outputs else None) or "abort",
    )


def write_masks(masks: list[list[MaskCandidate]]) -> None:
    """Inferflow's columns: rank, token, id and probability. A blank line parts one mask from the next."""
    tables = (
        "".join(f"{rank}\t{each.text}\t{each.token_id}\t{each.probability:.4f}\n" for rank, each in enumerate(mask, 1))
        for mask in masks
    )
    write("\n".join(tables))


def masks_document(masks: list[list[MaskCandidate]]) -> dict[str, Any]:
    return {"masks": [list(map(asdict, mask)) for mask in masks]}


def write(text: str) -> None:
    print(text, end="", flush=True)


def note(text: str) -> None:
    """For the person, not the pipe: standard output holds only what the model says."""
    typer.secho(text, file=sys.stderr, dim=True)

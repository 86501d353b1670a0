"""`tokenmill generate`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli import output, terminal
from tokenmill.cli.entry import EXIT_INTERRUPTED
from tokenmill.cli.messages import chat_prompt, read_images, user_message
from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, Flags, is_ini, with_flags
from tokenmill.config.encodings import BYTE_ORDER_MARK, check_encoding, decode
from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.llm.params import sampling_params

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


@with_flags(MODEL_FLAGS)
def generate(
    command_line: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP}. Or Inferflow's llm_inference.ini.")],
    flags: Flags,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The text to continue, or - for standard input.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's message, to get an answer.")
    ] = False,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Ask about this image, as with --chat. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the text with its token counts and timings.")] = False,
    max_tokens: terminal.MaxTokens = 256,
    temperature: terminal.Temperature = None,
    top_k: terminal.TopK = None,
    top_p: terminal.TopP = None,
    seed: terminal.Seed = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="End before this text. May be repeated.", rich_help_panel="Sampling"),
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Run on past the model's end tokens.", rich_help_panel="Sampling")
    ] = False,
    encoding: terminal.InputEncoding = None,
) -> None:
    """Write one completion to standard output, or for a model such as BERT the likeliest tokens for each mask.

    Example: tokenmill generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
    """
    options = terminal.checked(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
    )
    if is_ini(model):
        from tokenmill.cli.inferflow import run_queries

        refused = ["prompt"] * (prompt is not None) + _typed_flags(command_line, ["chat", "image", *options])
        if refused:
            raise SettingsError(f"{model} has its own queries and sampling, so it takes no {' or '.join(refused)}.")
        run_queries(model, flags, as_json=as_json)
        return
    text = _read_prompt(prompt, encoding and check_encoding(encoding))
    images = read_images(image)
    with terminal.loaded_model(flags.settings([model])) as served:
        from tokenmill.llm import prompts
        from tokenmill.llm.request import Request

        if served.info.task == "fill-mask" and not images:
            _fill_masks(served, text, top_k, as_json=as_json)
            return
        params = sampling_params(options, served)
        if chat or images:
            encoded = chat_prompt(served, [user_message(text, images)])
            request = Request(served, [encoded], params, answer_format=prompts.plain_chat_format(served))
        else:
            request = Request(served, [prompts.from_text(served, text)], params)
        answer = terminal.answer(request, (lambda _: None) if as_json else output.write)
        print(json.dumps({"model": served.info.name} | terminal.answer_document(request, answer)) if as_json else "")
    if not answer.finish_reason:
        raise typer.Exit(EXIT_INTERRUPTED)


def _typed_flags(command_line: typer.Context, options: list[str]) -> list[str]:
    sources = {option: command_line.get_parameter_source(option) for option in options}
    return [terminal.flag_of(option) for option, source in sources.items() if source and source.name == "COMMANDLINE"]


def _fill_masks(model: "ServedModel", text: str, top_k: int | None, *, as_json: bool) -> None:
    from tokenmill.llm.encoder_tasks import DEFAULT_CANDIDATES

    (masks,) = model.run(model.encoder("fill-mask").mask_filling(text, top_k or DEFAULT_CANDIDATES))
    if as_json:
        print(json.dumps({"model": model.info.name, **terminal.masks_document(masks)}))
    else:
        terminal.write_masks(masks)


def _read_prompt(argument: str | None, encoding: str | None) -> str:
    if argument is None:
        raise InvalidRequestError("Give a prompt after the model, or - to read it from standard input.")
    if argument == "-":
        text, warning = decode(sys.stdin.buffer.read(), encoding)
        if warning and "\0" in text:
            raise InvalidRequestError("Standard input is not text. Convert it to UTF-8 first.")
        if warning:
            output.warn(f"Standard input: {warning}")
        return text
    try:
        return argument.encode().decode().removeprefix(BYTE_ORDER_MARK)
    except UnicodeError:
        raise InvalidRequestError("The prompt is not UTF-8 text. Convert it first, for example with iconv.") from None

"""Defines `tokenmill perplexity`, which scores a text to show what a data type costs in quality."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, Flags, is_ini, with_flags
from tokenmill.cli.output import AsJson, progress_bar, warn
from tokenmill.cli.startup import begin_startup, end_startup
from tokenmill.config.encodings import check_encoding, decode, with_unix_line_ends
from tokenmill.config.settings import WEIGHT_TYPES
from tokenmill.errors import SettingsError
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.llm.perplexity import Report

MAX_TEXT_BYTES = 32 << 20
DEFAULT_CONTEXT = 512


@with_flags(MODEL_FLAGS)
def perplexity(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP}. Or Inferflow's perplexity.ini.")],
    flags: Flags,
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="The text to score.")] = None,
    context: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Tokens in a window.", show_default=str(DEFAULT_CONTEXT))
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Tokens from one window to the next.", show_default="--context"),
    ] = None,
    windows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Score only the first N windows.")] = None,
    score_last_half: Annotated[
        bool, typer.Option("--score-last-half", help="Score as llama.cpp does: the last half of each whole window.")
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Add KL divergence from, and agreement with, these weights, such as F16."),
    ] = None,
    as_json: AsJson = False,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The file's encoding, if it is not Unicode.", show_default="guessed"),
    ] = None,
) -> None:
    """Measure what a data type costs in quality. Lower is better.

    Example: tokenmill perplexity HuggingFaceTB/SmolLM2-135M-Instruct book.txt --weights Q4 --against F16 --windows 10
    """
    if against and against not in WEIGHT_TYPES[1:]:
        raise SettingsError(f"--against must be one of {', '.join(WEIGHT_TYPES[1:])}, not {against!r}.")
    if is_ini(model):
        from tokenmill.cli.inferflow import resolve
        from tokenmill.config.inferflow import load_perplexity_ini

        ini = load_perplexity_ini(model, devices=flags.given.get("devices"))
        settings = resolve(ini.settings, ini.warnings, flags)
        file, context, stride = file or ini.test_data_file, context or ini.max_length, stride or ini.stride
    else:
        settings, context = flags.settings([model]), context or DEFAULT_CONTEXT
    text = _read_text(file, encoding and check_encoding(encoding))

    begin_startup(settings)
    from tokenmill.llm.perplexity import Method, measure_perplexity
    from tokenmill.telemetry.logs import configure_logging

    end_startup()
    configure_logging(settings.server)
    method = Method(context=context, stride=stride or context, max_windows=windows, last_half=score_last_half)
    report = measure_perplexity(settings, text, method, against, _with_progress_bar)
    print(json.dumps(asdict(report) | {"method": asdict(method)}) if as_json else _describe(report))


def _read_text(file: Path | None, encoding: str | None) -> str:
    """Returns the text with Unix line ends, so that a file scores the same wherever it was saved."""
    if file is None:
        raise SettingsError("Give the text file to score after the model.")
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise SettingsError(f"{file} is larger than {MAX_TEXT_BYTES >> 20} MiB. Score a part of it.")
    text, warning = decode(data, encoding)
    if warning and "\0" in text:
        raise SettingsError(f"{file} is not text. Save it as UTF-8.")
    if warning:
        warn(f"{file}: {warning}")
    return with_unix_line_ends(text).removesuffix("\x1a")


def _with_progress_bar(windows: list[list[int]]) -> Iterator[list[int]]:
    with progress_bar("Scoring") as show:
        for done, window in enumerate(windows):
            show(done, len(windows))
            yield window


def _describe(report: "Report") -> str:
    error = "" if report.standard_error is None else f" +/- {report.standard_error:.5f}"
    lines = [
        f"{report.model}: weights {report.weights} ({report.bits_per_weight:.2f} bits), KV cache {report.kv_cache}",
        f"Scored {report.scored_tokens:,} tokens of {counted(report.windows, 'window')} in {report.seconds:.1f} s",
    ]
    if against := report.against:
        lines.append(
            f"Against {against.weights} (PPL {against.perplexity:.4f}): perplexity "
            f"{report.perplexity / against.perplexity - 1:+.2%}, KL divergence {against.kl_divergence:.5f}, "
            f"same top token {against.top_token_agreement:.1%}"
        )
    return "\n".join([*lines, f"Final estimate: PPL = {report.perplexity:.4f}{error}"])

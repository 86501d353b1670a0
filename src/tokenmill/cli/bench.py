"""Defines `tokenmill bench URL` and `tokenmill bench compare A B`. The load tester is imported only when one runs."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from tokenmill import __version__
from tokenmill.cli.entry import EXIT_INTERRUPTED
from tokenmill.config.encodings import check_encoding
from tokenmill.errors import SettingsError

if TYPE_CHECKING:
    from tokenmill.bench.results import Results
    from tokenmill.bench.settings import BenchSettings

EXIT_OBJECTIVE_MISSED = 3

DEFAULT_OUTPUT_TOKENS = "64"
CONVERSATION_THINK_TIME = "10s"

SERVER, LOAD, WORKLOAD, TRACE, OUTPUT = "Server", "Load", "Workload", "Trace", "Output"


class Protocol(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    ANTHROPIC = "anthropic"
    OLLAMA = "ollama"
    GENERATE = "generate"
    INFERFLOW = "inferflow"


class Arrivals(StrEnum):
    POISSON = "poisson"
    EVEN = "even"


class TimeUnit(StrEnum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


class TooLong(StrEnum):
    CUT = "cut"
    SKIP = "skip"


class _RunByDefault(TyperGroup):
    """Hands every command line but `compare ...` to the `run` command, whose name users never type."""

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if args[:1] == ["compare"]:
            return super().make_context(info_name, args, parent, **extra)
        return self.commands["run"].make_context(info_name, args, parent, **extra)


bench_app = typer.Typer(cls=_RunByDefault, help="Load-test any OpenAI-compatible server and write a report.")


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **settings)


Json = Annotated[bool, _option(OUTPUT, "Print JSON instead of the table.", "--json")]
Overwrite = Annotated[bool, _option(OUTPUT, "Replace the report already in --out.", "--overwrite")]


def _load_settings(
    timeout: Annotated[str, _option(SERVER, "The longest that one request may take.", metavar="TIME")] = "10m",
    users: Annotated[
        str | None, _option(LOAD, "Concurrent users per level, such as 1,2,4,8. Default: a sweep.", metavar="LIST")
    ] = None,
    rate: Annotated[str | None, _option(LOAD, "Requests a second per level, instead of users.", metavar="LIST")] = None,
    arrivals: Annotated[Arrivals, _option(LOAD, "How --rate spaces its requests.")] = Arrivals.POISSON,
    max_in_flight: Annotated[
        int | None, _option(LOAD, "With --rate or --trace, the most open requests.", min=1)
    ] = None,
    requests: Annotated[int | None, _option(LOAD, "Requests per level.", min=1)] = None,
    duration: Annotated[str | None, _option(LOAD, "Time per level, instead of --requests.", metavar="TIME")] = None,
    think_time: Annotated[
        str | None,
        _option(LOAD, f"A user's pause. Default: 0s, or {CONVERSATION_THINK_TIME} with --turns.", metavar="TIME"),
    ] = None,
    turns: Annotated[int | None, _option(LOAD, "Each user holds conversations of this many turns.", min=1)] = None,
    slo: Annotated[
        list[str] | None,
        _option(LOAD, "Find the most load that meets, say, 'ttft.p95<2s,itl.p95<100ms'.", metavar="LIMITS"),
    ] = None,
    max_users: Annotated[int, _option(LOAD, "Where a sweep or a search stops at the latest.", min=1)] = 1024,
    warm_up: Annotated[int, _option(LOAD, "Requests sent first and left out of every figure.", min=0)] = 1,
    input_tokens: Annotated[
        str | None, _option(WORKLOAD, "128, uniform:64:256 or normal:128:32. Default: 128.", metavar="LENGTH")
    ] = None,
    output_tokens: Annotated[
        str | None, _option(WORKLOAD, f"As for --input-tokens. Default: {DEFAULT_OUTPUT_TOKENS}.", metavar="LENGTH")
    ] = None,
    prefix_tokens: Annotated[int, _option(WORKLOAD, "Leading input tokens that all prompts share.", min=0)] = 0,
    prompts: Annotated[Path | None, _option(WORKLOAD, "A text, JSON Lines, CSV, ShareGPT or batch file.")] = None,
    prompt_field: Annotated[str | None, _option(WORKLOAD, "The column or key that holds the prompt.")] = None,
    encoding: Annotated[
        str | None, _option(WORKLOAD, "The file's encoding if it is not Unicode, such as cp1251.", metavar="NAME")
    ] = None,
    seed: Annotated[int | None, _option(WORKLOAD, "Repeats a run's prompts. Default: random.", min=0)] = None,
    trace: Annotated[Path | None, _option(TRACE, "Replay a Mooncake, Azure, BurstGPT or Tokenmill trace.")] = None,
    speed: Annotated[
        str | None, _option(TRACE, "Its speed per level, such as 1,2,4. Default: 1, or a search.", metavar="LIST")
    ] = None,
    trace_start: Annotated[str, _option(TRACE, "Skip this much of it.", metavar="TIME")] = "0s",
    trace_unit: Annotated[TimeUnit | None, _option(TRACE, "The unit of its times, if the file does not tell.")] = None,
    trace_block_tokens: Annotated[int | None, _option(TRACE, "The tokens that a hash id stands for.", min=1)] = None,
    too_long: Annotated[TooLong | None, _option(TRACE, "What to do with prompts that pass the context.")] = None,
) -> "BenchSettings":
    """Its parameters are the flags that describe a load, which `bench` and `predict` share."""
    from tokenmill.bench.settings import BenchSettings, parse_rates, parse_seconds, parse_speeds, parse_users

    if trace and output_tokens:
        raise SettingsError("A trace has its own output lengths; leave out --output-tokens.")
    if think_time is None:
        think_time = CONVERSATION_THINK_TIME if turns else "0s"
    return BenchSettings(
        url="",
        tokenmill_version=__version__,
        timeout_s=parse_seconds(timeout, "--timeout"),
        users=parse_users(users),
        rates=parse_rates(rate),
        arrivals=arrivals.value,
        max_in_flight=max_in_flight,
        requests=requests,
        duration_s=None if duration is None else parse_seconds(duration, "--duration"),
        think_time_s=parse_seconds(think_time, "--think-time"),
        slo=",".join(slo) if slo else None,
        max_users=max_users,
        warm_up=warm_up,
        input_tokens=input_tokens,
        output_tokens=DEFAULT_OUTPUT_TOKENS if output_tokens is None else output_tokens,
        prefix_tokens=prefix_tokens,
        prompts=prompts,
        prompt_field=prompt_field,
        encoding=encoding and check_encoding(encoding),
        seed=seed,
        turns=turns,
        trace=trace,
        speeds=parse_speeds(speed),
        trace_start_s=parse_seconds(trace_start, "--trace-start"),
        trace_unit=trace_unit and trace_unit.value,
        trace_block_tokens=trace_block_tokens,
        too_long=too_long and too_long.value,
    )


def with_load_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the flags of a load in place of the command's parameter `load`, which receives their settings."""
    shared = inspect.signature(_load_settings).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        load = _load_settings(**{name: arguments.pop(name) for name in shared})
        command(**arguments, load=load)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "load" else [own])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def exit_for(results: "Results") -> None:
    """Ends the command with the status of a run that was interrupted or missed its objective."""
    if results.status == "interrupted":
        raise typer.Exit(EXIT_INTERRUPTED)
    if results.answer is not None and not results.answer.met:
        raise typer.Exit(EXIT_OBJECTIVE_MISSED)


@bench_app.command(no_args_is_help=True, epilog="To compare finished runs: tokenmill bench compare A B")
@with_load_flags
def run(
    url: Annotated[str, Argument(help="The server, such as localhost:8080 or https://host/v1.")],
    model: Annotated[str | None, _option(SERVER, "The model's name. Default: the first that the server lists.")] = None,
    protocol: Annotated[
        Protocol | None,
        _option(
            SERVER,
            "chat, completions, responses, anthropic, ollama, generate or inferflow. Default: a batch file's, or chat.",
            metavar="NAME",
        ),
    ] = None,
    api_key: Annotated[str | None, _option(SERVER, "Sent as a bearer token.", envvar="TOKENMILL_API_KEY")] = None,
    extra_body: Annotated[
        str | None, _option(SERVER, "A JSON object merged into every request; null removes a field.", metavar="JSON")
    ] = None,
    *,
    load: "BenchSettings",
    images: Annotated[int, _option(WORKLOAD, "Add this many new images to each prompt.", min=0, metavar="N")] = 0,
    image_size: Annotated[str | None, _option(WORKLOAD, "Their size. Default: 1024x768.", metavar="WxH")] = None,
    out: Annotated[Path | None, _option(OUTPUT, "The report's folder. Default: bench-DATE-TIME.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Load-test any OpenAI-compatible server and write a report."""
    from tokenmill.bench.commands import run_load_test
    from tokenmill.bench.settings import parse_extra_body, parse_image_size

    body = parse_extra_body(extra_body)
    settings = replace(
        load, url=url, model=model, protocol=protocol and protocol.value, api_key=api_key, extra_body=body
    )
    settings = replace(settings, images=images, image_size=parse_image_size(image_size))
    exit_for(run_load_test(settings, out, overwrite=overwrite, as_json=as_json))


@bench_app.command(no_args_is_help=True)
def compare(
    runs: Annotated[list[Path], Argument(help="Two or more report folders or results.json files, baseline first.")],
    out: Annotated[Path | None, _option(OUTPUT, "The report's folder. Default: compare-DATE-TIME.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Overlay finished runs, with ratios and their uncertainty."""
    from tokenmill.bench.commands import compare_runs

    compare_runs(runs, out, overwrite=overwrite, as_json=as_json)

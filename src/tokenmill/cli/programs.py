"""Builds the two programs' command lines. A command's module is imported only if it runs, or for the list in --help."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from tokenmill import __version__
from tokenmill.cli.repeats import WarnsOfRepeats

# This names each command's function, or its Typer app, in cli/COMMAND.py.
_COMMANDS = {
    "serve": "serve",
    "chat": "chat",
    "generate": "generate",
    "models": "models_app",
    "keys": "keys_app",
    "usage": "usage",
    "ingest": "ingest",
    "ask": "ask",
    "documents": "documents_app",
    "store": "store_app",
    "plan": "plan",
    "perplexity": "perplexity",
    "bench": "bench_app",
    "predict": "predict",
    "trace": "trace",
    "doctor": "doctor",
}


def run_tokenmill() -> None:
    app = _new_app(completion=True)
    app.callback()(_tokenmill)
    asked_for = sys.argv[1] if len(sys.argv) > 1 else ""
    for name in [asked_for] if asked_for in _COMMANDS else _COMMANDS:
        command = getattr(import_module(f"tokenmill.cli.{name}"), _COMMANDS[name])
        if isinstance(command, typer.Typer):
            for subcommand in command.registered_commands:
                subcommand.cls = WarnsOfRepeats
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=WarnsOfRepeats)(command)
    app(prog_name="tokenmill")


def run_inferflow_service() -> None:
    from tokenmill.cli.serve import inferflow_service

    app = _new_app(completion=False)
    app.command(cls=WarnsOfRepeats)(inferflow_service)
    app(prog_name="inferflow_service")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenmill {__version__}")
        raise typer.Exit


def _tokenmill(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Serves language models and shows where every millisecond and every byte went.

    Start with: tokenmill chat HuggingFaceTB/SmolLM2-135M-Instruct
    """


def _new_app(*, completion: bool) -> typer.Typer:
    return typer.Typer(
        add_completion=completion,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

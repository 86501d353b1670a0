"""Prints for every command.

Standard output holds only the result, and what is for the person goes to standard error.
"""

import errno
import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from typing_extensions import Buffer

AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Replaces control characters, so that a file's name or a model's answer cannot give the terminal orders."""
    return _TERMINAL_CONTROLS.sub("\ufffd", text)


def write(text: str) -> None:
    """Prints a piece of an answer. A file or a pipe gets it unchanged."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str) -> None:
    typer.secho(printable(text), err=True, dim=True)


def warn(*warnings: str) -> None:
    for warning in warnings:
        typer.secho(f"Warning: {printable(warning)}", err=True, fg="yellow")


def outlive_full_disk() -> None:
    """From now on, drops output that does not fit on its disk, because a server should go on serving."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            file = io.BufferedWriter(_DroppingFile(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True))


class _DroppingFile(io.FileIO):
    def write(self, data: "Buffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return memoryview(data).nbytes


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how many are done, and of how many. Only a terminal shows the bar."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)

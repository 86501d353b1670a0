"""Defines `tokenmill doctor`, which says what this machine has and whether each device computes correctly."""

import platform
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tokenmill import __version__
from tokenmill.cli.output import note, printable
from tokenmill.errors import SettingsError


def doctor() -> None:
    """Show the processor, memory, driver and GPUs, and check a tiny model on each device.

    Example: tokenmill doctor > report.txt

    It downloads nothing. On a GPU, the first run has to wait for the kernels to compile.
    """
    from tokenmill.llm.doctor import write_tiny_model

    _describe_host()
    devices = ["cpu", *_describe_gpus()]
    print("\nA tiny model against the reference, by its largest error in a log-probability")
    with tempfile.TemporaryDirectory(prefix="tokenmill-doctor-") as folder:
        write_tiny_model(Path(folder))
        failed = [device for device in devices if not _check(Path(folder), device)]
    if failed:
        print(f"\nDo not serve on {' or '.join(failed)}. Please attach this output to a bug report.")
        sys.exit(1)


def _describe_host() -> None:
    from tokenmill import _native
    from tokenmill.config.machine import available_memory, processor_name, usable_cores
    from tokenmill.wording import counted

    _line("Tokenmill", f"{__version__}, on Python {platform.python_version()}, {platform.platform()}")
    _line("Processor", f"{processor_name()}, {counted(usable_cores(), 'usable core')}")
    _line("Kernels", ", ".join(_native.instruction_sets()))
    _line("Memory", f"{_gib(available_memory())} available")
    _line("Packages", ", ".join(map(_installed, ("torch", "triton"))))


def _describe_gpus() -> list[str]:
    """Gives the names of those that can be used."""
    from tokenmill.config.gpus import describe_driver, find_gpus

    _line("Driver", describe_driver())
    try:
        gpus = find_gpus()
    except SettingsError as error:
        _line("GPUs", f"None can be used. {error}")
        return []
    for gpu in gpus:
        _line(f"GPU {gpu.index}", f"{gpu.name}, {_gib(gpu.free_bytes)} free of {_gib(gpu.total_bytes)}")
    return [f"cuda:{gpu.index}" for gpu in gpus]


def _check(folder: Path, device: str) -> bool:
    from tokenmill.llm.doctor import TRIALS, largest_error

    is_sound = True
    if device != "cpu":
        note(f"Compiling the kernels for {device}.")
    for trial in TRIALS:
        try:
            error = largest_error(folder, device, trial)
            passes, outcome = error <= trial.tolerance, f"{error:.1e}, where {trial.tolerance:g} is allowed"
        except Exception as fault:  # Whatever a driver or a compiler raises is a finding, and the other trials go on.
            passes, outcome = False, f"{type(fault).__name__}: {fault}"
        _line(device, f"{'ok' if passes else 'FAILED'}: {trial.weights} weights, {trial.kv_cache} cache: {outcome}")
        is_sound &= passes
    return is_sound


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _line(title: str, text: str) -> None:
    print(f"{title:<11}{printable(text)}")


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.1f} GiB"

"""Helps the commands that load a model to start quickly, and writes the line in which they say what was loaded."""

import gc
import os
import sys
from typing import TYPE_CHECKING

from tokenmill.config.machine import GIL_SWITCH_S
from tokenmill.config.settings import Settings
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.types.observation import ModelInfo


def begin_startup(settings: Settings) -> None:
    """Prepares the process for loading. Call it before NumPy is imported, which reads its thread count once."""
    if settings.devices != "reference":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # OpenBLAS's idle threads would spin on the kernels' cores.
    sys.setswitchinterval(GIL_SWITCH_S)
    gc.disable()  # Importing makes many objects and little garbage.


def end_startup() -> None:
    gc.freeze()  # Otherwise every full collection would pause all streams to look at the same modules again.
    gc.enable()


def describe(info: "ModelInfo") -> str:
    swap = f", swap {info.swap_tokens:,} tokens" if info.swap_tokens else ""
    cache = (
        f"KV cache {info.kv_cache} for {info.kv_cache_tokens:,} tokens (up to {size_in_words(info.cache_bytes)}){swap}"
    )
    context = f"context {info.usable_context:,}"
    if info.usable_context < info.max_context:
        context += f" (the KV cache limits the model's {info.max_context:,})"
    defaults = ", ".join(f"{name} {value:g}" for name, value in info.sampling_defaults.items())
    return (
        f"{info.name}: weights {info.weights} ({size_in_words(info.weight_bytes)}), {context}, "
        f"{cache if info.task == 'generate' else f'task {info.task}'}, "
        f"{_processor(info)}{f'; sampling defaults: {defaults}' if defaults else ''}"
    )


def _processor(info: "ModelInfo") -> str:
    if info.device.startswith("cuda"):
        return f"on {info.device} ({info.hardware})"
    workers = f" of {info.device}" if ":" in info.device else ""
    return f"{info.instruction_set} on {counted(info.threads, 'thread')}{workers}"


def size_in_words(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"

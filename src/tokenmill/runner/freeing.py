"""Gives the memory of an unloaded model back to the system."""

import ctypes
import gc
import os

_M_ARENA_MAX = -8  # This is glibc's number for the option.


def keep_one_heap() -> None:
    """Prepares a process whose models will come and go. Call it before any thread is started.

    glibc gives threads heaps of their own, and trims only the end of the main one. So each thread that has helped with
    a load would leave megabytes behind. With one heap, tokenising takes about 0.3 microseconds more for each token
    on a two-core Xeon, where computing that token takes 400 with a model of 135M parameters.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_ARENA_MAX, 1)


def return_memory(*, is_from_startup: bool = False) -> None:
    """Frees what only cycles still hold, and then the C heap's empty pages, which glibc would keep for itself.

    The commands hide the objects of their start-up from the collector, because looking at them all pauses every stream.
    So those are looked at only if the model is among them.
    """
    thaws = is_from_startup and gc.get_freeze_count() > 0
    if thaws:
        gc.unfreeze()
    gc.collect()
    if thaws:
        gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

"""Gives the memory of an unloaded model back to the system."""

import ctypes
import gc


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

"""Fuzzing for file readers."""

import math

from hypothesis import strategies as st

_TELLING_BYTES = st.sampled_from([b"\0", b"\1", b"\x7f", b"\xff", b"\xff" * 4, b"\xff" * 8, b"9", b"-", b"[", b'"'])


@st.composite
def damaged_copies(draw, data, within=None):
    """`data` with a few places among its first `within` bytes overwritten, and sometimes cut short."""
    copy = bytearray(data)
    places = st.integers(0, min(within or len(data), len(data)) - 1)
    for place, patch in draw(st.lists(st.tuples(places, _TELLING_BYTES | st.binary(max_size=4)), max_size=3)):
        copy[place : place + len(patch)] = patch
    return bytes(copy[: draw(st.sampled_from([None, None, None, draw(places)]))])


def read_every_tensor(checkpoint):
    """Whatever a reader accepts must be there to read."""
    for tensor in checkpoint.tensors.values():
        if 0 not in tensor.shape:
            rows = math.prod(tensor.shape[:-1])
            assert len(tensor.read_rows(0, rows)) == rows

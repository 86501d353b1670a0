"""Reads the rotation tag from an image's EXIF data.

Pillow's reader copies the value of every tag, so a small file whose tags overlap can make it take gigabytes.
"""

import struct

UPRIGHT = 1
_ORIENTATION_TAG = 0x0112
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_TYPES = {3: "H", 4: "I"}
_ENTRY_BYTES = 12


def orientation_in(exif: bytes) -> int:
    """Gives EXIF's number, from 1 to 8. Damaged data counts as upright, as it does in a browser."""
    tiff = exif.removeprefix(b"Exif\0\0")
    try:
        order = _BYTE_ORDERS[tiff[:2]]
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (num_entries,) = struct.unpack_from(order + "H", tiff, directory)
        for index in range(num_entries):
            tag, kind, _, value = struct.unpack_from(order + "HHI4s", tiff, directory + 2 + index * _ENTRY_BYTES)
            if tag == _ORIENTATION_TAG:
                orientation: int = struct.unpack_from(order + _INTEGER_TYPES[kind], value)[0]
                return orientation if 1 <= orientation <= 8 else UPRIGHT
    except (KeyError, struct.error):
        pass
    return UPRIGHT

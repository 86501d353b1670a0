"""Drives Pillow's readers of PNG, JPEG, WebP and GIF. No other of its readers ever sees a user's bytes."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tokenmill.errors import InvalidRequestError, OverloadedError
from tokenmill.images.limits import MAX_IMAGE_PIXELS, is_too_large, refusal, size_refusal
from tokenmill.images.orientation import UPRIGHT, orientation_in

# Pillow walks a file's segments in Python, so a file of countless tiny ones would take it minutes.
_MAX_HEADER_READS = 2**13
_MAX_HEADER_BYTES = 16 * 2**20
_MAX_READS = 2**19
_MAX_JPEG_SCANS = 100  # Each is a pass over all pixels. A progressive JPEG has about ten.
_START_OF_SCAN = b"\xff\xda\x00"

# glibc keeps freed blocks of up to 32 MiB for itself, and with Pillow's 16 that came to hundreds of MiB after a photo.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5  # From this orientation on, width and height change places.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, struct.error)


class _TooLargeError(Exception):
    pass


class _Reader(ImageFile.ImageFile):
    """Stops as soon as a header states too many pixels, because opening an animation already fills a canvas."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_size" and is_too_large(*value):  # This is how Pillow asks a reader to state the size.
            raise _TooLargeError(*value)
        super().__setattr__(name, value)

    def getexif(self) -> Image.Exif:
        """Opening a JPEG file asks for all of its EXIF data, only to find a resolution that nothing here needs."""
        return Image.Exif()


class _Png(_Reader, PngImagePlugin.PngImageFile): ...


class _Jpeg(_Reader, JpegImagePlugin.JpegImageFile): ...


class _WebP(_Reader, WebPImagePlugin.WebPImageFile): ...


class _Gif(_Reader, GifImagePlugin.GifImageFile): ...


_READERS: dict[bytes, type[_Reader]] = {
    rb"\x89PNG\r\n\x1a\n": _Png,
    rb"\xff\xd8\xff": _Jpeg,
    rb"RIFF....WEBP": _WebP,
    rb"GIF8[79]a": _Gif,
}
_OTHER_KINDS = {
    rb"....ftyp(hei|hev|mif1|msf1)": "a HEIC image",
    rb"....ftypavi": "an AVIF image",
    rb"II\*\0|MM\0\*": "a TIFF image",
    rb"BM....\0\0\0\0": "a BMP image",
    rb"<svg|<\?xml": "an SVG image",
    rb"%PDF": "a PDF file",
    rb"RIFF....WAVE|ID3|OggS|fLaC|....ftypM4A": "audio",
    rb"....ftyp|RIFF....AVI|\x1aE\xdf\xa3": "video",
    rb"\Z": "empty",
}


class _RationedFile(io.BytesIO):
    reads_left = _MAX_HEADER_READS
    is_in_header = True

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0 or (self.is_in_header and self.tell() > _MAX_HEADER_BYTES):
            raise OSError("The file has too many segments.")
        return super().read(size)


class OpenImage:
    """A file whose header has been read and is within the limits. Of an animation, it is the first frame."""

    def __init__(self, data: bytes, name: str) -> None:
        self._name = name
        self._file = _RationedFile(data)
        self._reader = _reader_of(data, name)
        with self._refusing_damage():
            self._image: Image.Image = self._reader(self._file)
        width, height = self._image.size
        if self._reader is _Jpeg and data.count(_START_OF_SCAN) > _MAX_JPEG_SCANS:
            raise refusal(name, f"is a JPEG file with more than {_MAX_JPEG_SCANS} scans. Save it again.")
        exif = self._image.info.get("exif")
        self._orientation = orientation_in(exif) if isinstance(exif, bytes) else UPRIGHT
        self.size = (height, width) if self._orientation >= _FIRST_SIDEWAYS else (width, height)

    def decode(self) -> Image.Image:
        """Gives upright RGB. It can be called once, since each step lets go of the copy before it."""
        self._file.reads_left, self._file.is_in_header = _MAX_READS, False
        image = self._image
        del self._image
        with self._refusing_damage():
            image.load()
            image = _as_rgb(image)
            return image if self._orientation == UPRIGHT else image.transpose(_TURNS[self._orientation])

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        """Pillow's own messages may quote the file, so they are not passed on."""
        try:
            yield
        except _TooLargeError as error:
            raise size_refusal(error.args[0], error.args[1], self._name) from None
        except Image.DecompressionBombError:
            problem = f"has more than the {MAX_IMAGE_PIXELS:,} pixels that an image may have. Send a smaller copy."
            raise refusal(self._name, problem, "image_too_large") from None
        except MemoryError:
            raise OverloadedError(f"There is no memory to decode {self._name} now. Send a smaller copy.") from None
        except _DAMAGE:
            raise refusal(self._name, f"is a damaged or incomplete {self._reader.format} file.") from None


def as_png(image: Image.Image) -> bytes:
    """Gives a program's own Pillow image the form of a file, with its rotation tag."""
    file = io.BytesIO()
    storable = image if image.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA") else image.convert("RGBA")
    storable.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()


def _reader_of(data: bytes, name: str) -> type[_Reader]:
    """The first bytes decide, since clients often state the wrong media type."""
    for signature, reader in _READERS.items():
        if re.match(signature, data, re.DOTALL):
            return reader
    raise _unknown_kind(data, name)


def _unknown_kind(data: bytes, name: str) -> InvalidRequestError:
    kinds = (kind for signature, kind in _OTHER_KINDS.items() if re.match(signature, data, re.DOTALL))
    return refusal(name, f"is {next(kinds, 'of an unknown kind')}. Send a PNG, JPEG, WebP or GIF image.")


def _as_rgb(image: Image.Image) -> Image.Image:
    """Puts what is transparent on white, as a page shows it."""
    if image.mode == "I;16":  # Pillow's own conversion would clip these values, and not scale them.
        levels = (np.arange(2**16) >> 8).astype(np.uint8)
        if "transparency" in image.info:
            levels[image.info["transparency"]] = 255
        return Image.fromarray(levels[np.asarray(image)]).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(with_alpha, mask=with_alpha)
    return page

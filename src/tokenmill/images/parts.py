"""A message's content, which is a string unless it has an image.

With an image it is a list of `{"type": "text", "text": str}` and `{"type": "image", "image": ImageFile}`, which is the
form that chat templates read.
"""

import binascii
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.images.files import read_header, read_path
from tokenmill.images.limits import check_bytes, check_images, is_too_large, refusal, size_refusal
from tokenmill.types.image import ImageFile

Content = str | list[dict[str, Any]]

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_AUDIO_PARTS = ("audio", "audio_url", "input_audio")
_VIDEO_PARTS = ("video", "video_url", "input_video")
MEDIA_PARTS = (*_IMAGE_PARTS, *_AUDIO_PARTS, *_VIDEO_PARTS)

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_AS_DATA_URL = 'as a data URL, such as "data:image/png;base64,iVBORw0..."'
_PIECE_CHARS = 2**20  # Decoding base64 holds the GIL, so other threads get their turn between pieces.


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[ImageFile]:
    lists = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def text_of(content: Content | None) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


def joined(pieces: Sequence[str | ImageFile], separator: str = "\n") -> Content:
    """Makes a message's content. Neighbouring texts become one."""
    if len(texts := [piece for piece in pieces if isinstance(piece, str)]) == len(pieces):
        return separator.join(texts)
    parts: list[dict[str, Any]] = []
    for is_text, group in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": separator.join(map(str, group))})
        else:
            parts += [{"type": "image", "image": image} for image in group]
    return parts


def refuse_images(messages: Iterable[Mapping[str, Any]], reason: str) -> None:
    if images := images_in(messages):
        raise refusal(images[0].name, f"is an image, but {reason}.", "unsupported_media")


def never_opened(name: str, how: str) -> InvalidRequestError:
    problem = f"does not hold an image's data, and no URL, path or file id is ever opened. Send the image {how}."
    return refusal(name, problem, "image_not_inline")


def refuse_audio_and_video(kind: object, name: str) -> None:
    if kind in _AUDIO_PARTS or kind in _VIDEO_PARTS:
        medium = "audio" if kind in _AUDIO_PARTS else "video"
        raise refusal(name, f"is {medium}, which is not supported. Send text or images.", "unsupported_media")


class ImageReader:
    """Reads the images of one request, and stops at the first that is past a limit."""

    def __init__(self) -> None:
        self._images: list[ImageFile] = []

    def message(self, message: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        """Reads the content of a message, if that is a list of parts."""
        if not isinstance(parts := message.get("content"), list):
            return message
        message = {**message, "content": self.content(parts, f"{name}.content")}
        if message["role"] not in ("user", "tool"):
            refuse_images([message], "only a user's message or a tool's result may have one")
        return message

    def content(self, parts: Sequence[object], name: str) -> Content:
        """Takes the parts of OpenAI's two APIs, and those of transformers."""
        return joined([self._piece(part, f"{name}[{index}]") for index, part in enumerate(parts)])

    def from_base64(self, text: str, name: str) -> ImageFile:
        """Takes a data URL too, and the line breaks that the `base64` command writes."""
        start = prefix.end() if (prefix := _DATA_URL.match(text)) else 0
        text = text.replace("\n", "").replace("\r", "")
        check_bytes((len(text) - start) * 3 // 4 - 2, name)  # Up to two characters are padding.
        pieces = (text[at : at + _PIECE_CHARS] for at in range(start, len(text), _PIECE_CHARS))
        try:
            data = b"".join(binascii.a2b_base64(each + "=" * (-len(each) % 4), strict_mode=True) for each in pieces)
        except ValueError:
            raise (refusal(name, "is not valid base64.") if prefix else never_opened(name, "in base64")) from None
        return self._counted(read_header(data, name))

    def _piece(self, part: object, name: str) -> str | ImageFile:
        match part:
            case {"type": kind, "text": str(text)} if kind in TEXT_PARTS:
                return text
            case {"type": "image", "image": source} if not isinstance(source, str | dict | list | int | float | None):
                return self._counted(_from_object(source, name))
            case {"type": kind, **fields} if kind in _IMAGE_PARTS:
                source = fields.get("image_url") or fields.get("image") or fields.get("url")
                url = source.get("url") if isinstance(source, Mapping) else source
                if not (isinstance(url, str) and _DATA_URL.match(url)):
                    raise never_opened(name, _AS_DATA_URL)
                return self.from_base64(url, name)
            case {"type": kind}:
                refuse_audio_and_video(kind, name)
        raise InvalidRequestError(
            f'{name} must be an image, or look like {{"type": "text", "text": "Hi"}}.', param=name
        )

    def _counted(self, image: ImageFile) -> ImageFile:
        self._images.append(image)
        check_images(self._images)
        return image


def _from_object(source: object, name: str) -> ImageFile:
    """JSON can make none of these, so a program may pass on its users' messages without a file being opened."""
    if isinstance(source, ImageFile):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return read_header(bytes(source), name)
    if isinstance(source, os.PathLike):
        return read_path(source)
    from PIL import Image

    from tokenmill.images.codecs import as_png

    if not isinstance(source, Image.Image):
        raise refusal(name, "must have a file's bytes, a pathlib.Path or a Pillow image as its image.")
    if is_too_large(*source.size):
        raise size_refusal(*source.size, name)
    return read_header(as_png(source), name)

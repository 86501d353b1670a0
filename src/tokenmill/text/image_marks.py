"""Takes a conversation's images through a chat template, so that no text can pose as one.

Each image first becomes a secret mark in its message's text, so that all that rewrites messages deals only with text.
In a user's message the marks turn back into parts, and the template writes its marker for each. Anywhere else, as in a
tool's result, where few templates expect an image, the mark itself goes through the template.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.types.image import ImageFile

Message = Mapping[str, Any]

_PROBE = "Probe0"


class ImageMarks:
    """Holds the images of one conversation."""

    def __init__(self) -> None:
        self.images: list[ImageFile] = []
        self._secret = secrets.token_hex(16)

    def marked(self, message: Message) -> Message:
        content = message.get("content")
        if not (isinstance(content, list) and any(map(_is_image, content))):
            return message
        texts = [self._mark(part["image"]) if _is_image(part) else part["text"] for part in content]
        return {**message, "content": "".join(texts)}

    def split(self, text: str) -> list[str | ImageFile]:
        first, *rest = text.split(self._secret)
        pieces: list[str | ImageFile] = [first]
        for piece in rest:
            index, _, after = piece.partition("x")
            pieces += [self.images[int(index)], after]
        return pieces

    def _mark(self, image: ImageFile) -> str:
        self.images.append(image)
        return f"{self._secret}{len(self.images) - 1}x"


@dataclass(frozen=True)
class ImageTemplate:
    """Says how a model's chat template deals with messages that come in parts."""

    tokenizer: Tokenizer
    marker: str  # The template writes this for an image.
    shows_images: bool

    @classmethod
    def probe(cls, tokenizer: Tokenizer, marker: str) -> "ImageTemplate":
        shown = "".join(_try(tokenizer, [{"type": "image"}, {"type": "text", "text": _PROBE}]))
        return cls(tokenizer, marker, shown.count(marker) == 1 and _PROBE in shown)

    def render(
        self, messages: Sequence[Message], marks: ImageMarks, variables: Mapping[str, Any], *, continues: bool
    ) -> list[str | ImageFile]:
        """Gives parts that alternate between text and either a control token or an image, and begin with text."""
        listed: list[ImageFile] = []
        shown = list(messages)
        for index, message in enumerate(messages[:-1] if continues else messages):
            if self.shows_images and message["role"] == "user" and isinstance(text := message.get("content"), str):
                pieces = marks.split(text)
                if images := [piece for piece in pieces if isinstance(piece, ImageFile)]:
                    listed += images
                    shown[index] = {**message, "content": [_part(piece) for piece in pieces if piece]}
        parts = self.tokenizer.render_chat(shown, variables, continues=continues)
        placed = list(self._with_images(parts, marks, iter(listed)))
        found = [id(part) for part in placed if isinstance(part, ImageFile)]
        if sorted(found) != sorted(map(id, marks.images)):
            name = next((each.name for each in marks.images if found.count(id(each)) != 1), "messages")
            raise InvalidRequestError(
                f"The model's chat template does not show {name} exactly once. Put the image in a user's message.",
                param=name,
            )
        return placed

    def _with_images(
        self, parts: list[str], marks: ImageMarks, listed: Iterator[ImageFile]
    ) -> Iterator[str | ImageFile]:
        marker, index = self.tokenizer.split_controls(self.marker)[1:-1], 0
        while index < len(parts):
            if index % 2 == 0:
                yield from marks.split(parts[index])
            elif marker and parts[index : index + len(marker)] == marker and (image := next(listed, None)):
                yield image
                index += len(marker) - 1
            else:
                yield parts[index]
            index += 1


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("image"), ImageFile)


def _part(piece: str | ImageFile) -> dict[str, str]:
    return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}


def _try(tokenizer: Tokenizer, content: object) -> list[str]:
    try:
        return tokenizer.render_chat([{"role": "user", "content": content}])
    except InvalidRequestError:
        return []

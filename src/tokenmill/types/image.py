"""An image as a request carries it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ImageFile:
    """Only its header has been checked. `images.files` makes these, and decodes them."""

    data: bytes = field(repr=False)  # This is the file as it was sent. It must stay out of messages and logs.
    name: str  # Errors call it by this name, which is its place in the request or its path.
    width: int  # The size is that of the upright image, after any rotation tag.
    height: int
    digest: bytes = field(repr=False)  # This is the SHA-256 of the data.

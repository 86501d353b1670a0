"""How much of images a request may bring."""

from collections.abc import Sequence

from tokenmill.errors import InvalidRequestError
from tokenmill.types.image import ImageFile

MAX_IMAGE_BYTES = 48 * 2**20  # A 48-megapixel JPEG has 10 to 25 MB.
MAX_IMAGE_PIXELS = 2**26  # This is above a 64-megapixel photo.
MAX_IMAGE_SIDE = 2**16 - 1  # JPEG and GIF end there too.
MAX_IMAGES = 100  # An agent sends all of its earlier screenshots with every step.
MAX_REQUEST_PIXELS = 2**29  # This bounds the time for decoding, since a small file can hold many pixels.


def refusal(name: str, problem: str, code: str = "invalid_image") -> InvalidRequestError:
    return InvalidRequestError(f"{name} {problem}", param=name, code=code)


def check_bytes(num_bytes: int, name: str) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        problem = f"is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB for an image. Send a smaller copy."
        raise refusal(name, problem, "image_too_large")


def is_too_large(width: int, height: int) -> bool:
    return width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE


def size_refusal(width: int, height: int, name: str) -> InvalidRequestError:
    limit = f"{MAX_IMAGE_PIXELS:,} pixels and {MAX_IMAGE_SIDE:,} on a side"
    problem = f"has {width} × {height} pixels, but an image may have {limit}. Send a smaller copy."
    return refusal(name, problem, "image_too_large")


def check_images(images: Sequence[ImageFile]) -> None:
    """Refuses the images of one request if together they are too many or too large."""
    if len(images) > MAX_IMAGES:
        problem = f"is one image too many: a request may have {MAX_IMAGES}. Leave out the older ones."
        raise refusal(images[MAX_IMAGES].name, problem, "too_many_images")
    pixels = 0
    for image in images:
        pixels += image.width * image.height
        if pixels > MAX_REQUEST_PIXELS:
            problem = (
                f"takes the request past its limit of {MAX_REQUEST_PIXELS:,} pixels. Send fewer or smaller images."
            )
            raise refusal(image.name, problem, "too_many_images")

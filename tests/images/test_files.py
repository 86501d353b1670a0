"""Image files as phones and screenshot tools save them, and as nobody should."""

import io
import random
import struct
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.image_files import BLUE, RED, data_url, in_base64, png, png_chunk, quarters, saved
from support.server import wait_for
from tokenmill.errors import InvalidRequestError
from tokenmill.images import limits
from tokenmill.images.files import MemoryBudget, decoded, read_header
from tokenmill.images.parts import ImageReader

KINDS = ("PNG", "JPEG", "WEBP", "GIF")
WHITE = (255, 255, 255)


def pixels(data):
    image = read_header(data, "it")
    with decoded(image) as rgb:
        assert (rgb.mode, rgb.size) == ("RGB", (image.width, image.height))
        return np.array(rgb, int)


def corners(array):
    return np.asarray(array, int)[[2, 2, -3, -3], [2, -3, 2, -3]]


def turned(orientation, order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif.update({0x010F: "A phone", 0x0112: orientation})
    return exif


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in KINDS),
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("WEBP", "RGBA", {"lossless": True}),
        *(
            (kind, "RGB", {"save_all": True, "append_images": [Image.new("RGB", (48, 32))]})
            for kind in ("GIF", "WEBP", "PNG", "MPO")
        ),
    ],
)
def test_each_kind_gives_its_colours_and_an_animation_its_first_frame(kind, mode, options):
    found = pixels(saved(quarters().convert(mode), kind, **options))
    np.testing.assert_allclose(corners(found), corners(quarters()), atol=8)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_rotation_tags_turn_an_image_as_pillow_does(kind, order):
    for orientation in range(10):
        data = saved(quarters(), kind, exif=turned(orientation, order))
        np.testing.assert_array_equal(pixels(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(Image.new("L", (1, 1), 77)), (77, 77, 77)),
        (saved(Image.new("L", (1, 1), 77), "JPEG"), (77, 77, 77)),
        (saved(Image.new("1", (1, 1), 1)), WHITE),
        (saved(Image.new("RGBA", (1, 1), (*RED, 0))), WHITE),
        (saved(Image.new("RGBA", (1, 1), (*RED, 51))), (255, 204, 204)),
        (saved(Image.new("RGBA", (1, 1), (*RED, 0)), "WEBP"), WHITE),
        (saved(Image.new("LA", (1, 1), (0, 51))), (204, 204, 204)),
        (saved(Image.new("P", (1, 1), 0), transparency=0), WHITE),
        (saved(Image.new("P", (1, 1), 0), "GIF", transparency=0), WHITE),
        (saved(Image.new("RGB", (1, 1), BLUE), transparency=BLUE), WHITE),
        (png(1, 1, b"\0\x80\x80", bits=16), (128, 128, 128)),
        (png(1, 1, b"\0\x80\x80", bits=16, chunks=png_chunk(b"tRNS", b"\x80\x80")), WHITE),
        (png(1, 1, b"\0\x10\x10\x20\x20\x30\x30", bits=16, colour=2), (16, 32, 48)),
        (png(1, 1, b"\0\x00\x00\x33\x33", bits=16, colour=4), (204, 204, 204)),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_grey_transparency_and_16_bits(data, expected):
    assert tuple(pixels(data)[0, 0]) == expected


def test_the_header_of_a_64_megapixel_photo_is_enough():
    image = read_header(png(9248, 6936), "it")
    assert (image.width, image.height) == (9248, 6936)


JPEG = saved(quarters(), "JPEG")
CLEARED_FRAME = png_chunk(b"acTL", struct.pack(">II", 2, 0)) + png_chunk(
    b"fcTL", struct.pack(">5I2H2B", 0, 60_000, 60_000, 0, 0, 1, 1, 1, 0)
)
HUGE_GIF_FRAME = b"GIF89a" + struct.pack("<HH3x", 1, 1) + b"," + struct.pack("<4x2HB", 60_000, 60_000, 0) + b"\x02\0;"


@pytest.mark.parametrize(
    ("said", "make"),
    [
        ("has 9000 × 9000 pixels", lambda: png(9000, 9000)),
        ("has 60000 × 60000 pixels", lambda: png(60_000, 60_000, colour=6, chunks=CLEARED_FRAME)),
        ("has 1 × 70000 pixels", lambda: png(1, 70_000)),
        ("has more than the 67,108,864 pixels", lambda: HUGE_GIF_FRAME),
        ("is larger than the limit of 48 MiB", lambda: JPEG + bytes(limits.MAX_IMAGE_BYTES)),
        ("is empty", lambda: b""),
        ("is a HEIC image", lambda: b"\0\0\0\x18ftypheic"),
        ("is video", lambda: b"\0\0\0\x18ftypisom"),
        ("is audio", lambda: b"RIFF\0\0\0\0WAVE"),
        ("is a TIFF image", lambda: saved(quarters(), "TIFF")),
        ("is a BMP image", lambda: saved(quarters(), "BMP")),
        ("is a damaged or incomplete PNG", lambda: png(0, 0)),
        ("is a damaged or incomplete JPEG", lambda: JPEG[:40]),
        ("is a damaged or incomplete PNG", lambda: png(1, 1, b"\0\0", chunks=png_chunk(b"teSt") * 10_000)),
        ("is a damaged or incomplete JPEG", lambda: JPEG[:2] + b"\xff" * 100_000 + JPEG[2:]),
        ("is a JPEG file with more than 100 scans", lambda: JPEG[:-2] + JPEG[JPEG.index(b"\xff\xda") : -2] * 100),
    ],
)
def test_a_header_decides_a_refusal(said, make):
    with pytest.raises(InvalidRequestError, match=f"^the name {said}") as refusal:
        read_header(make(), "the name")
    assert refusal.value.param == "the name"


@pytest.mark.parametrize("kind", KINDS)
def test_half_a_file_is_refused(kind):
    data = saved(Image.effect_noise((128, 128), 50), kind)
    with pytest.raises(InvalidRequestError, match=f"it is a damaged or incomplete {kind}"):
        pixels(data[: len(data) // 2])


def test_overlapping_exif_tags_are_not_copied():
    tags = b"".join(struct.pack("<HHII", 1000 + number, 7, 40_000, 8) for number in range(4000))
    data = saved(quarters(), "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 4000) + tags + bytes(4))
    pixels(JPEG)
    tracemalloc.start()
    try:
        assert pixels(data).shape == (32, 48, 3)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning", "ignore:Invalid APNG")
def test_a_damaged_file_is_decoded_or_refused(kind, rounds, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 2**18)
    chance, outcomes = random.Random(kind), set()
    options = {} if kind == "JPEG" else {"save_all": True, "append_images": [Image.new("RGB", (12, 8))]}
    samples = [saved(quarters(12, 8), kind, exif=turned(6), **each) for each in ({}, options)]
    for _ in range(rounds):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.choice((0, 1, 1, 1, 5))] = chance.randbytes(chance.choice((0, 1, 1, 1, 4)))
        try:
            outcomes.add(pixels(bytes(data)).ndim)
        except InvalidRequestError as error:
            outcomes.add(error.param)
    assert outcomes == {3, "it"}


def test_base64_may_be_long_wrapped_unpadded_or_a_data_url():
    data = saved(quarters()) + random.Random(0).randbytes(2**20)
    data += bytes(4 - len(data) % 3)
    text = in_base64(data)
    wrapped = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    for each in (text, wrapped, text.removesuffix("=="), data_url(data)):
        assert ImageReader().from_base64(each, "it").data == data


@pytest.mark.parametrize(("data", "fitting"), [(png(1, 1), 100), (png(8000, 6000), 11)], ids=["count", "pixels"])
def test_reading_stops_at_the_first_image_past_a_request_s_limits(data, fitting):
    parts = [{"type": "image", "image": data}] * (fitting + 1) + [{"type": "image", "image": b"never read"}]
    assert len(ImageReader().content(parts[:fitting], "content")) == fitting
    with pytest.raises(InvalidRequestError) as refusal:
        ImageReader().content(parts, "content")
    assert (refusal.value.param, refusal.value.code) == (f"content[{fitting}]", "too_many_images")


def test_a_program_may_give_a_path_or_a_pillow_image_but_a_string_opens_nothing(tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(saved(quarters().convert("CMYK"), "JPEG", exif=turned(6)))
    with Image.open(path) as opened:
        parts = ImageReader().content([{"type": "image", "image": each} for each in (path, opened)], "content")
    first, second = (pixels(part["image"].data) for part in parts)
    assert first.shape == (48, 32, 3)
    np.testing.assert_array_equal(first, second)
    for field in ("image", "url", "path", "image_url"):
        with pytest.raises(InvalidRequestError, match="no URL, path or file id is ever opened"):
            ImageReader().content([{"type": "image", field: str(path)}], "content")


def test_the_budget_holds_and_serves_in_the_order_of_asking():
    budget, served = MemoryBudget(10), []

    def take(amount):
        with budget.taken(amount):
            served.append(amount)

    threads = [threading.Thread(target=take, args=[amount]) for amount in (10, 1)]
    with budget.taken(5):
        for count, thread in enumerate(threads, 1):
            thread.start()
            wait_for(lambda count=count: len(budget._waiting) == count)
        assert not served
    for thread in threads:
        thread.join()
    assert served == [10, 1]


def test_text_never_imports_pillow():
    code = "import sys, tokenmill.llm.api, tokenmill.server.routes; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

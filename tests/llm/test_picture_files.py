"""A picture gives the same pixels however it was saved, or else a clear error."""

import struct
import zlib

import numpy as np
import pytest
from model_files import damaged_copies, part_of, saved, url_of
from PIL import Image

from anygpu import llm
from anygpu.llm._files import layout
from anygpu.llm._pictures.decoding import FORMATS, Picture
from anygpu.llm._synthetic import write_model

COLOURS = np.array([[255, 255, 255], [200, 30, 30], [20, 90, 220], [0, 0, 0]], np.uint8)
INDICES = np.kron([[0, 1, 2], [3, 0, 1]], np.ones((16, 16))).astype(np.uint8)
PIXELS = COLOURS[INDICES]
CLEAN = Image.fromarray(PIXELS)


def read(data):
    return np.asarray(Picture(url_of(data), "it").decoded())


def with_palette():
    image = Image.fromarray(INDICES)
    image.putpalette([9, 9, 9, *COLOURS[1:].flat])  # the first is transparent
    return image


def with_alpha():
    hidden = np.where(INDICES[..., None] == 0, 9, PIXELS)
    return Image.fromarray(np.dstack([hidden, 255 * (INDICES != 0)]).astype(np.uint8))


def on_its_side(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.rotate(90, expand=True), kind, exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    ("data", "slack"),
    [
        *((saved(CLEAN, kind, lossless=True), 0) for kind in FORMATS if kind != "JPEG"),
        (saved(with_palette(), transparency=0), 0),
        (saved(with_palette(), "GIF", transparency=0), 0),
        (saved(with_alpha()), 0),
        (on_its_side("PNG"), 0),
        (on_its_side("JPEG"), 2),
        (saved(CLEAN.convert("CMYK"), "JPEG", quality=100), 2),
    ],
    ids=lambda value: None if isinstance(value, int) else "",
)
def test_colour(data, slack):
    np.testing.assert_allclose(read(data), PIXELS, atol=slack)


def test_grey_in_8_and_16_bits():
    grey = PIXELS[..., 0]
    for values in (grey, grey.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read(saved(Image.fromarray(values))), np.dstack([grey] * 3))


@pytest.mark.parametrize("side", [8_001, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(CLEAN))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(llm.ModelError, match="over the limit of 64,000,000 pixels"):
        Picture(url_of(data), "it")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1:9/a.png", "must be a data: URL"),
        (__file__, "must be a data: URL"),
        (None, "must be a data: URL"),
        ("data:image/png;base64,a", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (url_of(b"<svg/>"), "is none of PNG"),
        (url_of(saved(CLEAN, "EPS")), "is none of PNG"),
        (url_of(saved(CLEAN)[:-40]), "is damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_picture(url, cause):
    with pytest.raises(llm.ModelError, match=cause):
        Picture(url, "it").decoded()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damaged_files_decode_or_give_one_line(kind):
    refused = 0
    for data in damaged_copies(saved(CLEAN, kind), 60, seed=0):
        try:
            assert read(data).shape[2] == 3
        except llm.ModelError as error:
            assert str(error).isprintable()
            refused += 1
    assert refused >= 15


def test_a_model_of_text_alone_says_so(tmp_path):
    model = llm.load(write_model(tmp_path / "m.gguf", types="Q8_0", tokenizer=True), "cpu")
    with pytest.raises(llm.ModelError, match="reads no pictures"):
        model.chat([{"role": "user", "content": [part_of(CLEAN)]}])


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("mmproj-model-f16", "mmproj-model-f16"),
        ("mmproj-F16 mmproj-Big-VL-2B-Q8_0 mmproj-Big-VL-8B-f16", "mmproj-Big-VL-2B-Q8_0"),
        ("Big-VL-2B.mmproj-f16", "Big-VL-2B.mmproj-f16"),
        ("mmproj-Big-VL-8B-f16", None),
    ],
)
def test_which_mmproj_file_goes_with_a_model(names, chosen):
    files = [f"{name}.gguf" for name in names.split()]
    assert layout.projector_for("Big-VL-2B-Q4_K_M.gguf", files) == (chosen and f"{chosen}.gguf")

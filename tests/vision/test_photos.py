import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from relvqa import InputError
from relvqa.cli.main import main
from relvqa.vision.photos import open_photo

PIXELS = np.repeat(np.array([[0, 60, 120], [180, 240, 255]], np.uint8), 8, 0).repeat(8, 1)


def save_photo(name, image, **options):
    Path(name).parent.mkdir(exist_ok=True)
    image.save(name, **options)
    return Path(name)


def test_every_way_of_saving_a_photo_gives_the_same_pixels():
    gray, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6
    transparent = Image.fromarray(np.stack([0 * PIXELS] * 3 + [255 - PIXELS], axis=2))  # black, with alpha = 255 - gray
    for path in (
        save_photo("grey.png", gray),
        save_photo("deep.png", Image.fromarray(PIXELS.astype(np.uint16) * 257)),
        save_photo("palette.gif", gray),
        save_photo("cmyk.jpg", gray.convert("CMYK"), quality=100),
        save_photo("alpha.png", transparent),
        save_photo("turned.jpg", gray.rotate(90, expand=True), exif=exif, quality=100),
        save_photo("turned.tiff", gray.rotate(90, expand=True), exif=exif),
    ):
        photo, size = open_photo(path, 100)
        assert photo.mode == "RGB" and size == (24, 16), path
        assert np.abs(np.asarray(photo).astype(int) - PIXELS[..., None]).max() <= 2, path


def test_a_large_jpeg_is_decoded_smaller_but_keeps_its_size():
    photo, size = open_photo(save_photo("large.jpg", Image.new("RGB", (1600, 800))), 200)
    assert photo.size == (400, 200) and size == (1600, 800)


def test_unreadable_and_huge_photos_are_reported_by_name():
    Path("text.jpg").write_text("not a photo")
    Path("cut.png").write_bytes(save_photo("whole.png", Image.effect_noise((99, 99), 50)).read_bytes()[:2000])
    save_photo("huge.png", Image.new("1", (15_000, 15_000)))
    for name, message in (("text.jpg", "not a photo"), ("cut.png", "truncated"), ("huge.png", "179 megapixels")):
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            open_photo(Path(name), 100)


RAMP = np.tile(np.linspace(0, 1, 64), (4, 1))


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        *((f"{bits}.png", (RAMP * (2**bits - 1)).astype("u2")) for bits in (8, 10, 12, 14, 16)),
        ("big-endian.tif", (RAMP * 4095).astype(">u2")),
        ("24.tif", (RAMP * (2**24 - 1)).astype("i4")),
        ("signed.tif", (RAMP * 3000 - 1000).astype("i4")),
        ("unit.tif", RAMP.astype("f4")),
        ("float-255.tif", (RAMP * 255).astype("f4")),
        ("float-signed.tif", (RAMP * 2 - 1).astype("f4")),
        ("not-finite.tif", np.select([RAMP == 0, RAMP == 1], [np.nan, np.inf], RAMP * 63 / 62).astype("f4")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_sample_type_decodes_like_the_8_bit_copy(name, samples):
    photo, _ = open_photo(save_photo(name, Image.fromarray(samples)))
    assert np.abs(np.asarray(photo) - 255 * RAMP[..., None]).max() <= (5 if name == "not-finite.tif" else 2)


@pytest.mark.parametrize("bits", [12, 16])
def test_a_16_bit_color_png_decodes_like_the_8_bit_copy(bits):
    def build_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    expected = np.stack([PIXELS, 255 - PIXELS, PIXELS // 2], axis=2)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in expected.astype(int) << (bits - 8))
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 24, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(scanlines), b"IEND"
    Path("color.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(build_chunk, chunks)))
    np.testing.assert_array_equal(open_photo(Path("color.png"))[0], expected)


def test_a_missing_vision_extra_is_reported(monkeypatch):
    save_photo("a/1.png", Image.fromarray(PIXELS))
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(sys, "argv", ["relvqa", "extract", "a", "--out", "a.h5"])
    with pytest.raises(SystemExit, match="install the vision extra"):
        main()

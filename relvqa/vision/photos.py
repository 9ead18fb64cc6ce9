"""Decoding photos."""

import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps
from xxhash import xxh3_128_hexdigest

from relvqa.utils.errors import InputError, wrap_read_errors

_COLOR_16_BIT = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's raw modes, which end in the byte order


@dataclass(frozen=True)
class PhotoBytes:
    """An encoded photo in memory. `location` names it in messages."""

    location: str
    content: bytes

    def __str__(self) -> str:
        return self.location


type PhotoSource = Path | PhotoBytes


def _open_stream(source: PhotoSource) -> IO[bytes]:
    """Given a file name, Pillow memory-maps an uncompressed TIFF and then loses its rotation."""
    return io.BytesIO(source.content) if isinstance(source, PhotoBytes) else source.open("rb")


def _scale_to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Convert integer or floating-point samples of any depth to uint8.

    Files do not record how many bits are in use, so integers get the smallest even depth, from 8, that holds them.
    Other samples span 0 to 1, and that range is extended to include their minimum and maximum.
    """
    if samples.dtype.kind == "f":
        finite = samples[np.isfinite(samples)]
        samples = np.nan_to_num(samples, posinf=finite.max(initial=0), neginf=finite.min(initial=0))
    minimum, maximum = float(samples.min()), float(samples.max())
    is_integral = samples.dtype.kind != "f" or (maximum > 1 and np.array_equal(samples, samples.round()))
    if is_integral and minimum >= 0:
        bit_count = int(maximum).bit_length()
        return (samples // 2.0 ** max(0, bit_count + bit_count % 2 - 8)).astype(np.uint8)
    minimum, maximum = min(minimum, 0), max(maximum, 1)
    return ((samples.astype(np.float64) - minimum) * (255 / (maximum - minimum))).round().astype(np.uint8)


def _read_low_bytes(source: PhotoSource) -> np.ndarray | None:
    """Return the low bytes of a 16-bit color photo, which Pillow discards, by swapping the byte order; else None."""
    with _open_stream(source) as stream, Image.open(stream) as file:
        if file.format not in ("PNG", "TIFF"):
            return None
        tiles = []
        for tile in file.tile:
            raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            if (match := _COLOR_16_BIT.fullmatch(str(raw_mode))) is None:
                return None
            tiles.append(tile._replace(args=(match[1] + ("L" if match[2] == "B" else "B"), *arguments)))
        file.tile = tiles
        return np.asarray(ImageOps.exif_transpose(file))


def open_photo(source: PhotoSource, min_side: int | None = None) -> tuple[Image.Image, tuple[int, int]]:
    """Return the upright 8-bit RGB photo, on white, and its full size. A JPEG may be downscaled to `min_side`."""
    with wrap_read_errors(source):
        try:
            with _open_stream(source) as stream, Image.open(stream) as file:
                short, long = sorted(file.size)
                if min_side is not None:
                    file.draft(None, (min_side, min_side))
                photo = ImageOps.exif_transpose(file)
        except Image.DecompressionBombError:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
            raise InputError(f"{source}: has more than {limit:.0f} megapixels, the limit; scale it down") from None
        except Image.UnidentifiedImageError:
            raise InputError(f"{source}: is not a photo in a format that Pillow reads") from None
        if photo.mode.startswith(("I", "F")):  # Pillow's conversion would clip the samples
            photo = Image.fromarray(_scale_to_8_bits(np.asarray(photo)))
        elif (low_bytes := _read_low_bytes(source)) is not None:
            pixels = np.array(photo)
            pixels[..., :3] = _scale_to_8_bits(pixels[..., :3].astype(np.uint16) << 8 | low_bytes[..., :3])
            photo = Image.fromarray(pixels)
        if photo.has_transparency_data:
            photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
        size = (long, short) if photo.width > photo.height else (short, long)
        return photo if photo.mode == "RGB" else photo.convert("RGB"), size


def hash_pixels(source: PhotoSource) -> str:
    """Return a digest of the full-resolution pixels, independent of the file format and metadata."""
    photo, _ = open_photo(source)
    return xxh3_128_hexdigest(photo.tobytes(), seed=photo.width)


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # phones take 108 megapixels

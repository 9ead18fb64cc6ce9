"""Validating the question of `ask`, and resolving its image to a photo."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch_geometric.data import Data

from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.vision.photos import PhotoBytes, PhotoSource

type ImageInput = int | np.integer | str | Path | Image.Image | Data

_MAX_QUESTION_CHARACTERS = 1000
_PIL_IMAGE_NAME = "the PIL image"


def _encode_pil_image(image: Image.Image) -> PhotoBytes:
    """Encode `image` upright and losslessly. TIFF holds every mode, except a palette with transparency."""
    content = io.BytesIO()
    with wrap_read_errors(_PIL_IMAGE_NAME):
        upright = ImageOps.exif_transpose(image)
        (upright.convert("RGBA") if upright.has_transparency_data else upright).save(content, "tiff", compression="raw")
    return PhotoBytes(_PIL_IMAGE_NAME, content.getvalue())


def resolve_photo(image: ImageInput) -> PhotoSource | None:
    """Return `image` as a photo, or None for a `Data` or an image id: an integer, or a name that is not a file."""
    if isinstance(image, int | np.integer | Data):
        return None
    if isinstance(image, Image.Image):
        return _encode_pil_image(image)
    if not isinstance(image, str | Path):
        raise InputError(
            f"image: expected an image id, a photo's path, a PIL image or a PyG Data, got {type(image).__name__}"
        )
    path = Path(image).expanduser()
    if not path.is_file() and (isinstance(image, Path) or (len(path.parts) > 1 and path.suffix)):
        raise InputError(f"{image}: no such photo")
    return path if path.is_file() else None


def validate_question(question: str, vocabulary: Vocabulary, has_text_encoder: bool) -> None:
    if not isinstance(question, str):
        raise InputError(f"question: expected a str, got {type(question).__name__}; for several, use relvqa.predict")
    if not (words := vocabulary.tokenize_text(question)):
        raise InputError(f"the question {question!r} has no words")
    if len(question) > _MAX_QUESTION_CHARACTERS:
        raise InputError(f"the question has {len(question):,} characters; the limit is {_MAX_QUESTION_CHARACTERS:,}")
    if len(words) > vocabulary.max_words:
        log_message(f"The run reads only the first {vocabulary.max_words} words")
    unknown = sorted(set(words).difference(vocabulary.words))
    if unknown and not has_text_encoder:
        log_message(f"Words that the run never saw in training: {format_list(unknown)}")

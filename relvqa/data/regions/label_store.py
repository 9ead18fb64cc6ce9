"""Converting the label files of object detection to a region store."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from relvqa.data.image_ids import assign_image_ids
from relvqa.data.regions.classes import ClassList, LabeledBox
from relvqa.data.store import Image, RegionFile, open_hdf5, write_store
from relvqa.utils.errors import InputError, format_list

UNKNOWN_SIZE = 1, 1


class LabeledImage(NamedTuple):
    path: str  # the image's relative path, from which its id is derived
    boxes: Sequence[LabeledBox]
    size: tuple[float, float]
    source: Path  # the file that has the boxes
    alias: str = ""


def describe_items(description: str, items: Collection[object]) -> list[str]:
    """A note with the number of `items` and the first three, or no note if there are none."""
    return [f"{description}: {len(items):,} ({format_list(items, 3)})"] if items else []


def write_label_store(
    target: Path, root: Path, images: Sequence[LabeledImage], classes: ClassList, notes: list[str]
) -> None:
    """Write `images`, whose paths are relative to `root`. They are marked as ground truth if any box has no score.

    `notes` are reported whenever the store is opened.
    """
    for image in images:
        if "\0" in image.path + image.alias:
            name = image.path if "\0" in image.path else image.alias
            raise InputError(f"{image.source}: the image name {name!r} contains a NUL character; remove it")
    if not any(image.boxes for image in images):
        location = images[0].source if images else root
        raise InputError(f"{location}: expected at least one box; got none. {'. '.join(notes)}".strip())
    ids = assign_image_ids(image.path for image in images)

    def encode_images() -> Iterator[Image]:
        for image in images:
            features, names = classes.encode_boxes(image.boxes, f"{image.source}, image {ids[image.path]}")
            corners = np.array([box.box for box in image.boxes], np.float32).reshape(-1, 4)
            photo = os.path.normpath(root.absolute() / image.path.replace("\\", "/"))
            source = str(image.source)
            yield Image(ids[image.path], features, corners, image.size, source, names, photo=photo, alias=image.alias)

    is_annotated = any(box.score is None for image in images for box in image.boxes)
    write_store(target, encode_images(), classes.extractor, annotated=is_annotated)
    with h5py.File(target, "r+") as file:
        file.attrs["notes"] = json.dumps(notes)


def read_notes(file: RegionFile) -> list[str]:
    """The notes that `write_label_store` recorded for `file`."""
    with open_hdf5(file.path) as store:
        return json.loads(store.attrs.get("notes", "[]"))

"""Validating a region file's arrays, and that two files can be joined."""

from relvqa.data.image import MAX_REGIONS, find_invalid_box
from relvqa.data.store import RegionFile
from relvqa.data.text_side import is_same_extractor
from relvqa.utils.errors import InputError
from relvqa.utils.ragged import concat_ranges


def require_compatible(file: RegionFile, first: RegionFile) -> None:
    if file.features.shape[1] != first.features.shape[1]:
        problem = f"have features of different widths, {file.features.shape[1]} and {first.features.shape[1]}"
    elif (file.boxes is None) != (first.boxes is None):
        problem = "cannot be mixed, as only one has boxes"
    elif not is_same_extractor(file.extractor, first.extractor):
        problem = f"come from different extractors, {file.extractor or 'unknown'} and {first.extractor or 'unknown'}"
    else:
        return
    raise InputError(f"{file.origin} and {first.origin} {problem}; choose between them with --regions")


def validate_file(file: RegionFile) -> None:
    is_out_of_bounds = (file.starts < 0) | (file.counts < 0) | (file.starts + file.counts > len(file.features))
    for is_invalid, problem in (
        (is_out_of_bounds, "its rows lie outside the features"),
        (file.counts > MAX_REGIONS, f"has more than {MAX_REGIONS} regions, which is the limit"),
    ):
        if is_invalid.any():
            raise InputError(f"{file.origin}, image {file.ids[is_invalid.argmax()]}: {problem}")
    if file.boxes is not None and not file.is_validated:
        if len(file.boxes) != len(file.features):
            raise InputError(f"{file.origin}: has {len(file.features)} regions but {len(file.boxes)} boxes")
        if invalid_box := find_invalid_box(file.boxes[concat_ranges(file.starts, file.counts)]):
            region, problem = invalid_box
            raise InputError(f"{file.origin}, image {file.find_image_id(region)}: {problem}")

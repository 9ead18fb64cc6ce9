"""The columns of a YOLO label line.

Ultralytics' `save_txt` writes the class index; a box (center x, center y, width, height), a polygon, or a box and its
keypoints; then an optional confidence; then an optional track id. The file does not record its format, so it is
`yolo_format` in `dataset.yaml`, or else the only format that fits every line.
"""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from relvqa.data.formats.text_files import read_numbered_lines
from relvqa.data.manifest import Manifest
from relvqa.data.regions.classes import LabeledBox
from relvqa.data.regions.options import create_ambiguity_error
from relvqa.utils.errors import InputError

KeypointShape = tuple[int, int]  # keypoints, and values for each: x, y and optionally visibility

_MAX_OVERSHOOT = 0.5  # of a normalized coordinate, outside 0 to 1
_ROUNDING_TOLERANCE = 0.01
_FORMAT = re.compile(r"(box|polygon|pose ([1-9]\d*) ?x ?([23]))( conf)?( id)?")


class Line(NamedTuple):
    path: Path
    number: int
    category: int
    values: list[float]


class LineFormat(NamedTuple):
    """The columns after the class index. Polygon files may also have boxes, and untracked lines have no id."""

    geometry: str  # box, polygon or pose
    has_confidence: bool = False
    has_track_id: bool = False
    keypoint_shape: KeypointShape = (0, 2)

    @classmethod
    def from_text(cls, text: str, source: Path) -> Self:
        match = _FORMAT.fullmatch(" ".join(text.lower().replace(",", " ").split()))
        if match is None:
            raise InputError(
                f"{source}: expected `yolo_format` to be `box`, `polygon` or `pose KxD` (as in `pose 17x3`), "
                f"optionally followed by `conf` and `id`; got {text!r}"
            )
        shape = (int(match[2]), int(match[3])) if match[2] else (0, 2)
        return cls(match[1].split()[0], bool(match[4]), bool(match[5]), shape)

    def __str__(self) -> str:
        shape = " {}x{}".format(*self.keypoint_shape) * (self.geometry == "pose")
        return self.geometry + shape + " conf" * self.has_confidence + " id" * self.has_track_id

    def parse_line(self, line: Line) -> LabeledBox:
        """Raises `ValueError` if `line` does not have this format."""
        values = line.values
        end = next((end for end in self._list_geometry_lengths(len(values)) if self._accepts_length(end)), None)
        if end is None:
            raise ValueError(f"`{self}` does not fit {len(values)} values after the class index")
        trailing_values = values[end:]
        score = 1.0 if trailing_values else None  # a tracker's output is not ground truth, even without confidences
        if self.has_confidence and trailing_values:
            score = trailing_values.pop(0)
            if not 0 <= score <= 1:
                raise ValueError(f"expected a confidence from 0 to 1; got {score:g}")
        if trailing_values and not (trailing_values[0].is_integer() and trailing_values[0] >= 0):
            raise ValueError(f"expected an integer track id; got {trailing_values[0]:g}")

        coordinates = values[:end]
        if self.keypoint_shape[1] == 3:
            del coordinates[6::3]
        for value in coordinates:
            if not -_MAX_OVERSHOOT <= value <= 1 + _MAX_OVERSHOOT:
                raise ValueError(f"expected normalized coordinates from 0 to 1; got {value:g}")
        if self.geometry == "polygon" and end > 4:
            xs, ys = coordinates[::2], coordinates[1::2]
            return LabeledBox(line.category, (min(xs), min(ys), max(xs), max(ys)), score)
        x, y, width, height = coordinates[:4]
        if width < 0 or height < 0:
            raise ValueError(f"expected a non-negative width and height; got {width:g} and {height:g}")
        return LabeledBox(line.category, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), score)

    def _list_geometry_lengths(self, value_count: int) -> tuple[int, ...]:
        """The possible counts of geometry values, as a line may omit the format's last column."""
        end = value_count - self.has_confidence - self.has_track_id
        return (end, end + 1) if end < value_count else (end,)

    def _accepts_length(self, length: int) -> bool:
        if self.geometry == "polygon":
            return length >= 4 and length % 2 == 0
        return length == 4 + self.keypoint_shape[0] * self.keypoint_shape[1]


def read_lines(path: Path) -> list[Line]:
    lines = []
    for number, text in read_numbered_lines(path):
        try:
            category, *values = map(float, text.split())
        except ValueError:
            category, values = 0, []
        if len(values) < 4 or not category.is_integer():
            raise InputError(
                f"{path}, line {number}: expected a class index, then center x, center y, width and height, separated "
                f"by spaces and with decimal points; got {text[:80]!r}"
            )
        lines.append(Line(path, number, int(category), values))
    return lines


def parse_lines(lines: Sequence[Line], keypoint_shape: KeypointShape | None, manifest: Manifest) -> list[LabeledBox]:
    """A box for each line. `keypoint_shape` is the `kpt_shape` of the dataset's YAML file, if it has one."""
    if not lines:
        return []
    declared = manifest.settings.yolo_format
    candidates = [LineFormat.from_text(declared, manifest.path)] if declared else _list_formats(lines, keypoint_shape)
    interpretations: dict[LineFormat, list[LabeledBox]] = {}
    failures = []
    for line_format in candidates:
        boxes: list[LabeledBox] = []
        try:
            boxes.extend(map(line_format.parse_line, lines))
        except ValueError as error:
            failures.append((len(boxes), str(error)))
            continue
        if boxes not in interpretations.values():
            interpretations[line_format] = boxes
    if not interpretations:
        index, message = max(failures, key=lambda failure: failure[0])
        raise InputError(
            f"{lines[index].path}, line {lines[index].number}: {message}. "
            f"To declare the columns, set `yolo_format` in {manifest.path}"
        )
    formats = [item for item, boxes in interpretations.items() if not _contradicts_pose(item, lines, boxes)]
    formats = formats or list(interpretations)
    if len(formats) > 1:
        raise create_ambiguity_error(
            manifest,
            f"{lines[0].path.parent}: lines with {len(lines[0].values)} values after the class index fit "
            f"{len(formats)} YOLO formats",
            [f"yolo_format: {line_format}" for line_format in formats],
        )
    return interpretations[formats[0]]


def _list_formats(lines: Sequence[Line], keypoint_shape: KeypointShape | None) -> list[LineFormat]:
    max_length = max(len(line.values) for line in lines)
    formats = []
    for has_track_id, has_confidence in product((False, True), repeat=2):
        geometry_length = max_length - has_confidence - has_track_id
        if keypoint_shape:
            formats.append(LineFormat("pose", has_confidence, has_track_id, keypoint_shape))
        elif geometry_length >= 4:
            formats.append(LineFormat("box" if geometry_length == 4 else "polygon", has_confidence, has_track_id))
            for dimension in (3, 2):
                keypoint_count, remainder = divmod(geometry_length - 4, dimension)
                if keypoint_count and not remainder:
                    formats.append(LineFormat("pose", has_confidence, has_track_id, (keypoint_count, dimension)))
    return formats


def _contradicts_pose(line_format: LineFormat, lines: Sequence[Line], boxes: Sequence[LabeledBox]) -> bool:
    """Whether a box exceeds its image and excludes one of its keypoints, as when a polygon is misread as a pose."""
    keypoint_count, dimension = line_format.keypoint_shape
    for line, box in zip(lines, boxes, strict=True):
        x1, y1, x2, y2 = box.box
        if keypoint_count and (min(x1, y1) < -_ROUNDING_TOLERANCE or max(x2, y2) > 1 + _ROUNDING_TOLERANCE):
            values = line.values[4 : 4 + keypoint_count * dimension]
            keypoints = zip(values[::dimension], values[1::dimension], strict=True)
            if any((x or y) and not (x1 <= x <= x2 and y1 <= y <= y2) for x, y in keypoints):  # (0, 0) is unlabeled
                return True
    return False

"""COCO's JSON and YOLO's labels as regions."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support import dump_json

from relvqa.config import DataConfig
from relvqa.data.file_index import FileIndex
from relvqa.data.formats.region_registry import open_regions
from relvqa.utils.errors import InputError

CATEGORIES = [{"id": 7, "name": "dog"}, {"id": 3, "name": "zebra"}, {"id": 9, "name": "cat"}]
DOG = {"image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40]}


def load_regions(*paths):
    return open_regions(FileIndex(Path()), DataConfig(), [Path(path) for path in paths], None)[0]


def write_coco(path, names, annotations=(DOG,), categories=CATEGORIES):
    images = [{"id": id_, "file_name": name, "width": 100, "height": 80} for id_, name in enumerate(names, 1)]
    return dump_json(Path(path), {"images": images, "annotations": annotations, "categories": categories})


def write_photo(path, size, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", size).save(path, **options)


def test_coco_annotations_become_annotated_regions():
    regions = load_regions(write_coco("instances.json", ["images/a.jpg", "b.jpg"]))
    graph = regions.graph(regions.find_image("a.jpg"))
    assert regions.annotated
    assert graph.x.tolist() == [[0, 1, 0]]
    assert graph.box.tolist() == [[10, 20, 40, 60]]
    assert graph.image_size.tolist() == [[100, 80]]
    assert regions.get_names(regions.find_image(1)) == ["dog"]
    assert regions.stored_counts[regions.find_image("b")] == 0


def test_annotations_are_regions_only_when_specified():
    write_coco("instances.json", ["a.jpg"])
    with pytest.raises(InputError, match="named by --regions"):
        load_regions()


def test_splits_share_their_columns_however_they_number_classes_and_images():
    renumbered = [{"id": 0, "name": " cat\u00a0"}, {"id": 1, "name": "zebra"}, {"id": 2, "name": "dog"}]
    write_coco("train.json", ["a.jpg"])
    write_coco("val.json", ["b.jpg"], [DOG | {"category_id": 2}], renumbered)
    regions = load_regions("train.json", "val.json")
    assert regions.read_features(np.arange(2)).tolist() == [[0, 1, 0]] * 2
    assert "1" not in regions.index
    write_coco("val.json", ["b.jpg"], categories=[*CATEGORIES[:2], {"id": 9, "name": "cow"}])
    with pytest.raises(InputError, match="different extractors"):
        load_regions("train.json", "val.json")


@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        (["a.jpg"], {"image_id": 5}, "images that it does not list: 5"),
        (["a.jpg"], {"category_id": 5}, "class 5 is not in the list"),
        (["a.jpg"], {"bbox": [1, 2, 3]}, "bbox"),
    ],
)
def test_invalid_coco_file_error_names_the_file(names, change, message):
    with pytest.raises(InputError, match=f"instances.json.*{message}"):
        load_regions(write_coco("instances.json", names, [DOG | change]))


def test_detections_keep_their_scores_and_take_names_and_sizes_from_the_image_list():
    dump_json(Path("results.json"), [DOG | {"score": 0.5}])
    write_photo("photos/1.jpg", (200, 100))
    without_catalog = load_regions("results.json")
    assert without_catalog.get_names(0) == ["class 7"]
    assert without_catalog.sizes.tolist() == [[200, 100]]
    write_coco("instances_val.json", ["a.jpg", "b.jpg"], [DOG | {"category_id": 9}])
    regions = load_regions("results.json")
    assert not regions.annotated
    assert regions.graph(regions.find_image(1)).x.tolist() == [[0, 0.5, 0]]
    assert regions.sizes.tolist() == [[100, 80]] * 2


@pytest.mark.parametrize(
    ("line", "value"),
    [("0 0.25 0.5 0.3 0.5", 1), ("0 0.25 0.5 0.3 0.5 0.75", 0.75), ("0 0.1 0.25 0.4 0.5 0.2 0.75", 1)],
)
@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("data.yaml", "names: [dog, zebra, cat]"),
        ("data.yaml", "names:\n 2: cat\n 1: zebra\n 0: dog"),
        ("classes.txt", "dog\nzebra\ncat\n"),
    ],
)
def test_yolo_labels_give_the_same_regions_as_coco(line, value, file, names):
    exif = PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 6
    write_photo("images/train/a.jpg", (80, 100), exif=exif)
    write_photo("images/train/background.jpg", (100, 80))
    Path("labels/train").mkdir(parents=True)
    Path("labels/train/a.txt").write_text(line)
    Path(file).write_text(names)
    regions = load_regions("labels")
    graph = regions.graph(regions.find_image("a.jpg"))
    assert np.allclose(graph.box, [[10, 20, 40, 60]])
    assert graph.x.tolist() == [[0, value, 0]]
    assert regions.annotated == (value == 1)
    assert regions.stored_counts[regions.find_image("background")] == 0
    assert regions.extractor == load_regions(write_coco("instances.json", ["a.jpg"])).extractor


@pytest.mark.parametrize("line", ["0 25 40 30 40", "0 0.5 0.5", "dog 0.5 0.5 0.1 0.1"])
def test_invalid_yolo_line_error_names_the_line(line):
    Path("labels").mkdir()
    Path("labels/a.txt").write_text(f"0 0.5 0.5 0.1 0.1\n{line}")
    with pytest.raises(InputError, match=r"a.txt, line 2"):
        load_regions("labels")

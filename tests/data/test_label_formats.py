"""COCO, YOLO, Pascal VOC and Label Studio files, and the `dataset.yaml` lines that resolve ambiguous ones."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support import dump_json, write_vqa

from relvqa.config import DataConfig, RelationConfig
from relvqa.data.dataset import find_image_indices, open_dataset, open_images
from relvqa.data.regions.label_store import read_notes
from relvqa.relations.commands import evaluate_relations, train_relations
from relvqa.utils.errors import InputError

CATEGORIES = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
CAT = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 40]}
YOLO_BOX = "0 0.25 0.5 0.3 0.5"  # CAT's box in an image of 100 x 80
CORNERS = [10, 20, 40, 60]


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_photo(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", (100, 80)).save(path)


def write_coco(path, names, annotations=(CAT,)):
    images = [{"id": index, "file_name": name, "width": 100, "height": 80} for index, name in enumerate(names, 1)]
    dump_json(Path(path), {"images": images, "annotations": annotations, "categories": CATEGORIES})


def write_yolo(line, settings="names: [cat, dog]"):
    write_photo("images/a.jpg")
    write_text("labels/a.txt", line)
    write_text("data.yaml", settings)


def format_voc_object(name, corners=(11, 21, 40, 60), extra=""):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)
    return f"<object>{extra}<name>{name}</name>{box}</object>"


def write_voc(path, objects, file_name="", size=(100, 80)):
    header = "<filename>{}</filename><size><width>{}</width><height>{}</height></size>".format(file_name, *size)
    write_text(path, f"<annotation>{header}{objects}</annotation>")


def load_regions(region_paths, images=("a.jpg",), line=""):
    """The `Regions`, and the names of the regions that each question about `images` is joined to."""
    write_text("q.csv", "image,question,answer\n" + "".join(f"{image},What is it?,x\n" for image in images))
    write_text("dataset.yaml", f"train: q.csv\nregions: {region_paths}\n{line}")
    dataset = open_dataset(DataConfig(data="."))
    indices = find_image_indices(dataset.benchmark.splits["train"](), dataset.regions)
    return dataset.regions, [dataset.regions.get_names(index) for index in indices]


def get_suggested_lines(*arguments, **options):
    with pytest.raises(InputError, match=r"Set one of these lines in dataset.yaml") as error:
        load_regions(*arguments, **options)
    return [line.strip() for line in str(error.value).splitlines()[1:]]


def test_coco_results_with_two_catalogs_need_a_declaration():
    write_coco("instances_test.json", ["test.jpg"])
    write_coco("instances_train.json", ["train.jpg"])
    for name in ("a", "b"):
        dump_json(Path(f"{name}.json"), [CAT | {"score": 0.5, "category_id": 1 + (name == "b")}])
    paths = "[a.json, b.json]"
    _, line = get_suggested_lines(paths)
    line, _ = get_suggested_lines(paths, line=line)
    assert load_regions(paths, ["train.jpg", "test.jpg"], line)[1] == [["cat"], ["dog"]]


def test_coco_catalogs_that_agree_need_no_declaration():
    write_coco("instances_val.json", ["a.jpg"])
    write_coco("image_info.json", ["a.jpg", "b.jpg"], [])
    dump_json(Path("results.json"), [CAT | {"score": 0.5}])
    assert load_regions("results.json")[1] == [["cat"]]


def test_coco_crowds_are_omitted_and_counted_on_every_open():
    crowds = [CAT | {"iscrowd": 1}, CAT | {"iscrowd": True, "image_id": 2}]
    write_coco("i.json", ["a.jpg", "b.jpg"], [CAT | {"iscrowd": 0}, *crowds])
    for _ in range(2):
        regions, names = load_regions("i.json", ["a.jpg", "b.jpg"])
        assert names == [["cat"], None]
        assert read_notes(regions.files[0]) == ["crowd annotations (iscrowd) left out: 2 (image 1, image 2)"]


def test_coco_box_with_negative_size_is_read_from_its_corners():
    write_coco("i.json", ["a.jpg"], [CAT | {"bbox": [40, 60, -30, -40]}])
    assert load_regions("i.json")[0].graph(0).box.tolist() == [CORNERS]


def test_coco_coordinates_keep_the_bits_that_stored_digests_cover():
    write_coco("i.json", ["a.jpg"], [CAT | {"bbox": [-0.0, 20, 30, 40]}])
    assert np.signbit(load_regions("i.json")[0].read_boxes(np.arange(1))).tolist() == [[True, False, False, False]]


def test_dataset_yaml_with_only_region_keys_applies_to_a_published_benchmark():
    write_vqa(Path())
    write_coco("instances_a.json", ["a.jpg"])
    write_coco("instances_b.json", ["b.jpg"])
    dump_json(Path("results.json"), [CAT | {"score": 0.5}])
    write_text("dataset.yaml", "coco_catalog: instances_b.json")
    assert open_dataset(DataConfig(data=".", regions="results.json")).regions.ids == ["b"]


def test_coco_file_name_with_nul_is_rejected():
    write_coco("i.json", ["a\0.jpg"])
    with pytest.raises(InputError, match=r"i.json.*NUL"):
        load_regions("i.json")


@pytest.mark.parametrize(
    ("image", "line", "expected"),
    [("1.jpg", "", "dog"), ("1", "image_key: id", "cat"), ("1", "image_key: file_name", "dog")],
)
def test_coco_ids_that_collide_with_file_names(image, line, expected):
    write_coco("i.json", ["0.jpg", "1.jpg"], [CAT, CAT | {"image_id": 2, "category_id": 2}])
    assert load_regions("i.json", [image], line)[1] == [[expected]]


@pytest.mark.parametrize("layout", ["coco", "coco-splits", "yolo", "voc"])
def test_equal_file_names_are_identified_by_relative_path(layout):
    images = ["train/1.jpg", "val/1.jpg"]
    write_coco("coco/all.coco.json", images, [CAT, CAT | {"image_id": 2, "category_id": 2}])
    write_text("yolo/classes.txt", "cat\ndog")
    for index, (split, name) in enumerate([("train", "cat"), ("val", "dog")]):
        write_coco(f"coco-splits/{split}/_annotations.coco.json", ["1.jpg"], [CAT | {"category_id": index + 1}])
        write_text(f"yolo/labels/{split}/1.txt", f"{index}{YOLO_BOX[1:]}")
        write_photo(f"yolo/images/{split}/1.jpg")
        write_voc(f"voc/Annotations/{split}/1.xml", format_voc_object(name), "1.jpg")
    assert load_regions(layout, images)[1] == [["cat"], ["dog"]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [({"shapes": [], "imagePath": "a.jpg"}, "LabelMe"), ({"images": [], "categories": []}, "annotations")],
)
def test_valid_json_in_another_format_is_not_reported_as_corrupt(content, expected):
    dump_json(Path("i.json"), content)
    with pytest.raises(InputError, match=expected) as error:
        load_regions("i.json")
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize("name", ["on", "no", "007", "1.50", "null"])
def test_yolo_class_names_are_read_as_written(name):
    write_yolo(YOLO_BOX, f"names: [{name}, off]")
    assert load_regions("labels")[1] == [[name]]


def test_yolo_class_lists_that_differ_need_a_declaration():
    write_yolo(YOLO_BOX)
    write_text("classes.txt", "cat\ndog\n")
    assert load_regions("labels")[1] == [["cat"]]
    write_text("classes.txt", "dog\ncat\n")
    assert [load_regions("labels", line=line)[1] for line in get_suggested_lines("labels")] == [[["cat"]], [["dog"]]]
    assert open_images("labels").regions.get_names(0) == ["dog"]


def test_yolo_labels_that_match_no_photo_are_rejected():
    write_photo("images/a.jpg")
    write_text("labels/a_jpg.txt", YOLO_BOX)
    with pytest.raises(InputError, match=r"no label file \(a_jpg.txt\) matches a photo"):
        load_regions("labels")


def test_yolo_prediction_without_detections_is_counted():
    for name in "abc":
        write_photo(f"photos/{name}.jpg")
    write_text("predict/labels/a.txt", YOLO_BOX)
    write_text("predict2/labels/b.txt", YOLO_BOX)
    regions, names = load_regions("[predict, predict2]", ["a.jpg", "b.jpg", "c.jpg"])
    assert names == [["class 0"], ["class 0"], None]
    assert "1 (c.jpg)" in read_notes(regions.files[0])[0]


@pytest.mark.parametrize(
    ("columns", "keypoint_shape", "score", "is_annotated"),
    [
        ("0.31 7", None, 0.31, False),
        ("7", None, 1, False),
        ("0.2 0.4 2 0.3 0.5 1", None, 1, True),
        ("0.2 0.4 0.9 0.3 0.5 0.8", [2, 3], 1, True),
        ("0.2 0.4 0.9 0.3 0.5 0.8 0.31", [2, 3], 0.31, False),
        ("0.2 0.4 0.3 0.5 0.31 1", [2, 2], 0.31, False),
    ],
)
def test_yolo_columns_after_the_box(columns, keypoint_shape, score, is_annotated):
    write_yolo(f"{YOLO_BOX} {columns}", "names: [cat]\n" + (f"kpt_shape: {keypoint_shape}" if keypoint_shape else ""))
    regions, _ = load_regions("labels")
    assert np.allclose(regions.graph(0).box, [CORNERS])
    assert np.allclose(regions.graph(0).x, [[score]])
    assert regions.annotated == is_annotated


@pytest.mark.parametrize(
    ("columns", "line_format"), [("0.31 1", "box conf id"), ("0.2 0.4 0.9 0.3 0.5 0.8 0.31", "pose 2x3 conf")]
)
def test_yolo_lines_that_fit_two_formats_need_a_declaration(columns, line_format):
    write_yolo(f"{YOLO_BOX} {columns}")
    lines = get_suggested_lines("labels")
    graphs = {line: load_regions("labels", line=line)[0].graph(0) for line in lines}
    assert np.allclose(graphs[f"yolo_format: {line_format}"].box, [CORNERS])
    assert np.allclose(graphs[f"yolo_format: {line_format}"].x, [[0.31, 0]])


def test_yolo_polygons_of_different_lengths_need_no_declaration():
    write_yolo(f"0 .2 .25 .1 .3 .4 .75\n0 .2 .25 .1 .3 .4 .75 .3 .5\n{YOLO_BOX}")
    assert np.allclose(load_regions("labels")[0].graph(0).box, [CORNERS] * 3)


def test_yolo_line_that_contradicts_kpt_shape_is_rejected():
    write_yolo(f"{YOLO_BOX} 0.2 0.4 2", "names: [cat]\nkpt_shape: [17, 3]")
    with pytest.raises(InputError, match=r"a.txt, line 1: `pose 17x3` does not fit 7 values"):
        load_regions("labels")


def test_voc_gives_the_same_regions_as_coco():
    part = format_voc_object("head", (12, 22, 20, 30)).replace("object>", "part>")
    write_voc("train/a.xml", format_voc_object("cat", extra=f"{part}<difficult>1</difficult>"), "old.jpg")
    write_voc("val/b.xml", format_voc_object("dog", (0.0, 0.0, 40.5, 60)), size=(0, 0))
    write_photo("b.jpg")
    regions, names = load_regions("[train, val]", ["a.jpg", "old.jpg", "b.jpg"])
    assert names == [["cat"], ["cat"], ["dog"]]
    assert regions.read_boxes(np.arange(2)).tolist() == [CORNERS, [0, 0, 40.5, 60]]
    assert regions.sizes.tolist() == [[100, 80]] * 2
    assert regions.annotated
    write_coco("i.json", ["a.jpg"])
    write_text("names.txt", "dog\ncat")
    assert regions.extractor == load_regions("i.json")[0].extractor
    assert regions.extractor == load_regions("train", line="class_names: names.txt")[0].extractor


def test_voc_file_names_that_collide_need_a_declaration():
    write_voc("xml/1.xml", format_voc_object("cat"), "2.jpg")
    write_voc("xml/2.xml", format_voc_object("dog"), "3.jpg")
    assert [load_regions("xml", ["2.jpg"], line)[1] for line in get_suggested_lines("xml")] == [[["cat"]], [["dog"]]]


def test_cvat_xml_error_names_the_format():
    write_text("annotations.xml", "<annotations><image name='a.jpg'/></annotations>")
    with pytest.raises(InputError, match="CVAT"):
        load_regions("annotations.xml")


@pytest.mark.parametrize("export", ["json", "json-min"])
@pytest.mark.parametrize(
    "value",
    [
        {"x": 10, "y": 25, "width": 30, "height": 50, "rotation": 0, "rectanglelabels": ["cat"]},
        {"x": 40, "y": 25, "width": 40, "height": 37.5, "rotation": 90, "rectanglelabels": ["cat"]},
        {"points": [[10, 25], [40, 50], [20, 75]], "polygonlabels": ["cat"]},
    ],
)
def test_label_studio_percentages_become_pixels(export, value):
    size = {"original_width": 100, "original_height": 80}
    data = {"image": "/data/upload/3/0a1b2c3d-a.jpg"}
    annotations = [{"result": [], "was_cancelled": True}, {"result": [size | {"value": value}]}]
    task = {"data": data, "annotations": annotations} if export == "json" else data | {"label": [size | value]}
    dump_json(Path("export.json"), [task])
    regions, names = load_regions("export.json", ["a.jpg", data["image"]])
    assert names == [["cat"], ["cat"]]
    assert np.allclose(regions.graph(0).box, [CORNERS])
    assert regions.annotated


def test_label_studio_coco_export_is_found_in_its_directory():
    write_coco("export/result.json", ["images\\0a1b2c3d-a.jpg"])
    assert load_regions("export", ["0a1b2c3d-a.jpg"])[1] == [["cat"]]


def test_relations_use_the_declared_regions_and_exclude_copies_of_val_images():
    ids = range(1, 9)
    boxes = {index: [[index % 7, 5, 20, 20], [50, 30, 20, 20]] for index in ids}  # image 8 is a copy of image 1
    annotations = [CAT | {"image_id": index, "bbox": box} for index in ids for box in boxes[index]]
    write_coco("i.json", [f"p{index}.jpg" for index in ids], annotations)
    dump_json(Path("image_data.json"), [{"image_id": index, "width": 100, "height": 80} for index in ids])
    scenes = []
    for index in ids:
        subject, target = (dict(zip("xywh", box, strict=True)) for box in boxes[index])
        scenes.append({"image_id": index, "relationships": [{"predicate": "on", "subject": subject, "object": target}]})
    dump_json(Path("relationships.json"), scenes)
    write_text("train.csv", "image,question,answer\np2.jpg,What is it?,x\n")
    write_text("val.csv", "image,question,answer\np1.jpg,What is it?,x\n")
    write_text("dataset.yaml", "train: train.csv\nval: val.csv\nregions: i.json")
    classifier = train_relations(".", "classifier", RelationConfig(epochs=1, channels=4), device="cpu")
    assert len(classifier.spec.seen) == 6
    assert evaluate_relations("classifier", ".", device="cpu")["triples"] == 2


def test_results_of_two_splits_share_a_catalog_with_any_name():
    write_coco("truth.json", ["2.jpg", "1.jpg", "3.jpg"])
    for image_id in (1, 2):
        dump_json(Path(f"r{image_id}.json"), [CAT | {"score": 0.5, "image_id": image_id, "category_id": image_id}])
    regions, names = load_regions("[r1.json, r2.json]", ["2.jpg", "1.jpg", "3.jpg"])
    assert names[:2] == [["cat"], ["dog"]]
    assert regions.stored_counts[regions.index["3"]] == 0


def test_a_directory_of_coco_files_is_read_under_any_file_names():
    write_coco("annotations/boxes.json", ["a.jpg"])
    assert load_regions("annotations")[1] == [["cat"]]


def test_voc_photos_with_one_name_are_identified_by_their_paths():
    for name in ("cat", "dog"):
        write_voc(f"{name}/Annotations/1.xml", format_voc_object(name), "1.jpg")
        write_photo(f"{name}/JPEGImages/1.jpg")
    assert load_regions("[cat, dog]", ["cat/JPEGImages/1.jpg", "dog/JPEGImages/1.jpg"])[1] == [["cat"], ["dog"]]

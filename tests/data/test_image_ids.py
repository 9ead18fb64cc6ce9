from pathlib import Path

import h5py
import numpy as np
import pytest

from relvqa import InputError
from relvqa.data import image_ids
from relvqa.data.image_ids import assign_image_ids, build_image_reference
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.regions import Regions
from relvqa.data.store import Image, is_store, open_store, write_store


def build_regions(*ids, aliases=None):
    """Each image's feature is its index."""
    images = [Image(id_, [[index]], alias=aliases[index] if aliases else "") for index, id_ in enumerate(ids)]
    write_store("regions.h5", images)
    return Regions([open_store(Path("regions.h5"))])


def build_reference(value, question_file="questions.csv"):
    return normalize_image_id(build_image_reference(value, Path(question_file)))


@pytest.mark.parametrize(
    "value", [42, "042", "42.jpg", "./42.PNG", r"C:\photos\42.jpg", "https://example.org/COCO_val2014_000000000042.jpg"]
)
def test_a_path_resolves_to_an_unambiguous_name(value):
    assert build_regions(7, 42).find_image(build_reference(value)) == 1


def test_each_path_resolves_to_the_id_that_it_was_assigned():
    paths = ["1.jpg", "01.jpg", "a/1.jpg", "b/a/1.jpg", "b/1.jpg", "b/1.png", r"c\1.jpg", "cat.jpg", "a/dog.jpg"]
    ids = assign_image_ids(paths)
    regions = build_regions(*(ids[path] for path in paths))
    assert [regions.find_image(build_reference(path)) for path in paths] == list(range(len(paths)))
    assert [regions.find_image(ids[path]) for path in paths] == list(range(len(paths)))


def test_a_name_in_two_directories_needs_its_path_or_a_question_file_beside_it():
    regions = build_regions("train/1", "val/1")
    assert regions.find_image(build_reference("images/val/1.jpg")) == 1
    assert regions.find_image(build_reference("1.jpg", "val/metadata.csv")) == 1
    with pytest.raises(InputError, match=r"'1.jpg' is ambiguous.*train/1, val/1"):
        regions.find_image(build_reference("1.jpg"))
    with pytest.raises(InputError, match="holds no image"):
        regions.find_image(build_reference("test/1.jpg"))


def test_an_image_whose_photo_has_another_name_is_matched_by_its_id():
    write_store("regions.h5", [Image("1", [[0]], photo="blobs/9f3a"), Image("val/1", [[1]], photo="val/1.jpg")])
    regions = Regions([open_store(Path("regions.h5"))])
    references = [build_reference("1.jpg", f"{split}/metadata.csv") for split in ("train", "val")]
    assert [regions.find_image(reference) for reference in references] == [0, 1]


def test_a_number_that_is_an_id_and_another_file_name_is_refused_without_the_suffix():
    regions = build_regions("0", "1", "2", aliases=["1", "2", "3"])
    assert [regions.find_image(build_reference(value)) for value in ("0.jpg", "1.jpg", "2.jpg", 3)] == [0, 1, 2, 2]
    with pytest.raises(InputError, match=r"'1' is ambiguous.*image_key: id"):
        regions.find_image(1)


def test_two_paths_are_one_image_only_if_one_ends_in_the_other_or_the_files_are_copies():
    def resolve_all(*paths):
        return set(build_regions(1).resolver.resolve_all({build_reference(path): "q.csv" for path in paths}).values())

    assert resolve_all("1.jpg", "data/a/1.jpg", "a/1.jpg") == {"1"}
    with pytest.raises(InputError, match="would be one image"):
        resolve_all("1.jpg", "a/1.jpg", "b/1.jpg")
    for directory in "ab":
        Path(directory).mkdir()
        Path(directory, "1.jpg").write_bytes(b"same")
    assert resolve_all("a/1.jpg", "b/1.jpg") == {"1"}


def test_resolving_one_of_many_images_with_one_name_ranks_only_that_image(monkeypatch):
    regions = build_regions(*(f"case{index}/scan/source" for index in range(50)))
    ranked = []
    monkeypatch.setattr(image_ids, "_rank_match", lambda _, image: ranked.append(image.id))
    assert regions.find_image("case7/scan/source.jpg") == 7 and set(ranked) == {"case7/scan/source"}


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_store_opens_while_the_caller_has_it_open_in_h5py(mode):
    write_store("regions.h5", [Image("a", np.full((1, 2), 3))])
    with h5py.File("regions.h5", mode):
        assert is_store(Path("regions.h5")) and open_store(Path("regions.h5")).features.tolist() == [[3, 3]]

"""The selection of region files, and the reporting of unused ones."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from region_writers import assert_regions_equal, write_tsv, write_vinvl
from support import dump_json, random_images, write_ban, write_vqa

from relvqa.config import DataConfig
from relvqa.data.check import check_data
from relvqa.data.dataset import open_dataset, open_images
from relvqa.data.file_index import FileIndex
from relvqa.data.store import write_store
from relvqa.utils.errors import InputError


def load_regions(directory, **options):
    return open_dataset(DataConfig(data=str(directory), **options)).regions


@pytest.fixture
def gqa(tmp_path):
    """GQA's questions and scene graphs, without features. As published, testdev has no graphs."""
    objects = {"1": {"name": "cup", "x": 10, "y": 10, "w": 50, "h": 50}}
    for split, ids in {"train": range(1, 9), "val": range(9, 13), "testdev": ["n1"]}.items():
        questions = {f"q{key}": {"imageId": key, "question": f"Is it {key}?", "answer": "cup"} for key in ids}
        dump_json(tmp_path / f"{split}_balanced_questions.json", questions)
        if split != "testdev":
            scenes = {key: {"width": 640, "height": 480, "objects": objects} for key in ids}
            dump_json(tmp_path / f"{split}_sceneGraphs.json", scenes)
    return tmp_path


def test_check_accepts_scenes_without_features_and_reports_ground_truth(gqa):
    report = check_data(DataConfig(data=str(gqa)))
    assert report["problems"] == []
    assert "ground-truth" in report["regions"]["annotated"]
    assert "passed_over" not in report


@pytest.mark.parametrize(
    "name", ["mine.npy", "vectors.pt", "obj.tsv", "features/1.pkl", "features/1.bin", "objectFeatures.zip"]
)
def test_unrecognized_features_are_never_replaced_by_ground_truth(name, gqa):
    path = gqa / name
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, {"embedding": np.ones((3, 8))})
    else:
        path.write_text("1\t" + "A" * 200)
    with pytest.raises(InputError, match=f"{name}: may hold features.*--regions scenes"):
        load_regions(gqa)
    assert load_regions(gqa, regions="scenes").annotated


def test_detected_regions_take_precedence_over_scene_graphs(gqa):
    write_vinvl(gqa, random_images())
    assert not load_regions(gqa).annotated
    assert load_regions(gqa).get_names(0)[0] == "cup"


@pytest.mark.parametrize("fixed_directory", ["", "fixed/"])
def test_suggested_option_selects_ban_fixed_regions(fixed_directory, tmp_path, capsys):
    fixed = random_images(regions=4, seed=1)
    write_vqa(tmp_path)
    for split, part in (("train", slice(8)), ("val", slice(8, None))):
        write_ban(tmp_path / f"{split}.hdf5", random_images()[part])
        write_ban(tmp_path / f"{fixed_directory}{split}36.hdf5", fixed[part], fixed=True)
    write_tsv(tmp_path, fixed)
    assert_regions_equal(load_regions(tmp_path), random_images())
    (choice,) = shlex.split(re.search(r"--regions (.+)", capsys.readouterr().err)[1])
    assert_regions_equal(load_regions(tmp_path, regions=choice), fixed)


def test_a_tsv_is_converted_only_if_the_hdf5_lacks_some_of_it(tmp_path):
    write_tsv(write_vqa(tmp_path), random_images())
    write_ban(tmp_path / "train.hdf5", random_images()[:8])
    assert len(load_regions(tmp_path).files) == 2
    write_ban(tmp_path / "val.hdf5", random_images()[8:])
    assert [file.path.name for file in load_regions(tmp_path).files] == ["train.hdf5", "val.hdf5"]
    write_tsv(tmp_path, random_images(seed=1))
    with pytest.raises(InputError, match="different regions"):
        load_regions(tmp_path)


def test_check_lists_a_bounded_number_of_unused_files(tmp_path):
    write_store(tmp_path / "regions.h5", random_images())
    Path("dataset.yaml").write_text("train: train.tsv")
    rows = "".join(f"{row}\t{row}\t{row + 1}\tWhat is it?\tcup\n" for row in range(12))
    Path("train.tsv").write_text("row\tquestion_id\timage_id\tquestion\tanswer\n" + rows)
    for name in ["other.pt", "val.tsv", *(f"{number}.jpg" for number in range(20))]:
        Path(name).touch()
    assert check_data(DataConfig(data="."))["passed_over"] == {
        "not used": ["*.jpg (20 files)", "val.tsv"],
        "may hold features, in a form that is not understood": ["other.pt"],
    }
    for number in range(100):
        dump_json(tmp_path / f"notes/{number}/note.json", {})
    unused = check_data(DataConfig(data="."))["passed_over"]["not used"]
    assert len(unused) == 41
    assert unused[-1] == "and 62 more files"


def test_zipped_features_get_a_hint(tmp_path):
    (write_vqa(tmp_path) / "trainval.zip").touch()
    with pytest.raises(InputError, match=r"unzip trainval.zip"):
        load_regions(tmp_path)


def test_find_one_rejects_matches_that_differ(tmp_path):
    for fold in "ab":
        dump_json(tmp_path / fold / "same.json", 1)
        dump_json(tmp_path / fold / "equal_size.json", fold)
        dump_json(tmp_path / fold / "dataset.yaml", {"train": "train.csv"})
    assert FileIndex(tmp_path).find_one(r"same\.json") == tmp_path / "a/same.json"
    for pattern in (r"equal_size\.json", r"dataset\.yaml"):
        with pytest.raises(InputError, match=r"a/.*b/.*--data"):
            FileIndex(tmp_path).find_one(pattern)


def test_store_opens_without_questions(tmp_path):
    write_store(tmp_path / "regions.h5", random_images())
    assert_regions_equal(open_images(tmp_path / "regions.h5").regions, random_images())

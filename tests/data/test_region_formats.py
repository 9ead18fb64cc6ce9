"""Every region format gives the same regions, and errors identify the corrupt file."""

import json
import pickle
import resource
import signal
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
import torch
from region_writers import WRITERS, assert_regions_equal, cast_to_float64, encode_base64, pad_rows, write_tsv
from support import TINY, dump_json, random_images, write_ban, write_vqa

import relvqa
from relvqa.data.dataset import open_images
from relvqa.data.store import Image, write_store
from relvqa.utils.errors import InputError

THIRD_PARTY_FORMATS = [name for name in WRITERS if name != "store"]


def load_regions(path):
    regions = open_images(path).regions
    regions.validate_features()
    return regions


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = write_vqa(tmp_path_factory.mktemp("reference"))
    write_store(directory / "regions.h5", random_images())
    model = relvqa.load(relvqa.train(data=directory, graph="spatial", out=str(directory / "run"), **TINY)["run"], "cpu")
    return model, predict_scores(model, directory)


def predict_scores(model, directory):
    dataset = model.open_dataset(data=str(directory))
    return next(model.predict_scores(iter([model.create_loader(dataset, dataset.get_split("val"))]), [np.arange(12)]))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_regions_and_predictions(name, tmp_path, reference):
    WRITERS[name](write_vqa(tmp_path), random_images())
    before = sorted(tmp_path.rglob("*"))
    assert_regions_equal(load_regions(tmp_path), random_images())
    assert predict_scores(reference[0], tmp_path).equal(reference[1])
    assert sorted(tmp_path.rglob("*")) == before  # the directory may be read-only


@pytest.mark.parametrize("name", ["openvqa", "openvqa-gqa", "rosita"])
def test_a_square_matrix_is_not_misread(name, tmp_path):
    WRITERS[name](tmp_path, images := random_images(regions=6, width=6))
    assert_regions_equal(load_regions(tmp_path), images)


def test_regat_download_prefers_adaptive_regions_and_memory_maps_them(tmp_path):
    fixed = random_images(regions=4, seed=1)
    write_ban(tmp_path / "fixed/train36.hdf5", fixed, fixed=True)
    write_ban(tmp_path / "adaptive/train.hdf5", random_images())
    assert_regions_equal(regions := load_regions(tmp_path), random_images())
    assert_regions_equal(load_regions(tmp_path / "fixed"), fixed)
    assert isinstance(regions.files[0].features.base, np.memmap) and tmp_path in regions.files[0].path.parents


@pytest.mark.parametrize("shape", [(49, 5), (5, 7, 7), (1, 5, 7, 7), (7, 7, 5)])
def test_grids_become_cells_in_row_order(shape, tmp_path):
    cells = np.arange(49 * 5, dtype="f4").reshape(49, 5)
    np.savez(tmp_path / "3.npz", x=(cells if shape[-1] == 5 else cells.T).reshape(shape))
    regions = load_regions(tmp_path)
    assert regions.files[0].kind == "grid" and np.array_equal(regions.graph(0).x, cells)
    assert regions.graph(0).box[8].tolist() == [32, 32, 63, 63]


@pytest.mark.parametrize("name", THIRD_PARTY_FORMATS)
@pytest.mark.parametrize("corruption", ["NaN", "inverted"])
def test_invalid_value_error_names_the_file_and_the_image(name, corruption, tmp_path):
    images = random_images()
    (images[6].features if corruption == "NaN" else images[6].boxes)[0, 0] = np.nan if corruption == "NaN" else 9999
    WRITERS[name](tmp_path, images)
    with pytest.raises(InputError, match=rf"{tmp_path}.*image \S*7\b.*{corruption}"):
        load_regions(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_is_reported_and_not_cached(name, tmp_path, monkeypatch):
    monkeypatch.setenv("RELVQA_CACHE", str(tmp_path / ".cache"))
    WRITERS[name](tmp_path, random_images(width=64))
    largest_file = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[: largest_file.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=str(largest_file)):
        load_regions(tmp_path)
    assert all(path.name.startswith(".lock") for path in tmp_path.glob(".cache/*"))


@pytest.mark.parametrize("name", ["tsv", "rosita", "npy", "lmdb"])
def test_differing_widths_are_rejected(name, tmp_path):
    WRITERS[name](tmp_path, random_images(3) + random_images(1, width=9, first_id=4))
    with pytest.raises(InputError, match=r"image \S*4\S*: features are 9 wide"):
        load_regions(tmp_path)


def test_corrupt_base64_is_rejected_unless_the_image_has_a_valid_row(tmp_path):
    write_tsv(tmp_path, images := random_images(3))
    lines = (path := tmp_path / "regions.tsv.0").read_bytes().splitlines(keepends=True)
    corrupt_line = lines[1][:-9] + b"*" + lines[1][-8:]
    path.write_bytes(lines[0] + corrupt_line + lines[2])
    with pytest.raises(InputError, match=r"regions.tsv.0, line 2, image 2"):
        load_regions(tmp_path)
    path.write_bytes(lines[0] + corrupt_line + lines[2] + lines[1] + lines[0])
    assert_regions_equal(load_regions(tmp_path), images)


def test_conflicting_duplicates_are_rejected_within_and_across_files(tmp_path):
    write_tsv(tmp_path, random_images(3) + random_images(1, seed=5))
    with pytest.raises(InputError, match="line 4: image 1 occurs twice"):
        load_regions(tmp_path)
    write_tsv(tmp_path, random_images(3))
    write_store(tmp_path / "other.h5", random_images(1, seed=5))
    with pytest.raises(InputError, match=r"image 1 has different regions in .*other.h5 and in .*regions.tsv"):
        load_regions(tmp_path)


def test_features_of_two_extractors_are_not_mixed(tmp_path):
    write_store(tmp_path / "a.h5", random_images(2), extractor="one")
    write_store(tmp_path / "b.h5", random_images(2, first_id=5), extractor="another")
    with pytest.raises(InputError, match="different extractors"):
        load_regions(tmp_path)


@pytest.mark.parametrize("images", [4, 30])
def test_the_index_of_another_file_is_rejected(images, tmp_path):
    write_ban(tmp_path / "train.hdf5", random_images()).write_bytes(pickle.dumps({i: i for i in range(images)}))
    with pytest.raises(InputError, match=r"train_imgid2idx.pkl: belongs to another file"):
        load_regions(tmp_path)


def test_a_python_2_index_with_windows_line_ends_is_read(tmp_path):
    index = write_ban(tmp_path / "train.hdf5", images := random_images(2))
    index.write_bytes(b"(dp0\r\nI1\r\nI0\r\nsI2\r\nI1\r\ns.")
    assert_regions_equal(load_regions(tmp_path), images)


class FileCreatingPayload:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_a_pickle_that_calls_anything_is_rejected(tmp_path):
    write_ban(tmp_path / "a/train.hdf5", random_images()).write_bytes(pickle.dumps(FileCreatingPayload()))
    (tmp_path / "b").mkdir()
    np.save(tmp_path / "b/1.npy", {"features": FileCreatingPayload()})
    for directory, name in (("a", "imgid2idx.pkl"), ("b", "1.npy")):
        with pytest.raises(InputError, match=f"{name}: refused"):
            load_regions(tmp_path / directory)
    assert not Path("touched").exists()


@pytest.mark.parametrize("max_bytes", [100, 2000, 6000])
def test_write_failure_is_reported_and_leaves_no_file(max_bytes, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(InputError, match=r"regions.h5: cannot be written"):
            write_store(tmp_path / "regions.h5", random_images())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_limits_and_newer_formats_are_rejected(tmp_path):
    with pytest.raises(InputError, match="the limit is 2048"):
        write_store(tmp_path / "regions.h5", random_images(1, regions=2049))
    write_store(tmp_path / "regions.h5", random_images(1))
    with h5py.File(tmp_path / "regions.h5", "r+") as file:
        file.attrs["version"] = 99
    with pytest.raises(InputError, match="upgrade relvqa"):
        load_regions(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_boxes_from_0_to_1_are_scaled_by_the_size(name, tmp_path):
    images = random_images()
    normalized_images = [image._replace(boxes=image.boxes / np.float32([640, 480, 640, 480])) for image in images]
    WRITERS[name](tmp_path, normalized_images)
    regions = load_regions(tmp_path)
    for image in images:
        assert np.allclose(regions.graph(regions.find_image(image.id)).box, image.boxes, atol=0.01)


@pytest.mark.parametrize("name", ["store", "adaptive", "tsv", "rosita", "npy", "lmdb"])
@pytest.mark.parametrize("value", [0, -1])
def test_uncounted_padding_is_removed(name, value, tmp_path):
    images = random_images()
    padded_images = [i._replace(features=pad_rows(i.features, value), boxes=pad_rows(i.boxes, value)) for i in images]
    WRITERS[name](tmp_path, padded_images)
    assert_regions_equal(load_regions(tmp_path), images)


def test_padding_is_found_without_boxes_and_a_blank_region_with_a_box_is_kept(tmp_path):
    np.save(tmp_path / "1.npy", pad_rows(np.array([[0.0, 0], [1, 0]])))
    assert load_regions(tmp_path).counts.tolist() == [2]
    image = random_images(1, regions=3)[0]
    image.features[-1] = 0
    write_store("store/regions.h5", [image])
    assert_regions_equal(load_regions(Path("store")), [image])


@pytest.mark.parametrize("name", ["store", "adaptive", "tsv", "rosita"])
@pytest.mark.parametrize(
    ("change", "message"), [(lambda b: b[:, [0, 1, 0, 1]], "are empty"), (lambda b: b * 3, "lie mostly outside")]
)
def test_implausible_boxes_are_rejected(name, change, message, tmp_path):
    WRITERS[name](tmp_path, [image._replace(boxes=change(image.boxes)) for image in random_images()])
    with pytest.raises(InputError, match=f"{tmp_path}.*{message}"):
        load_regions(tmp_path)


def test_a_few_implausible_boxes_are_kept(tmp_path):
    images = random_images()
    images[0].boxes[0] = 700, 0, 800, 50
    images[1].boxes[0] = 5, 5, 5, 5
    write_store(tmp_path / "regions.h5", images)
    assert_regions_equal(load_regions(tmp_path), images)


def test_float64_features_in_a_tsv_are_not_read_as_twice_as_many(tmp_path):
    images = random_images(width=256)
    write_tsv(tmp_path, cast_to_float64(images, "features"))
    assert_regions_equal(load_regions(tmp_path), images)


def test_six_column_boxes_are_read(tmp_path):
    box = np.float32([[0.25, 0.5, 0.75, 1, 0.5, 0.5]])
    np.save(tmp_path / "1.npy", np.ones((1, 8)))
    np.save(tmp_path / "1_info.npy", {"bbox": box, "image_width": 640, "image_height": 480})
    assert load_regions(tmp_path).graph(0).box.tolist() == [[160, 240, 480, 480]]


def test_oscar_labels_from_another_detector_do_not_become_the_boxes(tmp_path):
    features = np.float32([[3, 3, 0.25, 0.5, 0.75, 1, 0.5, 0.5]])
    (tmp_path / "val.feature.tsv").write_text(
        f"1\t{json.dumps({'num_boxes': 1, 'features': encode_base64(features)})}\n"
    )
    (tmp_path / "val.label.tsv").write_text('1\t[{"class": "cup", "rect": [0, 0, 50, 50]}]\n')
    (tmp_path / "val.hw.tsv").write_text('1\t[{"height": 480, "width": 640}]\n')
    assert load_regions(tmp_path).graph(0).box.tolist() == [[160, 240, 480, 480]]


@pytest.mark.parametrize(
    ("features", "boxes"),
    [("bu_att/{}.npz", "bu_box/{}.npy"), ("feats/val/{}.npz", "boxes/val/{}.npy"), ("f/{}.npz", "f/{}_boxes.npy")],
)
def test_boxes_in_separate_files_join_their_features(features, boxes, tmp_path):
    images = random_images(3)
    for pattern in (features, boxes, "bu_fc/1"):
        Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    for image in images:
        np.savez_compressed(features.format(image.id), feat=image.features)
        np.save(boxes.format(image.id), image.boxes)
        np.save(f"bu_fc/{image.id}", image.features.mean(0))
    # The files hold no size, so it is taken from the boxes.
    assert_regions_equal(
        load_regions(tmp_path), [image._replace(size=image.boxes[:, 2:].max(0).tolist()) for image in images]
    )
    Path(boxes.format(2)).unlink()
    with pytest.raises(InputError, match=r"2.npz: has no file of boxes"):
        load_regions(tmp_path)


def test_boxes_in_a_record_are_used_or_rejected(tmp_path):
    image = random_images(1)[0]
    np.save(tmp_path / "1.npy", {"image_bboxes": image.boxes, "image_feat": image.features})
    assert np.array_equal(load_regions(tmp_path).graph(0).box, image.boxes)
    np.save(tmp_path / "1.npy", {"rectangles": image.boxes, "image_feat": image.features})
    with pytest.raises(InputError, match="'rectangles' looks like boxes"):
        load_regions(tmp_path)


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize("in_lmdb", [True, False])
def test_a_grid_need_not_be_square(channels_first, in_lmdb, tmp_path):
    cells = np.random.default_rng(0).random((2, 3, 16), "f4")
    stored = (cells.transpose(2, 0, 1) if channels_first else cells)[None]
    if in_lmdb:
        with lmdb.open("resnet.lmdb") as database, database.begin(write=True) as transaction:
            transaction.put(b"1", pickle.dumps({"features": stored}))
    else:
        np.savez("1.npz", x=stored)
    regions = load_regions(tmp_path)
    assert regions.kind == "grid"
    assert np.array_equal(regions.graph(0).x, cells.reshape(6, 16))
    assert regions.graph(0).box[3].tolist() == [0, 32, 31, 63]


@pytest.mark.parametrize("shape", [(5, 5, 5), (4, 5, 6), (2048, 36)])
def test_ambiguous_axes_are_rejected(shape, tmp_path):
    np.save("1.npy", np.ones(shape))
    with pytest.raises(InputError, match=r"1.npy: the axes .* are ambiguous"):
        load_regions(tmp_path)


def test_openvqa_clevr_grids_get_split_specific_ids(tmp_path):
    for split in ("train", "val"):
        dump_json(tmp_path / f"raw/CLEVR_{split}_questions.json", {})
        Path("feats", split).mkdir(parents=True)
        np.savez(f"feats/{split}/0.npz", x=np.full((196, 4), len(split)))
    regions = load_regions(tmp_path)
    assert regions.graph(regions.find_image("CLEVR_train_000000.png")).x.unique().tolist() == [5]
    assert regions.graph(regions.find_image("CLEVR_val_000000.png")).x.unique().tolist() == [3]


def test_write_store_accepts_lists_tensors_and_large_integer_ids(tmp_path):
    features = torch.tensor([[1.0, 2]], requires_grad=True).bfloat16()
    images = [
        Image(2**70, [], [], [64, 48], names=[]),
        Image(torch.tensor(5), features, torch.tensor([[1, 2, 30, 40]]), torch.tensor([64, 48]), names=["cup"]),
        Image(np.uint64(2**63), [[1, 2]], [[1, 2, 30, 40]], np.array([64, 48]), names=np.array(["cup"])),
    ]
    write_store(tmp_path / "regions.h5", images)
    regions = load_regions(tmp_path)
    assert regions.ids == [str(2**70), "5", str(2**63)]
    assert regions.read_features(np.arange(3)).tolist() == [[0, 0], [1, 2], [1, 2]]
    assert regions.read_boxes(np.array([1, 2])).tolist() == [[1, 2, 30, 40]] * 2
    with pytest.raises(InputError, match=r"image 1: .*regular arrays"):
        write_store("ragged.h5", [Image(1, [[1, 2], [3]])])

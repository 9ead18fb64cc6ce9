"""With the real pretrained models: `make test-vision`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image, ImageOps
from support import TINY, run_command, run_examples

import relvqa
from relvqa import InputError
from relvqa.data.dataset import open_images
from relvqa.data.store import open_store
from relvqa.data.text_side import is_same_extractor, text_side_of
from relvqa.utils.boxes import box_iou
from relvqa.vision.extractor import Extractor
from relvqa.vision.text import embed_texts

pytestmark = pytest.mark.vision
SMALL = {"detector": "facebook/detr-resnet-50", "detector_size": 256, "device": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory, _isolate_cache_and_threads):
    """Matplotlib's portrait of Grace Hopper: as it is, mirrored, on its side, and on the right of an empty frame."""
    directory, exif = tmp_path_factory.mktemp("photos"), Image.Exif()
    portrait, frame = Image.open(cbook.get_sample_data("grace_hopper.jpg")), Image.new("RGB", (1200, 600), "grey")
    exif[0x0112] = 6
    frame.paste(portrait, (688, 0))
    portrait.save(directory / "plain.png"), ImageOps.mirror(portrait).save(directory / "flipped.png")
    portrait.rotate(90, expand=True).save(directory / "turned.png", exif=exif), frame.save(directory / "framed.jpg")
    (directory / "broken.jpg").write_text("not a photo")
    result = relvqa.extract(directory, directory / "regions.h5", mirror=True, **SMALL)
    assert result["extracted"] == 4 and [problem.split(":")[0] for problem in result["problems"]] == [
        f"{directory}/broken.jpg"
    ]
    return directory


def read_images(path):
    return {image.id: image for image in open_store(Path(path)).iterate_images()}


def test_the_person_is_detected(data):
    image = read_images(data / "regions.h5")["framed"]
    assert image.names[0] == "whole photo" and image.boxes[0].tolist() == [0, 0, 1200, 600]
    person = torch.tensor(image.boxes[image.names.index("person")])
    assert box_iou(person, torch.tensor([688.0, 20, 1200, 600])) > 0.75
    assert open_images(data).grid.counts.tolist() == [64] * 8


def test_the_default_networks_detect_objects_by_name(data):
    relvqa.extract(data / "framed.jpg", "open.h5", device="cpu")
    image = read_images("open.h5")["framed"]
    x = torch.tensor(image.features)
    side = text_side_of(open_store(Path("open.h5")).extractor)
    assert len(x) == 40 and image.names[0] == "whole photo" and {"hat", "glasses"} <= set(image.names)

    spectacles = side.detector.logits(x, embed_texts(side.detector, ["pair of spectacles"])).argmax()
    assert box_iou(torch.tensor(image.boxes[spectacles]), torch.tensor([865.0, 175, 1040, 225])) > 0.5
    captions = embed_texts(side.backbone, ["kitchen", "naval officer", "dog"])
    assert side.backbone.logits(x, captions)[0].argmax() == 1
    for space in (side.detector, side.backbone):
        assert 0.25 < x[:, space.start : space.stop].std() / x[:, : side.backbone.start].std() < 4


def test_a_network_without_a_text_side_has_the_identity_that_existing_stores_record(data):
    assert is_same_extractor(
        open_store(data / "regions.h5").extractor,
        '{"detector": "facebook/detr-resnet-50", "backbone": "facebook/dinov2-small", "threshold": 0.5, '
        '"max_regions": 100, "detector_size": 256, "backbone_size": 224, "grid": 8, "weights": "6537ff2ff45187e6c475"}',
    )


def test_rotation_and_mirroring(data):
    images = read_images(data / "regions.h5")
    np.testing.assert_allclose(images["turned"].features, images["plain"].features, atol=1e-3)
    np.testing.assert_allclose(images["plain (mirrored)"].grid, images["flipped"].grid, atol=1e-3)
    np.testing.assert_allclose(images["framed (mirrored)"].boxes[:, 0], 1200 - images["framed"].boxes[:, 2], atol=0.01)


def test_an_interrupted_extraction_continues_and_a_finished_one_takes_only_changes(data, monkeypatch):
    shutil.copytree(data, "copy", ignore=shutil.ignore_patterns("*.h5", "broken.jpg"))
    calls = []

    def interrupt_third_call(*arguments, call=Extractor.__call__):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(call(*arguments))
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Extractor, "__call__", interrupt_third_call)
        relvqa.extract("copy", "copy.h5", batch_size=1, **SMALL)
    assert relvqa.extract("copy", "copy.h5", device="cpu")["extracted"] == 2
    expected = read_images(data / "regions.h5")
    for key, image in read_images("copy.h5").items():
        np.testing.assert_allclose(image.features, expected[key].features, atol=1e-3)
    shutil.copy("copy/flipped.png", "copy/plain.png"), Path("copy/turned.png").unlink()
    assert relvqa.extract("copy", "copy.h5", **SMALL)["extracted"] == 1 and len(read_images("copy.h5")) == 4
    np.testing.assert_allclose(read_images("copy.h5")["plain"].grid, expected["flipped"].grid, atol=1e-3)
    assert sorted(path.name for path in Path().iterdir()) == ["copy", "copy.h5"]
    with pytest.raises(InputError, match="cannot be mixed"):
        relvqa.extract("copy", "copy.h5", threshold=0.9, **SMALL)


def test_a_photo_is_answered_as_its_stored_image_is_without_the_training_data(data, capsys):
    shutil.copytree(data, "data")
    questions = [{"image": name, "question": "Who is it?", "answer": name} for name in ("plain", "flipped", "framed")]
    Path("data/q.json").write_text(json.dumps(questions))
    Path("data/dataset.yaml").write_text("train: q.json")
    relvqa.train(data="data", graph="spatial", out="run", **TINY)
    by_id = relvqa.load("run", "cpu", "32").ask("framed", "Who is it?", picture="id.png")
    shutil.rmtree("data")
    result = run_command(
        capsys,
        "ask",
        "run",
        data / "framed.jpg",
        "Who is it?",
        "--picture",
        "photo.png",
        "--precision",
        32,
        "--device",
        "cpu",
    )
    assert result["answers"] == pytest.approx(by_id, abs=1e-3)
    assert np.abs(np.asarray(Image.open("id.png"), float) - np.asarray(Image.open("photo.png"))).mean() < 1
    with Image.open(data / "framed.jpg") as photo:
        assert relvqa.load("run", "cpu", "32").ask(photo, "Who is it?", picture="pil.png") == pytest.approx(
            by_id, abs=1e-3
        )
    with pytest.raises(InputError, match="other weights"):
        relvqa.load("run").ask(data / "plain.png", "Who is it?", backbone="microsoft/resnet-50")


def test_a_convolutional_backbone_from_a_directory_and_names_that_are_not_models(data):
    from huggingface_hub import snapshot_download

    directory = snapshot_download("microsoft/resnet-50", allow_patterns=["*.json", "*.safetensors"])
    relvqa.extract(data / "plain.png", "resnet.h5", backbone=directory, grid=7, detector_size=256)
    assert read_images("resnet.h5")["plain"].grid.shape == (7, 7, 2048)
    with pytest.raises(InputError, match="cannot be loaded"):
        relvqa.extract(data, "other.h5", detector=directory)


def test_the_manual_page_runs(data):
    Path("PHOTOS").mkdir()
    for name in ("PHOTOS/1.jpg", "PHOTOS/2.jpg", "new.jpg"):
        shutil.copy(data / "framed.jpg", name)
    Path("PHOTOS/q.csv").write_text("image,question,answer\n1,Who?,grace\n2,Who is it?,hopper")
    Path("PHOTOS/dataset.yaml").write_text("train: q.csv")
    run_examples("photos")
    assert Image.open("why.png").width > 1000

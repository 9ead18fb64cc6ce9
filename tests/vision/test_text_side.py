"""Networks with a text side, tiny and with random weights, against the reference processors and forward passes."""

import json
import shutil
import string
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY

import relvqa
from relvqa import InputError
from relvqa.data.regions.regions import Regions
from relvqa.data.store import open_store
from relvqa.data.text_side import text_side_of
from relvqa.utils.boxes import box_iou
from relvqa.vision.backbones import SiglipBackbone
from relvqa.vision.nouns import NOUN_PROMPT, NOUNS
from relvqa.vision.text import PROMPT, _get_text_tower, embed_texts

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIDE = 64
WORDS = ["mug", "zebu", "red door"]


def save_tiny_model(directory, family, model_class):
    import transformers

    letters = [letter + end for letter in string.ascii_lowercase + "-" for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=40)
    config = getattr(transformers, f"{family}Config")(
        text_config=TOWER | {"vocab_size": len(vocabulary), "max_position_embeddings": 40},
        vision_config=TOWER | {"image_size": SIDE, "patch_size": 8},
        projection_dim=32,
    )
    model = getattr(transformers, model_class)(config)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    if family == "Siglip":
        model.logit_scale.data.fill_(2.0)
        model.logit_bias.data.fill_(-3.0)
    processor = getattr(transformers, f"{family}ImageProcessor")(
        size={"height": SIDE, "width": SIDE}, do_center_crop=False
    )
    for part in (model, tokenizer, processor):
        part.save_pretrained(directory / family)
    return str(directory / family)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    classes = {
        "OwlViT": "OwlViTForObjectDetection",
        "Owlv2": "Owlv2ForObjectDetection",
        "Siglip": "SiglipModel",
        "CLIP": "CLIPModel",
    }
    return {family: save_tiny_model(directory, family, model_class) for family, model_class in classes.items()}


@pytest.fixture(autouse=True)
def _photos_and_float32(_seeded_in_a_scratch_directory, monkeypatch):
    monkeypatch.setattr("relvqa.vision.pretrained.has_bf16", lambda device: False)
    Path("photos").mkdir()
    for name in "ab":
        Image.fromarray(torch.randint(256, (SIDE // 2, SIDE, 3), dtype=torch.uint8).numpy()).save(f"photos/{name}.png")


@pytest.fixture
def extract(models):
    def extract_regions(out="regions.h5", detector="OwlViT", backbone="Siglip", **settings):
        relvqa.extract("photos", out, detector=models[detector], backbone=models[backbone], device="cpu", **settings)
        return Regions([open_store(Path(out))])

    return extract_regions


def get_graph(regions, name="a"):
    return regions.graph(regions.find_image(name))


@torch.no_grad()
def run_reference_model(directory, loader, sentences, size=SIDE, **options):
    import transformers

    square = {"height": size, "width": size}
    processor = transformers.AutoImageProcessor.from_pretrained(directory, size=square, backend="pil")
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(sentences, padding="max_length", return_tensors="pt")
    pixels = processor(Image.open("photos/a.png"), return_tensors="pt")
    model = getattr(transformers, loader).from_pretrained(directory)
    return model(input_ids=tokens["input_ids"], **pixels, **options), processor


@pytest.mark.parametrize(("family", "size"), [("OwlViT", SIDE), ("OwlViT", 96), ("Owlv2", SIDE)])
def test_boxes_names_and_logits_match_the_reference_detector(models, extract, family, size):
    regions = extract(detector=family, detector_size=size, max_regions=12)
    sentences = [PROMPT.format(word) for word in WORDS] + [NOUN_PROMPT.format(noun) for noun in NOUNS]
    output, processor = run_reference_model(
        models[family], "AutoModelForZeroShotObjectDetection", sentences, size, interpolate_pos_encoding=size != SIDE
    )
    (reference,) = processor.post_process_object_detection(output, threshold=-1, target_sizes=[(SIDE // 2, SIDE)])
    graph = get_graph(regions)
    space = regions.text_side.detector
    patches = (space.get_embeddings(graph.x) @ output.class_embeds[0].T).argmax(1)
    word_logits, noun_logits = output.logits[0, patches].split([len(WORDS), len(NOUNS)], dim=1)
    boxes = reference["boxes"][patches].clamp(min=0).minimum(graph.image_size.repeat(1, 2))

    torch.testing.assert_close(space.logits(graph.x, embed_texts(space, WORDS)), word_logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(graph.box[1:], boxes[1:], atol=0.01, rtol=0)
    assert graph.box[0].tolist() == [0, 0, SIDE, SIDE // 2]
    scores, nouns = noun_logits[1:].max(1)
    assert regions.get_names(regions.find_image("a")) == ["whole photo", *(NOUNS[noun] for noun in nouns)]
    assert len(scores) == 11 and (scores.diff() <= 1e-4).all()
    large = graph.box[1:] * 1000
    assert box_iou(large[:, None], large).triu(1).max() < 0.51 and (large[:, 2:] > large[:, :2]).all()


def test_the_whole_photo_has_the_reference_logits_and_a_box_pools_only_its_patches(models, extract):
    import transformers

    regions = extract()
    output, _ = run_reference_model(models["Siglip"], "AutoModel", [PROMPT.format(word) for word in WORDS])
    space = regions.text_side.backbone
    logits = space.logits(get_graph(regions).x, embed_texts(space, WORDS))
    torch.testing.assert_close(logits[:1], output.logits_per_image, atol=1e-3, rtol=0)

    cells = torch.randn(8, 8, 32)
    embedded = SiglipBackbone(models["Siglip"], torch.device("cpu"), SIDE).embed_boxes(
        cells, torch.tensor([[0.5, 0, 1, 0.25]])
    )
    head = transformers.AutoModel.from_pretrained(models["Siglip"]).vision_model.head
    assert torch.cosine_similarity(embedded[:, :32], head(cells[:2, 4:].reshape(1, 8, 32))) > 0.9999


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_the_grid_is_the_backbones_map(models, extract, family):
    regions = extract(backbone=family)
    states = run_reference_model(models[family], "AutoModel", ["a"])[0].vision_model_output.last_hidden_state
    patches = torch.nn.functional.layer_norm(states[0, -64:], [32])  # SigLIP's are normalized already
    torch.testing.assert_close(get_graph(regions).grid.view(64, 32), patches, atol=1e-3, rtol=0)
    assert regions.text_side.detector.stop == regions.channels
    assert Regions([regions.files[0].to_grid_file()]).text_side is None
    assert (regions.text_side.backbone is None) == (family == "CLIP")


def test_bf16_gives_nearly_the_same_features_under_the_same_identity(extract, monkeypatch):
    exact = extract(max_regions=1)
    monkeypatch.setattr("relvqa.vision.pretrained.has_bf16", lambda device: True)
    rounded = extract("rounded.h5", max_regions=1)
    assert rounded.extractor == exact.extractor
    assert 0 < (get_graph(rounded).grid - get_graph(exact).grid).abs().max() < 0.1


def test_a_store_is_continued_with_the_extractor_that_it_records(models, extract):
    first = extract(max_regions=5, grid=2)
    for name, options in (("c", {}), ("d", {"backbone": models["Siglip"]})):
        shutil.copy("photos/a.png", f"photos/{name}.png")
        assert relvqa.extract("photos", "regions.h5", device="cpu", **options)["extracted"] == 1
        regions = Regions([open_store(Path("regions.h5"))])
        assert regions.extractor == first.extractor
        torch.testing.assert_close(get_graph(regions, name).x, get_graph(first).x, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="cannot be mixed"):
        relvqa.extract("photos", "regions.h5", backbone=models["CLIP"])


def test_changing_the_nouns_changes_the_identity(extract, monkeypatch):
    extract()
    monkeypatch.setattr("relvqa.vision.detectors.NOUNS", NOUNS[1:])
    with pytest.raises(InputError, match="cannot be mixed"):
        extract()


@pytest.mark.parametrize("setting", ["detector_size", "backbone_size"])
def test_a_size_must_hold_whole_patches(extract, setting):
    with pytest.raises(InputError, match=f"--{setting.replace('_', '-')} must be a multiple of 8"):
        extract(**{setting: 60})


def test_a_run_answers_about_a_photo_and_embeds_new_words_without_its_data(extract):
    regions = extract("photos/regions.h5")
    Path("photos/q.csv").write_text("image,question,answer\na,Who?,grace\nb,Who?,hopper")
    Path("photos/dataset.yaml").write_text("train: q.csv")
    relvqa.train(data="photos", graph="spatial", out="run", **TINY)
    by_id = relvqa.load("run", "cpu", "32").ask("a", "Who?")
    shutil.move("photos", "moved")
    assert relvqa.load("run", "cpu", "32").ask("moved/a.png", "Who?") == pytest.approx(by_id, abs=1e-4)
    assert text_side_of(json.loads(Path("run/run.json").read_text())["extractor"]) == regions.text_side


@pytest.mark.parametrize("role", ["detector", "backbone"])
def test_a_text_embedding_is_independent_of_batch_and_autocast(extract, role):
    space = getattr(extract().text_side, role)
    alone = embed_texts(space, ["red door"])
    with torch.autocast("cpu", torch.bfloat16):
        together = embed_texts(space, ["very " * 50, "", "{odd}", "Red_door"])
    torch.testing.assert_close(together[-1:], alone, atol=1e-5, rtol=0)
    np.testing.assert_allclose(together.norm(dim=1), 1, atol=1e-5)
    assert embed_texts(space, []).shape == (0, 32)


def test_a_model_may_move_but_not_change_and_loading_it_draws_no_random_numbers(models, extract):
    space = extract().text_side.detector
    moved = shutil.copytree(models["OwlViT"], "moved")
    state = torch.get_rng_state()
    assert embed_texts(replace(space, model=moved), ["elsewhere"]).shape == (1, 32)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(InputError, match="other weights"):
        embed_texts(replace(space, model=models["Owlv2"]), ["changed"])


def test_only_uncached_texts_need_transformers(extract, monkeypatch):
    space = extract().text_side.detector
    expected = embed_texts(space, ["cached"])
    _get_text_tower.cache_clear()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert torch.equal(embed_texts(space, ["cached"]), expected)
    with pytest.raises(InputError, match="install the vision extra"):
        embed_texts(space, ["uncached"])


def test_a_missing_torchvision_is_reported(extract, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    with pytest.raises(InputError, match="install the vision extra"):
        extract()

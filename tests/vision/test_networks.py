"""Preprocessing and revisions of pretrained networks, with tiny random models and an offline hub cache."""

import importlib
import json
import shutil
import string
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import relvqa
from relvqa.config import ExtractorConfig
from relvqa.data.questions.words import WORD_PATTERN
from relvqa.data.text_side import is_same_extractor
from relvqa.models.text_encoder import EncoderSpec, TextEncoder
from relvqa.training.launch import launch_fabric
from relvqa.utils.errors import InputError
from relvqa.vision.backbones import Backbone
from relvqa.vision.detectors import get_square_size
from relvqa.vision.extractor import Extractor
from relvqa.vision.language import LanguageModel
from relvqa.vision.settings import choose_settings, parse_recorded_settings

CPU = torch.device("cpu")
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = TOWER | {"image_size": 64, "patch_size": 8}
FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40
BACKBONES = {
    "Dinov2": ("Bit", VIT),
    "ViTMAE": ("ViT", VIT),
    "MobileViT": ("MobileViT", {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3}),
    "ConvNext": ("ConvNext", {"hidden_sizes": [4] * 4, "depths": [1] * 4}),
    "Swin": ("ViT", {"image_size": 64, "embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}),
    "Siglip2": ("Siglip2", {"vision_config": TOWER, "text_config": TOWER | {"vocab_size": 8}}),
}


def save_backbone(family, directory=None):
    directory = directory or family
    processor, options = BACKBONES[family]
    transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**options)).save_pretrained(directory)
    getattr(transformers, f"{processor}ImageProcessor")().save_pretrained(directory)
    return str(directory)


def save_bert(directory):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=8, **TOWER)
    transformers.BertModel(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yolos")
    config = transformers.YolosConfig(**VIT | {"image_size": [64, 64]}, num_detection_tokens=12)
    transformers.YolosForObjectDetection(config).save_pretrained(directory)
    transformers.YolosImageProcessor().save_pretrained(directory)
    return str(directory)


@pytest.fixture
def build_extractor(detector):
    def create_extractor(backbone, size=64, detector=detector):
        config = ExtractorConfig(detector=detector, backbone=backbone, detector_size=64, backbone_size=size)
        return Extractor(choose_settings(config), CPU)

    return create_extractor


@pytest.fixture
def photo():
    return torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()


@pytest.fixture
def create_commit(monkeypatch, tmp_path):
    """Add a commit to `owner/model` in an offline hub cache, point `ref` at it, and return its directory."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--owner--model"

    def add_commit(commit, ref="main"):
        (repository / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / ref).write_text(commit)
        return repository / "snapshots" / commit

    return add_commit


@pytest.mark.parametrize("family", ["Dinov2", "MobileViT", "ConvNext", "Swin"])
def test_feature_map_equals_that_of_the_reference_processor(family, build_extractor, photo):
    extractor = build_extractor(save_backbone(family))
    processor = transformers.AutoImageProcessor.from_pretrained(family, do_resize=False, do_center_crop=False)
    inputs = processor(Image.fromarray(photo), return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(family)(**inputs).last_hidden_state[0]
    expected = states.permute(1, 2, 0) if states.dim() == 3 else states[-64:].view(8, 8, -1)
    torch.testing.assert_close(extractor.backbone.preprocess_photos([photo]), inputs["pixel_values"])
    torch.testing.assert_close(extractor.backbone([photo])[0], expected, atol=1e-4, rtol=1e-4)
    assert ("preprocessing" in json.loads(extractor.format_identity())) == (family == "MobileViT")


@pytest.mark.parametrize(("architecture", "side"), [("test_resnet", 5), ("test_vit", 10)])
def test_timm_backbone_uses_the_timm_normalization(architecture, side, detector):
    model = timm.create_model(architecture).eval()
    timm.models._hub.save_for_hf(model, "timm", safe_serialization=True)
    photo = torch.randint(256, (160, 160, 3), dtype=torch.uint8).numpy()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model) | {"crop_pct": 1.0})
    states = model.forward_features(transform(Image.fromarray(photo))[None])[0]
    expected = states.permute(1, 2, 0) if states.dim() == 3 else states[1:].view(side, side, -1)
    torch.testing.assert_close(Backbone("timm", CPU, 160)([photo])[0], expected)
    settings = choose_settings(ExtractorConfig(detector=detector, backbone="timm"))
    assert settings.backbone_size == 160


def test_mae_returns_all_patches_in_order(build_extractor, photo):
    extractor = build_extractor(save_backbone("ViTMAE"))
    model = transformers.AutoModel.from_pretrained("ViTMAE", mask_ratio=0.0)
    output = model(extractor.backbone.preprocess_photos([photo]))
    expected = output.last_hidden_state[0, 1:][output.ids_restore[0]]
    torch.testing.assert_close(extractor.backbone([photo])[0].flatten(0, 1), expected, atol=1e-4, rtol=0)

    masked_record = json.loads(extractor.format_identity())
    del masked_record["preprocessing"]
    assert not is_same_extractor(json.dumps(masked_record), extractor.format_identity())
    with pytest.raises(InputError, match="other preprocessing"):
        extractor.require_same_features(json.dumps(masked_record), "run")


@pytest.mark.parametrize(
    ("family", "size", "message"),
    [
        ("Dinov2", 60, "--backbone-size must be a multiple of 8"),
        ("Dinov2", 4, "Dinov2: failed on the resized photos"),
        ("ConvNext", 80, "--backbone-size must be a multiple of 32"),
        ("Siglip2", 64, "NaFlex is not supported"),
    ],
)
def test_unsupported_backbone_is_refused(family, size, message, build_extractor):
    with pytest.raises(InputError, match=message):
        build_extractor(save_backbone(family), size)


def test_model_in_the_wrong_role_is_refused(build_extractor, detector):
    with pytest.raises(InputError, match="do not form a grid of patches"):
        build_extractor(detector)
    transformers.YolosModel.from_pretrained(detector).save_pretrained(shutil.copytree(detector, "headless"))
    with pytest.raises(InputError, match="lacks the weights"):
        build_extractor(save_backbone("Dinov2"), detector="headless")


def test_detector_with_a_square_processor_gets_square_photos(build_extractor, detector):
    assert get_square_size(transformers.RTDetrImageProcessor()) == 640
    assert get_square_size(transformers.DetrImageProcessor()) is None
    shutil.copytree(detector, "square")
    transformers.YolosImageProcessor(size={"height": 64, "width": 64}).save_pretrained("square")
    Image.new("RGB", (300, 200)).save("a.png")
    extractor = build_extractor(save_backbone("Dinov2"), detector="square")
    assert extractor.open("a", Path("a.png")).for_detector.shape == (64, 64, 3)


def test_extractor_loads_its_recorded_revision(build_extractor, create_commit, photo):
    save_backbone("Dinov2", create_commit(FIRST_COMMIT))
    original = build_extractor("owner/model")
    identity = original.format_identity()
    settings, _ = parse_recorded_settings(identity, "run")
    assert (settings.detector_revision, settings.backbone_revision) == (None, FIRST_COMMIT)
    unpinned_record = json.loads(identity)
    del unpinned_record["backbone_revision"]
    assert is_same_extractor(json.dumps(unpinned_record), identity)
    assert Extractor(parse_recorded_settings(json.dumps(unpinned_record), "run")[0], CPU).format_identity() == identity

    save_backbone("Dinov2", create_commit(SECOND_COMMIT))
    assert not is_same_extractor(build_extractor("owner/model").format_identity(), identity)
    reloaded = Extractor(choose_settings(ExtractorConfig(backbone="owner/model"), settings), CPU)
    assert reloaded.format_identity() == identity
    np.testing.assert_array_equal(reloaded.backbone([photo]).detach(), original.backbone([photo]).detach())


def test_weights_from_a_conversion_pull_request_are_hashed(build_extractor, create_commit, monkeypatch):
    converted = save_backbone("Dinov2", create_commit(SECOND_COMMIT, "refs/pr/7"))
    shutil.copytree(converted, create_commit(FIRST_COMMIT), ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(huggingface_hub, "get_repo_discussions", lambda *_, **__: [])
    with pytest.raises(InputError, match="has no safetensors weights"):
        build_extractor("owner/model")
    monkeypatch.setattr(huggingface_hub, "get_repo_discussions", lambda *_, **__: [SimpleNamespace(num=7)])
    extractor = build_extractor("owner/model")
    assert extractor.settings.backbone_revision == SECOND_COMMIT
    assert extractor.backbone.hashes == build_extractor(converted).backbone.hashes != []


def test_text_encoder_loads_its_recorded_revision(create_commit):
    first_directory = save_bert(create_commit(FIRST_COMMIT))
    spec = TextEncoder(EncoderSpec("owner/model", False, WORD_PATTERN, 14)).spec
    assert spec.revision == FIRST_COMMIT
    save_bert(create_commit(SECOND_COMMIT))
    assert TextEncoder(spec).spec == spec
    with pytest.raises(InputError, match="other weights"):
        TextEncoder(replace(spec, revision=None))

    shutil.move(first_directory, create_commit("3" * 40))  # upstream squashed its history
    assert TextEncoder(spec).spec.weights == spec.weights


def test_resumed_and_child_runs_keep_the_text_encoders_revision(create_commit, demo):
    settings = {"data": demo, "max_steps": 1, "batch_size": 8, "device": "cpu"}
    save_bert(create_commit(FIRST_COMMIT))
    relvqa.train(model="butd", size="small", text_encoder="owner/model", out="run", **settings)
    save_bert(create_commit(SECOND_COMMIT))
    relvqa.train(out="run", resume=True)
    relvqa.train(init="run", out="child", **settings)
    assert relvqa.load("child").record.text_encoder.revision == FIRST_COMMIT


def test_fine_tuning_siglip_tells_ddp_about_unused_parameters(demo, monkeypatch):
    """Its pooling head gets no gradient, which DDP would otherwise report at the second step."""
    config = transformers.SiglipConfig(text_config=TOWER | {"vocab_size": 40}, vision_config=VIT)
    transformers.SiglipModel(config).save_pretrained(save_bert("siglip"))
    launch_spy = Mock(wraps=launch_fabric)
    monkeypatch.setattr(importlib.import_module("relvqa.training.train"), "launch_fabric", launch_spy)
    settings = {"model": "butd", "size": "small", "max_steps": 1, "batch_size": 8, "device": "cpu"}
    relvqa.train(data=demo, text_encoder="siglip", text_encoder_lr=1e-5, **settings)
    assert launch_spy.call_args.args[-1] is True


def test_moved_directory_names_the_option(build_extractor):
    settings = build_extractor(save_backbone("Dinov2")).settings
    shutil.move("Dinov2", "moved")
    with pytest.raises(InputError, match="pass its new path as --backbone"):
        Extractor(settings, CPU)
    with pytest.raises(InputError, match="pass its new path as --text-encoder"):
        EncoderSpec(settings.backbone, False, WORD_PATTERN, 14).load()


def test_question_is_truncated_to_the_position_embeddings():
    states, lengths = LanguageModel(save_bert("bert"), WORD_PATTERN, 14)(["a b " * 30])
    assert lengths == [14] and states.isfinite().all()


@pytest.mark.vision
def test_siglip_is_a_text_encoder():
    name = "google/siglip-base-patch16-224"
    model = LanguageModel(name, WORD_PATTERN, 100)
    text = "Is the Zebra's tail red?"
    assert model.tokenizer(text)["input_ids"] == transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    assert model(["Is it red?", "elephants " * 100])[1] == [3, 100]

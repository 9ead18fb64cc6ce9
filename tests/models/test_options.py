"""Every option that a user passes to a model takes effect, or is refused by name."""

import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import are_different, build_model, collate_samples, random_samples

import relvqa
from relvqa.models import MODELS, VQAModel
from relvqa.models.registry import ModelSpec
from relvqa.nn import WordEmbedding
from relvqa.utils.errors import InputError

SUBCLASS = """
from relvqa.models.regat import ReGAT

class Mine(ReGAT):
    def __init__(self, sizes, fusion, *, scale: float = 1.0, **options):
        super().__init__(sizes, fusion, steps=2, **options)
"""


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("diff-dan", {"correction": "multiplicative"}, "no option 'correction'"),
        ("diff-dcn", {"triplet": 10}, "no option 'triplet'"),
        ("diff-dcn", {"margin": 0.5}, "no option 'margin'"),
        ("updown", {"output_embeddings": False, "text_rate": 0.3}, "text_rate does nothing when output_embeddings"),
        ("mfh", {"question_attention": False, "glimpses": 3}, "glimpses does nothing"),
        ("mlan", {"branches": "visual", "concepts": 5}, "concepts does nothing when branches is visual"),
        ("mlan", {"branches": "semantic", "context": False}, "context does nothing"),
        ("dual-mfa", {"branches": "grid", "joint": "concat"}, "joint does nothing"),
        ("visual7w", {"attention": False, "hidden": 8}, "hidden does nothing"),
        ("where-to-look", {"attention": "uniform", "hidden": 8}, "hidden does nothing"),
        ("where-to-look", {"task": "choice", "shortlist": 5}, "shortlist does nothing"),
        ("multigraph", {"matcher": "none", "names": False}, "names does nothing when matcher is none"),
        ("multigraph", {"matcher": "terms"}, "needs region names"),
        ("multigraph", {"matcher": "embedding"}, "needs features with a text side"),
        ("mlb", {"weight_norm": True}, "weight_norm does nothing when fusion is mlb"),
    ],
)
def test_an_option_without_effect_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        build_model(name, **options)


@pytest.mark.parametrize("name", MODELS)
def test_resolved_options_resolve_to_themselves(name):
    first = ModelSpec.from_options(name, "paper", None, None, {}, {})
    assert (
        ModelSpec.from_options(name, "paper", first.graph, first.fusion, first.options, first.fusion_options) == first
    )
    assert "word_channels" in first.options


@pytest.mark.parametrize(
    ("name", "option"),
    [("mutan", "classifier_dropout"), ("mfb", "input_dropout"), ("mfb", "pool_dropout")],
)
def test_a_dropout_acts_in_training_only(name, option):
    def compute_logits(rate, training):
        return build_model(name, **{option: rate}).train(training)(batch).logits

    batch = collate_samples(random_samples([4], [5]))
    assert are_different(compute_logits(0.0, True), compute_logits(0.5, True))
    assert not are_different(compute_logits(0.0, False), compute_logits(0.5, False))


def test_a_subclass_with_open_options_has_its_parents_and_may_fix_some():
    Path("mine.py").write_text(SUBCLASS)
    model = build_model("mine.py", channels="32", scale=2)
    assert model.question_channels == 32 and len(model.layers) == 2
    with pytest.raises(InputError, match=r"no option 'head'; it has channels.*scale"):
        build_model("mine.py", head=2)


@pytest.mark.parametrize(("width", "message"), [(None, r"has no relvqa\.nn\.WordEmbedding"), (32, "3 wide, and .* 32")])
def test_word_vectors_that_a_model_cannot_take_are_refused(width, message):
    model = VQAModel()
    model.embedding = width and WordEmbedding(5, width)
    with pytest.raises(InputError, match=f"--glove: .*{message}"):
        model.initialise(SimpleNamespace(word_vectors=torch.ones(5, 3)))


@pytest.mark.parametrize(
    ("name", "options", "files"),
    [
        ("updown", {}, ("answer_images",)),
        ("updown", {"output_embeddings": False}, ()),
        ("pythia", {}, ("detector_layer",)),
        ("pythia", {"tune_detector": False}, ()),
        ("butd", {}, ()),
    ],
)
def test_a_model_names_the_starting_files_that_it_reads(name, options, files):
    assert build_model(name, **options).starting_files == files


@pytest.mark.parametrize("name", MODELS)
def test_a_model_can_be_pickled(name):
    model, batch = build_model(name), collate_samples(random_samples([4, 2], [5, 1]))
    assert torch.equal(pickle.loads(pickle.dumps(model))(batch).logits, model(batch).logits)


@pytest.mark.parametrize("name", ["diff-dan", "diff-dcn"])
def test_exemplars_are_gathered_from_features_kept_in_bf16(name):
    class Bf16Loader:
        def __len__(self):
            return 8

        def load_batch(self, rows):
            return replace(batch, features=batch.features.bfloat16()), None

    model = relvqa.create_model(name, size="small", words=20, region_channels=12, bank=8)
    batch = replace(collate_samples(random_samples([3] * 8, [2] * 8)), image=torch.arange(8))
    model.start_epoch(Bf16Loader())
    rounded = replace(batch, features=batch.features.bfloat16().float())
    torch.testing.assert_close(model.bank.keys, model.attend_target(rounded).joint)

"""At the paper's size, no model starts with activations that vanish or explode."""

import pytest
import torch
from support import collate_samples, random_samples

import relvqa
from relvqa.models import MODELS

DEPTHS = {
    "regat": [{"steps": 3}],
    "multigraph": [{"steps": 1}, {"steps": 6}],
    "mcan": [{"layers": 2}, {"layers": 4}, {"layers": 8}, {"layers": 8, "cascade": "stacking"}],
    "dfaf": [{"blocks": 2}, {"blocks": 5}, {"blocks": 8}],
    "ban": [{"fusion_options": {"glimpses": glimpses}} for glimpses in (1, 4)],
    "san": [{"steps": 1}, {"steps": 3}],
    "rdan": [{"steps": 1}, {"steps": 3}],
    "dcn": [{"layers": 1}, {"layers": 5}],
}
CASES = [(name, options) for name in MODELS for options in [{}, *DEPTHS.get(name, [])]]


def sample_bottom_up_features(count):
    """Never negative, often zero, with a long tail, and with a root mean square of about 1.5."""
    return 0.8 * (torch.randn(count, 2048) + 0.35).relu().square()


def compute_rms(tensor):
    return tensor.square().mean().sqrt()


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
@torch.no_grad()
def test_the_joint_vector_and_the_logits_start_at_a_usable_scale(name, options):
    model = relvqa.create_model(name, words=20, answers=100, **options).eval()
    samples = [sample | {"x": sample_bottom_up_features(10)} for sample in random_samples([10] * 3, [4, 6, 9])]
    output = model(collate_samples(samples))
    assert 0.005 < compute_rms(output.joint) < 20
    assert compute_rms(output.logits - output.logits.mean(0)) > 0.001
    assert compute_rms(output.logits) < 10


def test_the_sgd_recipes_treat_gradients_as_their_authors_do():
    san = relvqa.create_model("san", words=20, answers=7, region_channels=12, channels=16)
    assert san.rate_factors() == {"embedding.tables.0.weight": 80}
    assert {name for name in san.undecayed() if "bias" not in name} == {"embedding.tables.0.weight"}
    assert [MODELS[name].recipe.clip_by for name in ("san", "rdan", "mdan")] == ["tensor", "value", "value"]

"""The parts of open-vocabulary extraction that need no network."""

import json

import pytest
import torch

from relvqa import InputError
from relvqa.data.text_side import TextSpace, text_side_of
from relvqa.vision.detectors import suppress_duplicates
from relvqa.vision.pretrained import build_text_columns


def test_stored_columns_give_the_logit_at_any_feature_scale():
    embeddings = torch.randn(2, 5, 16, dtype=torch.float64)
    shift, scale = torch.rand(2, 2, 5, 1, dtype=torch.float64)
    texts = torch.nn.functional.normalize(torch.randn(3, 16), dim=1)
    expected = (torch.cosine_similarity(embeddings.unsqueeze(2), texts.double(), dim=-1) + shift) * scale
    x = torch.cat([torch.randn(2, 5, 7), build_text_columns(embeddings, shift, scale).float()], dim=-1)
    space = TextSpace("model", "weights", start=7, channels=16)
    torch.testing.assert_close(space.logits(x, texts), expected.float())
    torch.testing.assert_close(space.logits(x * 0.3, texts, feature_scale=0.3), expected.float())
    torch.testing.assert_close(space.get_embeddings(x).square().mean(-1), torch.ones(2, 5))


def test_only_an_extractor_that_records_a_text_side_has_one():
    for extractor in (None, "synthetic demo", '{"text_side": 1}', '{"detector": "facebook/detr-resnet-50"}'):
        assert text_side_of(extractor) is None
    space = {"model": "owl", "weights": "0f", "start": 4, "channels": 8}
    side = text_side_of(json.dumps({"detector": "owl", "text_side": {"detector": space}}))
    assert side.detector == TextSpace(**space) and side.backbone is None
    with pytest.raises(InputError, match="missing required field"):
        text_side_of(json.dumps({"detector": "owl", "text_side": {"detector": {}}}))


def test_a_box_is_suppressed_only_by_one_that_is_kept():
    boxes = torch.tensor([[left, 0.0, left + 100, 100] for left in (20, 0, 40, 300, 500)])
    scores = torch.tensor([0.8, 0.9, 0.6, 0.7, 0.1])
    assert suppress_duplicates(boxes, scores, threshold=0, max_count=9) == [1, 3, 2, 4]
    assert suppress_duplicates(boxes, scores, threshold=0.5, max_count=9) == [1, 3, 2]
    assert suppress_duplicates(boxes, scores, threshold=0, max_count=2) == [1, 3]


def test_suppression_counts_both_edges_of_a_box_as_pixels():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 4.2]])  # the IoU is 0.52; with exclusive edges it would be 0.47
    assert suppress_duplicates(boxes, torch.tensor([0.9, 0.8]), threshold=0, max_count=9) == [0]

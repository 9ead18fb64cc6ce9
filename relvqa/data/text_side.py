"""The text side of region features: the columns that lie in a pretrained model's joint image-text space."""

import json
from dataclasses import dataclass

import msgspec
from torch import Tensor

from relvqa.utils.errors import wrap_read_errors

EXTRACTOR_PREFIX = '{"detector"'  # the prefix of the extractor string that `relvqa extract` records


@dataclass(frozen=True)
class TextSpace:
    """A joint image-text embedding space. A region's features hold its embedding e, then a shift and a scale:

        logit(region, text) = (e . t + shift) * scale

    The text's vector t has length 1, and comes from `relvqa.vision.text.embed_texts`. The embedding has a root mean
    square of 1, like the other features, and the shift and the scale are rescaled to match.
    """

    model: str  # the Hugging Face name, or the directory, of the model that embeds the texts
    weights: str  # a hash of that model's weight files
    start: int  # the embedding's first column
    channels: int  # the embedding's width
    revision: str | None = None  # the model's commit hash on Hugging Face, if one is recorded

    @property
    def stop(self) -> int:
        """The first column after the shift and the scale."""
        return self.start + self.channels + 2

    def get_embeddings(self, x: Tensor) -> Tensor:
        """[..., features] -> [..., channels]"""
        return x[..., self.start : self.start + self.channels]

    def logits(self, x: Tensor, texts: Tensor, feature_scale: float = 1.0) -> Tensor:
        """The pretrained model's own logits, from features that have been multiplied by `feature_scale`.

        Shapes: x [..., regions, features], texts [..., texts, channels] -> [..., regions, texts]
        """
        return self.calibrate_logits(self.get_embeddings(x).float() @ texts.mT, x, feature_scale)

    def calibrate_logits(self, products: Tensor, x: Tensor, feature_scale: float = 1.0) -> Tensor:
        """As `logits`, from the products e . t [..., regions, texts]."""
        shift, scale = x[..., self.stop - 2 : self.stop].to(products.dtype).split(1, dim=-1)
        return (products + shift) * (scale / feature_scale**2)


@dataclass(frozen=True)
class TextSide:
    """The text spaces of a store's features. It has at least one."""

    detector: TextSpace | None = None  # an open-vocabulary detector's, whose logit scores a class name against a box
    backbone: TextSpace | None = None  # a SigLIP backbone's, whose logit scores a caption against a box's content


def text_side_of(extractor: str | None) -> TextSide | None:
    """Parse the `extractor` that a store or a run records. None if its features cannot be compared with text."""
    if extractor is None or not extractor.startswith(EXTRACTOR_PREFIX):
        return None
    with wrap_read_errors(f"the extractor {extractor}"):
        return msgspec.convert(json.loads(extractor).get("text_side"), TextSide | None)


def is_same_extractor(first: str | None, second: str | None) -> bool:
    """Compare two recorded extractors. Revisions are ignored: a commit may leave the weights' hash unchanged."""
    return first == second or _parse_without_revisions(first) == _parse_without_revisions(second)


def _parse_without_revisions(extractor: str | None) -> object:
    if extractor is None or not extractor.startswith(EXTRACTOR_PREFIX):
        return extractor
    with wrap_read_errors(f"the extractor {extractor}"):
        return json.loads(extractor, object_hook=lambda item: {k: item[k] for k in item if not k.endswith("revision")})

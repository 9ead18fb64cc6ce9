"""Up-Down (Anderson et al., CVPR 2018), with the tips of Teney et al. (CVPR 2018)."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.initialization import InitializationData
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.recipe import SMALL, Recipe
from relvqa.models.word_vectors import copy_nonzero_rows
from relvqa.nn import ConditionedLinear, Linear, QuestionEncoder, pool
from relvqa.nn.linear import GatedTanh

_ACTIVATIONS = {"gated_tanh": GatedTanh, "tanh": nn.Tanh, "relu": nn.ReLU}
# The initialization gain that compensates for each activation's slope near 0.
_GAINS = {"gated_tanh": 2.0, "tanh": 1.0, "relu": 2**0.5}


class UpDown(VQAModel):
    """One glimpse of the detected regions.

        a_i = softmax_i( w . gt([v_i; q]) )          gt(x) = tanh(W x) * sigmoid(W' x)
        J   = gt(q) * gt( sum_i a_i v_i )
        z   = W_text gt(J) + W_img gt(J)             rows are initialized to the answers' word and image vectors

    Args:
        channels: The width of the GRU, the attention and the joint vector.
        activation: The function gt.
        output_embeddings: False uses one randomly initialized classifier head.
        text_rate: W_text's learning rate, as a multiple of the recipe's.
        image_rate: The same for W_img.
        l2_normalise: Scale each region's features to the same norm.
        unit_entries: Make that norm the square root of their width, so that an entry is about 1. The paper's norm
            is 1, with which AdaDelta trains the first layers very slowly.
    """

    recipe = Recipe(
        optimizer="adadelta",
        lr=1.0,
        eps=1e-6,
        clip=None,
        epochs=18,
        start_at_prior=True,
        balanced_pairs=True,
        glove=True,
    )
    small_recipe = replace(SMALL, balanced_pairs=True)
    small = {"channels": 128, "word_channels": 64, "l2_normalise": False, "text_rate": 1.0, "image_rate": 1.0}
    unused_when = {
        ("output_embeddings", False): ("text_rate", "image_rate"),
        ("l2_normalise", False): ("unit_entries",),
    }

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        word_channels: int = 300,
        activation: Literal["gated_tanh", "tanh", "relu"] = "gated_tanh",
        output_embeddings: bool = True,
        text_rate: float = 0.5,
        image_rate: float = 0.01,
        l2_normalise: bool = True,
        unit_entries: bool = True,
    ) -> None:
        super().__init__()
        self.output_embeddings = output_embeddings
        self.text_rate = text_rate
        self.image_rate = image_rate
        self.l2_normalise = l2_normalise
        self.feature_norm = sizes.region_channels**0.5 if unit_entries else 1.0
        self.starting_files = ("answer_images",) if output_embeddings else ()
        expansion = 2 if activation == "gated_tanh" else 1

        def create_layer(in_channels: int, out_channels: int) -> nn.Sequential:
            return nn.Sequential(Linear(in_channels, expansion * out_channels), _ACTIVATIONS[activation]())

        self.encoder = QuestionEncoder(sizes.words, word_channels, channels)
        self.attention = ConditionedLinear(sizes.region_channels, channels, expansion * channels)
        self.score = nn.Sequential(_ACTIVATIONS[activation](), Linear(channels, 1))
        self.question = create_layer(channels, channels)
        self.region = create_layer(sizes.region_channels, channels)
        head_widths = (word_channels, sizes.region_channels) if output_embeddings else (channels,)
        self.hidden = nn.ModuleList(create_layer(channels, width) for width in head_widths)
        self.outputs = nn.ModuleList(Linear(width, sizes.answers) for width in head_widths)
        self.question_channels = self.joint_channels = channels
        if l2_normalise:
            self._init_variance_preserving(_GAINS[activation])

    def _init_variance_preserving(self, gain: float) -> None:
        """With torch's default initialization, the logits barely depend on the input and one answer dominates."""
        for name in ("attention.node", "region.0"):
            nn.init.normal_(self.get_parameter(f"{name}.weight"), std=gain / self.feature_norm)
        for name in ("question.0", *(f"hidden.{head}.0" for head in range(len(self.hidden)))):
            nn.init.normal_(self.get_parameter(f"{name}.weight"), std=gain * self.joint_channels**-0.5)

    def initialise(self, pretrained: InitializationData) -> None:
        super().initialise(pretrained)
        if not self.output_embeddings:
            return
        initial_vectors = pretrained.compute_answer_vectors(), pretrained.compute_answer_images()
        for head, vectors in zip(self.get_output_layers(), initial_vectors, strict=True):
            if vectors is not None:
                copy_nonzero_rows(head.weight, nn.functional.normalize(vectors))

    def get_classifier(self) -> nn.Module:
        return self.outputs

    def rate_factors(self) -> dict[str, float]:
        if not self.output_embeddings:
            return {}
        return {"outputs.0.weight": self.text_rate, "outputs.1.weight": self.image_rate}

    def forward(self, batch: Batch) -> Output:
        question = batch.words.last(self.encoder(batch.tokens, batch.sequences))
        features = batch.features
        if self.l2_normalise:
            features = self.feature_norm * nn.functional.normalize(features)
        scores = self.score(self.attention(features, question, batch.regions, batch.rows))
        attended, attention = pool(batch.per_node(features), scores, batch.regions)
        joint = self.question(question) * self.region(attended)
        heads: list[Tensor] = [output(hidden(joint)) for hidden, output in zip(self.hidden, self.outputs, strict=True)]
        return Output(torch.stack(heads).sum(0), question, joint, attention)

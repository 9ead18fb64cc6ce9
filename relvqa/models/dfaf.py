"""DFAF: Dynamic Fusion with Intra- and Inter-modality Attention Flow (Gao et al., CVPR 2019)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import GraphModel, Output, Sizes
from relvqa.models.recipe import Recipe
from relvqa.models.regions import RegionEmbedding, build_region_graph
from relvqa.nn import MLP, CompleteGraph, Dropout, GraphHeads, LabelledGraph, Linear, QuestionEncoder, Segments
from relvqa.nn.attention import create_complete_graph
from relvqa.nn.linear import add_weight_norm


class InterFlow(nn.Module):
    """Lin([x; Att(x_Q, y_K, y_V)]): one modality attends over the other.

    Args:
        dropout: The rate before Lin.
        input_dropout: The rate before the projections Q, K and V.

    Shapes: x [N, channels], y [M, channels] -> [N, channels]
    """

    def __init__(self, channels: int, heads: int, dropout: float, input_dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(input_dropout)
        self.query = Linear(channels, channels)
        self.key = Linear(channels, channels)
        self.value = Linear(channels, channels)
        self.heads = GraphHeads(heads)
        self.out = nn.Sequential(Dropout(dropout), Linear(2 * channels, channels))

    def forward(self, x: Tensor, y: Tensor, graph: CompleteGraph) -> Tensor:
        y = self.dropout(y)
        attended = self.heads(self.query(self.dropout(x)), self.key(y), self.value(y), graph)
        return self.out(torch.cat([x, attended], dim=1))


class IntraFlow(nn.Module):
    """Lin( x + Att((1 + g) * x_Q, (1 + g) * x_K, x_V) ), with g = sigmoid(Lin'(the other modality's mean))

    Args:
        dropout: The rate before Lin.
        input_dropout: The rate before Lin' and the projections Q, K and V.
        gated: False makes g zero.

    Shapes: x [N, channels], other [B, channels] -> [N, channels]
    """

    def __init__(self, channels: int, heads: GraphHeads, dropout: float, input_dropout: float, gated: bool) -> None:
        super().__init__()
        self.dropout = Dropout(input_dropout)
        self.query = Linear(channels, channels)
        self.key = Linear(channels, channels)
        self.value = Linear(channels, channels)
        self.gate = Linear(channels, channels) if gated else None
        self.heads = heads
        self.out = nn.Sequential(Dropout(dropout), Linear(channels, channels))

    def forward(self, x: Tensor, other: Tensor, segments: Segments, graph: CompleteGraph | LabelledGraph) -> Tensor:
        dropped = self.dropout(x)
        query = self.query(dropped)
        if self.gate is not None:  # the key's gate moves into the dot product's other factor
            query = query * segments.spread((1 + self.gate(self.dropout(other)).sigmoid()).square())
        return self.out(x + self.heads(query, self.key(dropped), self.value(dropped), graph))


class DFAF(GraphModel):
    """Blocks of inter- then intra-modality flow over regions R and words E; z = MLP(mean R * mean E).

    The authors released no code. The residuals, weight norm, dropout, classifier and recipe are those of Kaihua
    Tang's implementation. With a labeled graph, the regions' intra-modality flow follows its edges, as
    `GraphHeads` describes.

    Args:
        channels: The width of the words and regions.
        heads: The heads of each attention.
        blocks: The number of blocks, which the paper varies from 1 to 8.
        flows: Which flows a block has: the paper's ablations "InterMAF only" and "DyIntraMAF only".
        gates: False drops the gates that the other modality sets: the paper's IntraMAF in place of DyIntraMAF.
        sequential: The words attend over the updated regions, instead of in parallel with that update.
        residual: False replaces the words and regions by each flow's output, instead of adding to them. It is the
            form of the paper's equations, and does not train with more than a few blocks.
        joint: How the two means are joined. The paper compares these three.
        question_channels: The width of the GRU.
        dropout: The rate before each flow's output.
        input_dropout: The rate before the flows' other linear layers, and before the classifier.
        classifier_expansion: How many times wider than `channels` the classifier's hidden layer is.
        classifier_dropout: The rate within the classifier.
        weight_norm: Whether linear layers are weight-normalized.
    """

    recipe = Recipe(batch_size=256, epochs=13, warmup=(0.5, 0.5), milestones=(10, 12), decay=0.25, glove=True)
    small = {
        "channels": 96,
        "heads": 4,
        "question_channels": 128,
        "word_channels": 64,
        "boxes": True,
        "dropout": 0.0,
        "input_dropout": 0.0,
        "classifier_expansion": 2,
        "classifier_dropout": 0.0,
        "weight_norm": False,
    }

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        heads: int = 8,
        blocks: int = 1,
        flows: Literal["both", "inter", "intra"] = "both",
        gates: bool = True,
        sequential: bool = False,
        residual: bool = True,
        joint: Literal["product", "sum", "concat"] = "product",
        question_channels: int = 1280,
        word_channels: int = 300,
        boxes: bool = False,
        dropout: float = 0.1,
        input_dropout: float = 0.1,
        classifier_expansion: int = 4,
        classifier_dropout: float = 0.5,
        weight_norm: bool = True,
    ) -> None:
        super().__init__()
        self.blocks = blocks
        self.sequential = sequential
        self.residual = residual
        self.joint = joint
        self.labeled = sizes.num_relations > 0
        self.needs_boxes = boxes
        if flows == "inter":  # nothing else reads the edges
            self.takes_edges = False
        self.encoder = QuestionEncoder(sizes.words, word_channels, question_channels)
        self.word = Linear(question_channels, channels)
        self.region = RegionEmbedding(sizes.region_channels, channels, boxes)

        def create_intra_flow(num_relations: int, edge_dim: int) -> IntraFlow:
            graph_heads = GraphHeads(heads, 0.0, num_relations, channels, edge_dim)
            return IntraFlow(channels, graph_heads, dropout, input_dropout, gates)

        inter = range(0 if flows == "intra" else blocks)
        intra = range(0 if flows == "inter" else blocks)
        self.region_inter = nn.ModuleList(InterFlow(channels, heads, dropout, input_dropout) for _ in inter)
        self.word_inter = nn.ModuleList(InterFlow(channels, heads, dropout, input_dropout) for _ in inter)
        self.region_intra = nn.ModuleList(create_intra_flow(sizes.num_relations, sizes.edge_channels) for _ in intra)
        self.word_intra = nn.ModuleList(create_intra_flow(0, 0) for _ in intra)
        self.question_channels = channels
        self.joint_channels = 2 * channels if joint == "concat" else channels
        self.joint_dropout = Dropout(input_dropout)
        self.classifier = MLP(self.joint_channels, classifier_expansion * channels, sizes.answers, classifier_dropout)
        self._scale_initial_weights()
        if weight_norm:
            add_weight_norm(self)

    @torch.no_grad()
    def _scale_initial_weights(self) -> None:
        """Nothing normalizes the rows, so their initial scale must not depend on the depth."""
        for module in self.modules():
            if self.residual and isinstance(module, InterFlow | IntraFlow):
                module.out[1].get_parameter("weight").div_(self.blocks**0.5)
            elif not self.residual and isinstance(module, Linear):  # torch's default would shrink each layer's output
                nn.init.xavier_uniform_(module.weight)

    def _add_flow(self, x: Tensor, flow: Tensor) -> Tensor:
        return x + flow if self.residual else flow

    def run_blocks(self, batch: Batch, r: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        """The regions R and the words E after all blocks."""
        words = batch.words
        regions = batch.regions
        region_graph = build_region_graph(batch, self.labeled)
        word_graph = create_complete_graph(words, words)
        regions_to_words = create_complete_graph(regions, words)
        words_to_regions = create_complete_graph(words, regions)
        for block in range(self.blocks):
            if self.region_inter:
                updated = self._add_flow(r, self.region_inter[block](r, e, regions_to_words))
                source = updated if self.sequential else r
                e = self._add_flow(e, self.word_inter[block](e, source, words_to_regions))
                r = updated
            if self.region_intra:
                updated = self._add_flow(r, self.region_intra[block](r, words.mean(e), regions, region_graph))
                e = self._add_flow(e, self.word_intra[block](e, regions.mean(r), words, word_graph))
                r = updated
        return r, e

    def forward(self, batch: Batch) -> Output:
        states = self.word(self.encoder(batch.tokens, batch.sequences))
        r, e = self.run_blocks(batch, self.region(batch), states)
        image = batch.regions.mean(r)
        question = batch.words.mean(e)
        if self.joint == "product":
            joint = image * question
        elif self.joint == "sum":
            joint = image + question
        else:
            joint = torch.cat([image, question], dim=1)
        return Output(self.classifier(self.joint_dropout(joint)), batch.words.mean(states), joint)

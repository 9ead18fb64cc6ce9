"""ReGAT: Relation-Aware Graph Attention Network for VQA (Li, Gan, Cheng and Liu, ICCV 2019)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.initialization import InitializationData
from relvqa.models.base import FusionFactory, GraphModel, Output, Sizes
from relvqa.models.custom_conv import find_conv_factory, run_conv
from relvqa.models.matchers import (
    AnswerInputs,
    EmbeddingMatcher,
    MatcherName,
    TermMatcher,
    TextMatcher,
    count_region_channels,
    select_matcher,
)
from relvqa.models.recipe import Recipe
from relvqa.models.regions import BoxEmbedding, get_edges
from relvqa.nn import FC, AttentionPool, ConditionedLinear, Dropout, Edges, FusionInput, Linear, MatchReader
from relvqa.nn.attention.labeled import Side
from relvqa.nn.conv.adapter import ConvAdapter
from relvqa.nn.conv.explicit import ExplicitRelationConv
from relvqa.nn.conv.implicit import ImplicitRelationConv
from relvqa.nn.conv.relation import RelationConv
from relvqa.nn.linear import remove_weight_norm
from relvqa.nn.text.question import QuestionEncoder, SecondEmbedding


class ReGAT(GraphModel):
    """Question-conditioned graph attention over the regions, followed by a fusion with the question.

    q = sum_t softmax_t( w . tanh(W h_t) ) h_t          h = GRU(words)
    x_i = FC(v_i),   then x_i <- x_i + conv(x, q)_i      the implicit or the explicit layer
    z = classifier( fusion(x, question) )

    The authors' released code differs from their paper. `self_term`, `second_branch`, `output_dropout` and
    `last_state` give its form, in which A and A' are the layer's weighted sums before the ReLU:

    x_i <- x_i + dropout( relu( S [x_i; q] + A(x, q)_i + A'(x, q)_i ) ),   and BUTD reads h_T in place of q

    Args:
        channels: The width of the regions, the question and the fusion.
        heads: The relation layer's heads.
        steps: The number of relation layers.
        attention: False weighs neighbors without the dot product: the paper's ablation "without attention".
        question_adaptive: False keeps the question out of the relation layer: the ablation "without Q-adaptive".
        box_bias: False drops the implicit layer's geometric term.
        label_bias: False ignores the edges' labels.
        directed: False shares the explicit layer's matrices among the directions.
        residual: False replaces each region by the layer's output, instead of adding to it.
        self_term: Add S [x_i; q], a skip connection that does not depend on the attention.
        second_branch: Add A', a second attention with its own weights. On a labeled graph, A then reads a region's
            outgoing edges and A' its incoming ones; both read its self-loop.
        last_state: The fusion reads the GRU's last state. The relation layer still reads q.
        max_neighbours: Only this many regions, the first of each image, send messages. The released code has 20.
        dropout: The rate before the relation layer and the question's pooling.
        output_dropout: The rate after the relation layer. The released code has 0.2.
        classifier_dropout: The rate within the classifier.
        weight_norm: Whether linear layers are weight-normalized, as in the released code.
        matcher: An addition to the paper's model: "terms" or "embedding" adds a `MatchReader`'s output to x_i, and
            copies answers from the attended region. None takes the first that the data supports.
        name_dropout: As in `TermMatcher`.
        conv: A replacement for the relation layer: a name from `torch_geometric.nn`, an import path or a file.
            See `ConvAdapter`.
        conv_options: Arguments for that layer's constructor.
    """

    recipe = Recipe(
        batch_size=256, epochs=20, warmup=(0.25, 0.5, 0.75), milestones=(15, 17, 19), decay=0.25, glove=True
    )
    small = {
        "channels": 128,
        "heads": 4,
        "boxes": True,
        "word_channels": 64,
        "second_embedding": "none",
        "dropout": 0.0,
        "classifier_dropout": 0.1,
        "weight_norm": False,
        "matcher": None,
    }
    unused_when = {
        ("graph", "none"): ("self_term", "second_branch", "output_dropout"),
        ("matcher", "none"): ("name_dropout",),
        ("matcher", "embedding"): ("name_dropout",),
        ("fusion", "ban"): ("last_state",),
    }
    default_graph = "implicit"
    default_fusion = "butd"
    word_switches = ("second_embedding",)

    def __init__(
        self,
        sizes: Sizes,
        fusion: FusionFactory,
        *,
        channels: int = 1024,
        heads: int = 16,
        steps: int = 1,
        word_channels: int = 300,
        second_embedding: SecondEmbedding = "tfidf",
        attention: bool = True,
        question_adaptive: bool = True,
        box_bias: bool = True,
        label_bias: bool = True,
        directed: bool = True,
        residual: bool = True,
        self_term: bool = False,
        second_branch: bool = False,
        last_state: bool = False,
        max_neighbours: int | None = None,
        dropout: float = 0.2,
        output_dropout: float = 0.0,
        classifier_dropout: float = 0.5,
        weight_norm: bool = True,
        boxes: bool = False,
        matcher: MatcherName | None = "none",
        name_dropout: float = 0.8,
        conv: str | None = None,
        conv_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        create_conv = find_conv_factory(conv, conv_options, sizes)
        if conv is not None and not (attention and directed and max_neighbours is None):
            raise ValueError("attention, directed and max_neighbours are options of the layer that conv replaces")
        if conv is not None and (self_term or second_branch):
            raise ValueError("self_term and second_branch are parts of the layer that conv replaces")
        if second_branch and not directed:
            raise ValueError("second_branch gives each direction its own matrices, which directed=False forbids")
        self.residual = residual
        self.last_state = last_state
        self.adds_terms = self_term or second_branch
        self.explicit = sizes.num_relations > 0
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels, second=second_embedding)
        matcher = matcher or select_matcher(sizes)
        word_channels = self.encoder.embedding.out_channels
        self.region = FC(count_region_channels(matcher, sizes, word_channels), channels)
        self.box = BoxEmbedding(channels) if boxes else None
        self.dropout = Dropout(dropout)
        self.output_dropout = Dropout(output_dropout)

        question_channels = channels if question_adaptive else 0
        widths = (channels, channels // heads, question_channels)
        layer_options: dict[str, Any] = {
            "scored": attention,
            "max_neighbours": max_neighbours,
            "weight_norm": True,
            "activate": not self.adds_terms,
        }

        def create_layer(side: Side) -> nn.Module:
            if create_conv is not None:
                return create_conv(channels, question_channels, heads=heads, labels=label_bias)
            if self.explicit:
                return ExplicitRelationConv(
                    *widths,
                    sizes.num_relations,
                    heads,
                    edge_dim=sizes.edge_channels,
                    directed=directed and side == "both",
                    side=side,
                    label_bias=label_bias,
                    **layer_options,
                )
            return ImplicitRelationConv(*widths, heads, box_bias=box_bias, **layer_options)

        depths = range(0 if sizes.graph == "none" else steps)
        self.layers = nn.ModuleList(create_layer("outgoing" if second_branch else "both") for _ in depths)
        self.second_branches = nn.ModuleList(create_layer("incoming") for _ in depths if second_branch)
        self.self_terms = nn.ModuleList(
            ConditionedLinear(channels, question_channels, channels, weight_norm=True) for _ in depths if self_term
        )
        self.fusion = fusion(channels, channels, channels)
        if last_state and not self.fusion.reads_question_vector:
            raise ValueError("last_state does nothing for a fusion that reads every word's state")
        self.pool = None
        if (self.fusion.reads_question_vector and not last_state) or (self.layers and question_adaptive):
            score = (Linear(channels, channels, weight_norm=True), nn.Tanh(), Linear(channels, 1, weight_norm=True))
            self.pool = AttentionPool(nn.Sequential(Dropout(dropout), *score))
        self.classifier = self.fusion.classifier(sizes.answers, classifier_dropout)
        self.matcher: TextMatcher | None = None
        if matcher != "none":
            arguments = sizes, word_channels, channels, self.fusion.out_channels
            self.matcher = TermMatcher(*arguments, name_dropout) if matcher == "terms" else EmbeddingMatcher(*arguments)
            self.match_reader = MatchReader(channels, word_channels, self.matcher.kinds)
            self.lexicon = self.matcher.lexicon
        self.matches_labels = self.explicit and label_bias
        if not weight_norm:
            remove_weight_norm(self)
        self.question_channels = channels
        self.joint_channels = self.fusion.out_channels
        layers_need_boxes = any(getattr(layer, "needs_boxes", False) for layer in self.layers)
        self.needs_boxes = boxes or self.fusion.needs_boxes or layers_need_boxes

    @classmethod
    def resolve_data_options(cls, sizes: Sizes, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"matcher": select_matcher(sizes)} if options.get("matcher", "none") is None else {}

    def initialise(self, pretrained: InitializationData) -> None:
        super().initialise(pretrained)
        if self.matcher is not None:
            self.matcher.load_vectors(pretrained)

    def get_answer_heads(self) -> list[nn.Module]:
        return super().get_answer_heads() + ([] if self.matcher is None else self.matcher.get_answer_heads())

    def encode_relations(self, batch: Batch, question: Tensor, matched_words: Tensor | None = None) -> Tensor:
        """The relation encoder: [N, channels]."""
        image_x = self.region(batch.features)
        x = batch.per_node(image_x) if self.box is None else batch.per_node(image_x) + self.box(batch)
        if matched_words is not None:
            x = x + matched_words
        for depth in range(len(self.layers)):
            if depth == 0 and self.box is None and matched_words is None:  # so each image's rows are projected once
                update = self._run_step(depth, image_x, batch.rows, question, batch)
            else:
                update = self._run_step(depth, x, None, question, batch)
            x = update + x if self.residual else update
        return x

    def _run_step(self, depth: int, x: Tensor, rows: Tensor | None, question: Tensor, batch: Batch) -> Tensor:
        x = self.dropout(x)
        question = self.dropout(question)
        update = self._run_layer(self.layers[depth], x, rows, question, batch)
        if self.second_branches:
            update = update + self._run_layer(self.second_branches[depth], x, rows, question, batch)
        if self.self_terms:
            update = update + self.self_terms[depth](x, question, batch.regions, rows)
        return self.output_dropout(update.relu() if self.adds_terms else update)

    def _run_layer(self, layer: nn.Module, x: Tensor, rows: Tensor | None, question: Tensor, batch: Batch) -> Tensor:
        if isinstance(layer, ConvAdapter):
            return run_conv(layer, x, question, batch, rows)
        if not self.explicit:
            return layer(x, batch.box, question, batch.regions, rows)
        features = {"edge_attr": batch.edge_attr, "edge_weight": batch.edge_weight}
        kwargs = {name: value for name, value in features.items() if value is not None}
        return layer(x, batch.edge_index, batch.edge_type, question, batch.regions, rows, **kwargs)

    def forward(self, batch: Batch) -> Output:
        if self.matcher is not None:
            return self._forward_with_matches(batch, self.matcher)
        states = self.encoder(batch.tokens, batch.sequences)
        question, word_attention = self._pool_words(states, batch)
        return self._compute_output(self.encode_relations(batch, question), states, question, word_attention, batch)

    def _forward_with_matches(self, batch: Batch, matcher: TextMatcher) -> Output:
        edges = self._get_matched_edges(batch)
        matches = matcher(batch, edges, self.feature_scale)
        embedded = self.encoder.embedding(batch.tokens, batch.sequences)
        region_batch, embedded = matcher.transform_inputs(batch, embedded, matches)
        embedded = embedded + self.match_reader.embed_presence(matches.kinds, batch.regions, batch.words)
        states = self.encoder.recurrent(embedded, batch.sequences)
        question, word_attention = self._pool_words(states, batch)
        matched_words = self.match_reader(matches.kinds, states, batch.regions, batch.words)
        x = self.encode_relations(region_batch, question, matched_words)
        output = self._compute_output(x, states, question, word_attention, batch)
        assert output.region_attention is not None
        attention = output.region_attention.mean(1, keepdim=True)
        inputs = AnswerInputs(matches, edges, x, attention, states, question, output.joint)
        return replace(output, logits=matcher.score_answers(output.logits, batch, inputs))

    def _get_matched_edges(self, batch: Batch) -> Edges:
        """The edges whose labels are matched and copied, under any mask that an explainer set on the first layer."""
        if not self.matches_labels:
            return Edges(batch.edge_index[:, :0], batch.edge_type[:0])
        layer = self.layers[0]
        return get_edges(batch).scale_weights(layer.get_edge_mask() if isinstance(layer, RelationConv) else None)

    def _pool_words(self, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return (batch.words.last(states), None) if self.pool is None else self.pool(states, batch.words)

    def _compute_output(
        self, x: Tensor, states: Tensor, question: Tensor, word_attention: Tensor | None, batch: Batch
    ) -> Output:
        if self.last_state:
            question = batch.words.last(states)
        joint, attention = self.fusion(FusionInput(x, batch.box, batch.regions, states, batch.words, question))
        return Output(self.classifier(joint), question, joint, attention, word_attention)

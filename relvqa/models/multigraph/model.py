"""The multigraph model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.initialization import InitializationData
from relvqa.models.base import AttentionStep, GraphModel, Output, Sizes
from relvqa.models.custom_conv import find_conv_factory
from relvqa.models.matchers import (
    AnswerInputs,
    EmbeddingMatcher,
    MatcherName,
    TermMatcher,
    TextMatcher,
    count_region_channels,
    select_matcher,
)
from relvqa.models.matchers.pointer import PointerMatcher, RegionLocator
from relvqa.models.matchers.terms import reads_features
from relvqa.models.multigraph.readout import QUERY_COUNT, AnswerEmbeddingHead, PhraseScoreHead, Readout
from relvqa.models.multigraph.steps import Step, WordAttention
from relvqa.models.recipe import SMALL
from relvqa.models.regions import get_edges
from relvqa.nn import MLP, CompleteGraph, ConditionedLinear, Dropout, Edges, Linear, MatchReader, WordGrounding, pool
from relvqa.nn.text.question import PrefixEmbedding, RareWordDropout, WordEmbedding
from relvqa.nn.text.recurrent import Recurrent
from relvqa.utils.boxes import box_size
from relvqa.utils.packing import Sequences, promote_to_float32

_ATTENTION_STEPS = AttentionStep("Phrase 1", 0, 0), AttentionStep("Phrase 2", 1, 1), AttentionStep("Answer", 2)


class Multigraph(GraphModel):
    """Grounds the question's phrases in the regions, runs gated message passing, then attends and counts.

        p   = WordGrounding(regions, edges, boxes, words)   one phrase for each head
        x_i = W v_i + W' p_i + W'' (log box size),          then x_i <- x_i + WordAttention(x_i, words)
        x  <- Step(x, c)                                    in each step, c is an attention summary of the words
        J   = LayerNorm( W q + Readout(x) + PhraseScoreHead(p) ),   then J <- LayerNorm( J + MLP(J) )
        z   = W J + PhraseScoreHead'(p) + AnswerEmbeddingHead(J)

    A `TextMatcher` gives the grounding logits that a word describes a region, and copies answers into z. With a
    `TermMatcher`, a `MatchReader` replaces `WordAttention` and the steps' label messages, and its embedding replaces
    `AnswerEmbeddingHead` and `PrefixEmbedding`.

    Args:
        channels: The width of the words and regions.
        heads: The number of phrases, and of heads in each step. At least 2.
        steps: The number of message passing steps.
        hops: The longest chain of relations that the grounding follows.
        boxes: False drops the box sizes and the geometry.
        dropout: The rate within the MLPs.
        word_dropout: The rate on the word embeddings. None takes it from `matcher_defaults`.
        classifier_dropout: The rate before the classifier. None takes it from `matcher_defaults`.
        alignment: The weight of the contrastive question-image loss. None takes it from `matcher_defaults`.
        rarity: How often training replaces a rare word by the unknown word; see `RareWordDropout`.
        matcher: `EmbeddingMatcher`, `TermMatcher` or neither. None takes the first that the data supports.
        text_side: False rules out `EmbeddingMatcher` when `matcher` is None.
        names: False rules out `TermMatcher` when `matcher` is None.
        geometry: False drops box positions and pair geometry, so that only the edges carry position.
        feature_dropout: `EmbeddingMatcher`'s rate on the region features and on the readout.
        name_dropout: As in `TermMatcher`.
        conv, conv_options: A replacement for the steps' `GatedRelationConv`, as in `ReGAT`.
    """

    recipe = replace(SMALL, lr=1e-3, weight_decay=0.1, batch_size=256, epochs=12)
    small_recipe = replace(SMALL, optimizer="muon", lr=4e-3, weight_decay=0.35, epochs=12, loss="kl")
    small = {"channels": 80, "heads": 4, "steps": 1, "word_channels": 64}
    matcher_defaults = {
        "embedding": {"word_dropout": 0.25, "classifier_dropout": 0.4, "alignment": 0.0},
        "terms": {"word_dropout": 0.1, "classifier_dropout": 0.2, "alignment": 0.0},
        "none": {"word_dropout": 0.1, "classifier_dropout": 0.2, "alignment": 0.25},
    }
    unused_when = {("matcher", name): ("text_side", "names") for name in matcher_defaults}
    default_graph = "all"
    word_switches = ("rarity",)
    embeds_lone_words = True
    select_matcher = staticmethod(select_matcher)

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        heads: int = 8,
        steps: int = 3,
        hops: int = 3,
        word_channels: int = 300,
        boxes: bool = True,
        dropout: float = 0.1,
        word_dropout: float | None = None,
        classifier_dropout: float | None = None,
        alignment: float | None = None,
        rarity: float = 6.0,
        matcher: MatcherName | None = None,
        text_side: bool = True,
        names: bool = True,
        geometry: bool = True,
        feature_dropout: float = 0.5,
        name_dropout: float = 0.8,
        conv: str | None = None,
        conv_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if heads < QUERY_COUNT - 1:
            raise ValueError(f"heads must be at least {QUERY_COUNT - 1}, got {heads}")
        matcher = matcher or self.select_matcher(sizes, text_side, names)
        defaults = self.matcher_defaults[matcher]
        word_dropout = defaults["word_dropout"] if word_dropout is None else word_dropout
        classifier_dropout = defaults["classifier_dropout"] if classifier_dropout is None else classifier_dropout
        self.alignment = defaults["alignment"] if alignment is None else alignment
        has_terms = matcher == "terms"
        has_features = not has_terms or reads_features(sizes, word_channels)
        self.needs_boxes = boxes
        self.labeled = sizes.num_relations > 0
        self.rare_words = RareWordDropout(sizes.words, rarity)
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.prefixes = None if has_terms else PrefixEmbedding(sizes.words, word_channels)
        self.word_dropout = Dropout(word_dropout)
        self.recurrent = Recurrent(word_channels, channels)
        self.backward_recurrent = Recurrent(word_channels, channels)
        self.word = Linear(word_channels, channels)
        self.word_norm = nn.LayerNorm(channels)
        self.context = ConditionedLinear(channels, channels, channels)
        self.summary_scores = Linear(channels, steps + QUERY_COUNT)
        self.region = Linear(count_region_channels(matcher, sizes, word_channels), 2 * channels)
        self.grounding = WordGrounding(
            channels,
            word_channels,
            heads,
            sizes.num_relations,
            hops=hops,
            edge_dim=sizes.edge_channels,
            geometry=geometry and boxes,
            matched=matcher != "none",
            feature_channels=sizes.region_channels if has_features else word_channels,
        )
        self.alignment_scale = nn.Parameter(torch.ones(())) if self.alignment else None
        self.fit_projection = Linear(heads, channels)
        nn.init.normal_(self.fit_projection.weight, std=0.3)  # larger weights would dominate the features
        self.box_size = nn.Linear(2, channels) if boxes else None
        create_conv = find_conv_factory(conv, conv_options, sizes)
        label_messages = self.labeled and not has_terms
        self.steps = nn.ModuleList(
            Step(channels, heads, sizes, dropout, label_messages, create_conv) for _ in range(steps)
        )
        self.needs_boxes |= any(getattr(step.conv, "needs_boxes", False) for step in self.steps)
        self.word_attention = None if has_terms else WordAttention(channels, heads)
        self.readout = Readout(channels)
        self.question_channels = (QUERY_COUNT + 1) * channels
        self.joint_channels = 2 * channels
        self.question = Linear(self.question_channels, self.joint_channels)
        self.norm = nn.LayerNorm(self.joint_channels)
        self.mlp = MLP(self.joint_channels, self.joint_channels, self.joint_channels, dropout)
        self.head = nn.Sequential(nn.LayerNorm(self.joint_channels), Dropout(classifier_dropout))
        self.embedding_head = None if has_terms else AnswerEmbeddingHead(self.joint_channels, channels, sizes.answers)
        self.classifier = Linear(self.joint_channels, sizes.answers)
        self.phrase_head = PhraseScoreHead(heads, self.joint_channels, sizes.answers)
        self.match_reader = MatchReader(channels, word_channels) if has_terms else None
        self.matcher: TextMatcher | None = None
        if has_terms:
            self.matcher = TermMatcher(sizes, word_channels, channels, self.joint_channels, name_dropout)
        elif matcher == "embedding":
            widths = word_channels, channels, self.joint_channels
            self.matcher = EmbeddingMatcher(
                sizes, *widths, feature_dropout, RegionLocator(channels, geometry and boxes)
            )
        self.lexicon = None if self.matcher is None else self.matcher.lexicon

    @classmethod
    def resolve_data_options(cls, sizes: Sizes, options: Mapping[str, Any]) -> dict[str, Any]:
        if "matcher" not in options:  # a subclass's constructor may set it
            return {}
        matcher = options["matcher"] or cls.select_matcher(
            sizes, options.get("text_side", True), options.get("names", True)
        )
        defaults = {"matcher": matcher, **cls.matcher_defaults[matcher]}
        return {name: value for name, value in defaults.items() if name in options and options[name] is None}

    def question_readers(self) -> list[nn.Module]:
        return [self.recurrent, self.backward_recurrent]

    def get_answer_heads(self) -> list[nn.Module]:
        matcher_heads = [] if self.matcher is None else self.matcher.get_answer_heads()
        return list(filter(None, [self.classifier, self.embedding_head, self.phrase_head.answers, *matcher_heads]))

    def rate_factors(self) -> dict[str, float]:
        if self.matcher is None:
            return {}
        factors = {f"matcher.{name}": factor for name, factor in self.matcher.rate_factors().items()}
        return {name: factors[name] for name in factors.keys() - self.hidden_matrices()}

    def initialise(self, pretrained: InitializationData) -> None:
        super().initialise(pretrained)
        self.rare_words.count_tokens(torch.from_numpy(pretrained.train.encoded.tokens))
        if self.matcher is not None:
            self.matcher.load_vectors(pretrained)
        self.phrase_head.init_boolean_answers(pretrained.vocabulary.answers)
        if self.prefixes is None or self.embedding_head is None:
            return
        self.prefixes.set_vocabulary(pretrained.vocabulary.words)
        self.embedding_head.words.copy_(torch.tensor(pretrained.vocabulary.get_answer_word_indices()))
        if pretrained.word_vectors is not None:
            nn.init.zeros_(self.prefixes.table)  # random vectors would dominate GloVe's

    def embed_words(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        """Embed isolated `tokens`, or those of `sequences`, where a dropped rare word keeps its prefix embedding."""
        if sequences is None:
            embedded = self.embedding.alone(tokens)
        else:
            embedded = self.embedding(self.rare_words(tokens), sequences)
        embedded = embedded * 0.5**0.5
        return embedded if self.prefixes is None else embedded + self.prefixes(tokens)

    def encode_words(self, embedded: Tensor, sequences: Sequences) -> Tensor:
        """The contextual word states: [W, channels]."""
        reverse_rows = sequences.segments.reverse_rows
        states = self.recurrent(embedded, sequences) + self.word(embedded)
        return self.word_norm(states + reverse_rows(self.backward_recurrent(reverse_rows(embedded), sequences)))

    def _get_edges(self, batch: Batch) -> tuple[Edges, Edges]:
        """The edges for the steps, and for the grounding, which applies the mask that an explainer set on the steps."""
        if not self.labeled:
            edges = Edges(batch.edge_index[:, :0], batch.edge_type[:0])
            return edges, edges
        edges = get_edges(batch)
        step = self.steps[0]
        assert isinstance(step, Step)
        return edges, edges.scale_weights(step.get_edge_mask())

    def _get_compared_features(self, batch: Batch, region_batch: Batch) -> Tensor:
        """The features in which the grounding looks for "the same color"."""
        if not isinstance(self.matcher, TermMatcher):
            return region_batch.x
        if self.matcher.lexicon.reads_features:
            return batch.x
        return region_batch.x.chunk(2, dim=1)[1]  # the embedding of the attributes

    def forward(self, batch: Batch) -> Output:
        words = batch.words
        regions = batch.regions
        embedded = self.embed_words(batch.tokens, batch.sequences)
        edges, masked_edges = self._get_edges(batch)
        region_batch = batch
        matches = None
        if self.matcher is not None:
            matches = self.matcher(batch, masked_edges, self.feature_scale)
            region_batch, embedded = self.matcher.transform_inputs(batch, embedded, matches)
        if self.match_reader is not None and matches is not None:
            embedded = embedded + self.match_reader.embed_presence(matches.kinds, regions, words)
        embedded = self.word_dropout(embedded)
        states = self.encode_words(embedded, batch.sequences)
        last_state = words.last(states)
        context = self.context(states, last_state, words).relu()
        summaries = pool(states, self.summary_scores(context), words)[0].chunk(len(self.steps) + QUERY_COUNT, dim=1)
        instructions = summaries[:-QUERY_COUNT]
        queries = list(summaries[-QUERY_COUNT:])

        x, concepts = region_batch.per_node(self.region(region_batch.features)).chunk(2, dim=1)
        grounding = self.grounding(
            concepts,
            embedded=embedded,
            context=context,
            batch=regions,
            word_batch=words,
            box=batch.box,
            image_size=batch.image_size,
            matches=None if matches is None else matches.words,
            features=self._get_compared_features(batch, region_batch),
            **masked_edges._asdict(),
        )
        fits = grounding.log_fits.exp()
        x = promote_to_float32(x) + self.fit_projection(fits)
        if self.box_size is not None and batch.box is not None:
            x = x + self.box_size((box_size(batch.box) / regions.spread(batch.image_size)).log() / 2 + 1)
        readout_bias = None
        if self.match_reader is not None and matches is not None:
            x = x + self.match_reader(matches.kinds, context, regions, words)
        if isinstance(self.matcher, PointerMatcher) and self.matcher.pointer.locator is not None:
            update, readout_bias = self.matcher.pointer.locator(batch, matches, context, queries[-1])
            x = x + update
        if self.word_attention is not None:
            x = x + self.word_attention(x, states, CompleteGraph(regions, words))
        for step, instruction in zip(self.steps, instructions, strict=True):
            x = step(x, instruction, fits, edges, batch)

        readout, attention = self.readout(x, queries, last_state, grounding.log_fits, regions, readout_bias)
        if self.matcher is not None:
            readout = self.matcher.regularize_readout(readout)
        phrase_features, phrase_logits = self.phrase_head(grounding, regions)
        question = torch.cat([*queries, last_state], dim=1)
        joint = self.norm(self.question(question) + readout + phrase_features)
        joint = joint + self.mlp(joint)
        hidden = self.head(joint)
        logits = self.classifier(hidden) + phrase_logits
        if self.embedding_head is not None:
            answer_embeddings = self.grounding.word(self.embed_words(self.embedding_head.words))
            attended = regions.sum(attention[:, -1:] * concepts)
            logits = logits + self.embedding_head(hidden, attended, answer_embeddings)
        if self.matcher is not None and matches is not None:
            inputs = AnswerInputs(matches, masked_edges, x, attention[:, -1:], context, queries[-1], hidden)
            logits = self.matcher.score_answers(logits, batch, inputs)
        output = Output(logits, question, joint, attention, grounding.phrase_weights, steps=_ATTENTION_STEPS)
        if self.training and self.alignment_scale is not None:
            output.penalty = self.alignment * self.grounding.compute_alignment_loss(
                concepts, embedded, regions, words, self.alignment_scale, batch.example_mask
            )
        return output

"""Networks that only stored runs need. The options that a migration wrote select them."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from relvqa.models import Sizes, VQAModel
from relvqa.models.matchers.pointer import Pointer, PointerMatcher, RegionLocator
from relvqa.models.multigraph import Multigraph
from relvqa.models.san import SAN
from relvqa.nn import Dropout, Edges, PhraseGrounding, RelationGrounding, Segments
from relvqa.nn.word_grounding import GroundingOutput
from relvqa.runs.migrations.trigrams import TrigramMatcher
from relvqa.utils.options import get_option_parameters
from relvqa.utils.packing import Sequences


class _NoPhraseScores(nn.Module):
    """A `PhraseScoreHead` that adds nothing."""

    answers = nn.Identity()

    def init_boolean_answers(self, answers: list[str]) -> None:
        """It has no weights."""

    def forward(self, grounding: GroundingOutput, regions: Segments) -> tuple[float, float]:
        return 0.0, 0.0


class _TwoPhraseGrounding(PhraseGrounding):
    """`PhraseGrounding` with one relation between the first two phrases, called as `Multigraph` calls its grounding."""

    def __init__(self, sizes: Sizes, channels: int, word_channels: int, phrases: int) -> None:
        super().__init__(channels, word_channels, phrases)
        self.relation = RelationGrounding(channels, word_channels, max(1, sizes.num_relations), sizes.edge_channels)

    def forward(  # type: ignore[override]
        self, x: Tensor, embedded: Tensor, context: Tensor, batch: Segments, word_batch: Segments, **inputs: Any
    ) -> GroundingOutput:
        edges = Edges(*(inputs[name] for name in Edges._fields))
        log_fits, phrase_weights = super().forward(x, embedded, context, batch, word_batch)
        scores = self.relation(log_fits[:, :2], x, embedded, word_batch.mean(context), edges, batch, word_batch)
        scores = nn.functional.pad(scores, (0, log_fits.shape[1] - 2))
        return GroundingOutput(log_fits + scores, batch.sum(scores), phrase_weights)


class TrigramMultigraph(Multigraph):
    """The multigraph of formats 1 to 3, which has `TrigramMatcher` in place of `TermMatcher`."""

    matcher_defaults = Multigraph.matcher_defaults | {
        "names": {"word_dropout": 0.1, "classifier_dropout": 0.2, "alignment": 0.0}
    }
    unused_when = Multigraph.unused_when | {("matcher", "names"): ("text_side", "names")}

    def __init__(
        self,
        sizes: Sizes,
        *,
        trigrams: Literal[True] = True,
        matcher: Literal["embedding", "names", "none"] | None = None,
        **options: Any,
    ) -> None:
        name = matcher or self.select_matcher(sizes, options.get("text_side", True), options.get("names", True))
        super().__init__(sizes, matcher=name, **options)  # type: ignore[arg-type]
        if name == "names":
            self.matcher = TrigramMatcher(sizes, self.fit_projection.out_features)
            self.lexicon = self.matcher.lexicon

    @staticmethod
    def select_matcher(sizes: Sizes, text_side: bool = True, names: bool = True) -> Any:
        name = Multigraph.select_matcher(sizes, text_side, names)
        return "names" if name == "terms" else name


class PhraseMultigraph(TrigramMultigraph):
    """Release 0.1.0's multigraph, which has a unidirectional question encoder and `_TwoPhraseGrounding`."""

    matcher_defaults = Multigraph.matcher_defaults | {"names": Multigraph.matcher_defaults["none"]}
    unused_when = TrigramMultigraph.unused_when | {("grounding", "phrases"): ("hops",)}

    def __init__(self, sizes: Sizes, *, grounding: Literal["phrases"] = "phrases", **options: Any) -> None:
        super().__init__(sizes, **options)
        channels, phrases = self.fit_projection.weight.shape
        del self.backward_recurrent
        self.grounding = _TwoPhraseGrounding(sizes, channels, self.embedding.channels, phrases)  # type: ignore[assignment]
        self.phrase_head = _NoPhraseScores()  # type: ignore[assignment]
        nn.init.normal_(self.fit_projection.weight)
        if isinstance(self.matcher, PointerMatcher):
            locator = RegionLocator(channels, options.get("geometry", True) and self.needs_boxes)
            self.matcher.pointer = Pointer(channels, sizes.answers, locator)

    def question_readers(self) -> list[nn.Module]:
        return [self.recurrent]

    def encode_words(self, embedded: Tensor, sequences: Sequences) -> Tensor:
        return self.word_norm(self.recurrent(embedded, sequences) + self.word(embedded))


class AttentionDropoutSAN(SAN):
    """Release 0.1.0's SAN, which has dropout before each attention's scores."""

    def __init__(self, sizes: Sizes, *, attention_dropout: float = 0.5, **options: Any) -> None:
        super().__init__(sizes, **options)
        for index in range(len(self.steps)):
            self.set_submodule(f"steps.{index}.score.0", Dropout(attention_dropout))


# By option: the built-in model, and the class that replaces it. A later entry overrides an earlier one.
_CLASS_BY_OPTION: dict[str, tuple[type[VQAModel], type[VQAModel]]] = {
    "trigrams": (Multigraph, TrigramMultigraph),
    "grounding": (Multigraph, PhraseMultigraph),
    "attention_dropout": (SAN, AttentionDropoutSAN),
}


def get_builtin_base(model: type[VQAModel]) -> type[VQAModel]:
    """`model` itself if it is built in, or else its nearest built-in base class."""
    return next(cls for cls in model.__mro__ if issubclass(cls, VQAModel) and cls.__module__.startswith("relvqa."))


def select_model_class(model: type[VQAModel], options: Mapping[str, Any]) -> type[VQAModel]:
    """The class that takes these `options`. It is `model` itself unless a migration wrote one of them."""
    builtin_base = base = get_builtin_base(model)
    base_options = options.get("base_options") or {}
    for name, (current_class, former_class) in _CLASS_BY_OPTION.items():
        if name in {*options, *base_options} and current_class is builtin_base:
            base = former_class
    if base_options and builtin_base is not VQAModel:
        base = _bind_options(base, base_options)
    if base is not builtin_base:
        model = base if model is builtin_base else type(model.__name__, (model, base), {})
    if {"base_options", "padded_edges"} & (options.keys() - get_option_parameters(model).keys()):
        model = _accept_migration_options(model, options.get("padded_edges", False))
    return model


def _bind_options(base: Any, base_options: Mapping[str, Any]) -> type[VQAModel]:
    """A class to insert between a user's subclass and its `base`, which then gets `base_options`."""

    class BoundOptions(base):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, **base_options})

    return BoundOptions


def _accept_migration_options(model: Any, has_padded_edges: bool) -> type[VQAModel]:
    """A subclass that also takes `padded_edges`, and `base_options`, which `_bind_options` has applied already."""

    class Migrated(model):
        takes_padded_edges = has_padded_edges or model.takes_padded_edges

        def __init__(
            self, *arguments: Any, base_options: Any = None, padded_edges: bool = False, **options: Any
        ) -> None:
            super().__init__(*arguments, **options)
            if padded_edges:
                self.takes_edges = True

    Migrated.__name__ = model.__name__
    return Migrated

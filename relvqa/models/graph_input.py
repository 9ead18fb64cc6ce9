"""The inputs that a model declares, and the conversion of a PyG batch into them."""

from dataclasses import replace

from torch_geometric.data import Data

from relvqa.data.batching.batch import Batch
from relvqa.data.batching.from_graphs import pack_items
from relvqa.data.batching.lexicon import Lexicon, TermLexicon
from relvqa.data.edges.builder import BuilderPipeline
from relvqa.data.edges.learned import build_graphs
from relvqa.data.question_graph import Encoding
from relvqa.data.questions.words import tokenize_text
from relvqa.models.sizes import Sizes
from relvqa.utils.errors import InputError

_HINT = "create the dataset with relvqa.VQADataset(..., like=), and the model with create_model(dataset=)"


class GraphInputMixin:
    """The part of `VQAModel` that declares and validates its inputs."""

    default_graph = "none"
    takes_edges = False
    takes_edge_attr = False
    takes_edge_weight = False
    takes_padded_edges = False  # if True, the edge list may hold type -1, and is empty for the implicit graph
    needs_boxes = False
    reads_grid = False  # in addition to the regions
    made_for_grids = False  # if the data has a grid, its cells replace the regions
    lexicon: Lexicon | None = None  # if set, batches have `unseen_words`, and under a `TermLexicon` also `terms`

    # Set by the code that builds the model.
    sizes: Sizes | None = None
    encoding: Encoding | None = None
    feature_scale = 1.0
    graph_builder: BuilderPipeline | None  # a builder that is trained with the model

    def apply_graph_builder(self, batch: Batch) -> Batch:
        """`batch` with the output of `graph_builder`, if there is one."""
        if self.graph_builder is None:
            return batch
        batch = build_graphs(self.graph_builder, batch, self.feature_scale)
        self.require_edge_features(batch.edge_attr is not None, batch.edge_weight is not None, "its builder")
        return batch

    def require_edge_features(self, has_attr: bool, has_weight: bool, source: str) -> None:
        """Raise if `source` provides an `edge_attr` or `edge_weight` that the model would ignore."""
        for name, is_present in (("edge_attr", has_attr), ("edge_weight", has_weight)):
            if is_present and not getattr(self, f"takes_{name}"):
                raise InputError(
                    f"{source} gives {name}, which the model {type(self).__name__} does not read. A model that reads "
                    f"batch.{name} declares `takes_{name} = True`"
                )

    def pack_pyg_batch(self, data: Data) -> Batch:
        """`data` in the trainer's packed form. Raises for any input that the model would misread or ignore."""
        batch = pack_items(data, self.feature_scale)
        reads_edges = self.sizes is not None and self.sizes.graph != "none"
        if (expected := self.encoding) is not None and "encoding" in data:
            for actual in {data.encoding} if isinstance(data.encoding, Encoding) else set(data.encoding):
                if actual.vocabulary != expected.vocabulary:
                    raise InputError(f"the batch numbers its words and answers differently from the model; {_HINT}")
                if reads_edges and actual.graph != expected.graph:
                    raise InputError(
                        f"the batch has the graph {actual.graph}, not the model's {expected.graph}; {_HINT}"
                    )
        if self.needs_boxes and batch.box is None:
            raise InputError(f"{type(self).__name__} needs `box`, which the batch lacks")
        if self.reads_grid and batch.grid is None:
            raise InputError(f"{type(self).__name__} needs the grid's `cells`; create the dataset with grid=True")
        if self.lexicon is not None:
            _add_text_vectors(batch, self.lexicon)
        if self.graph_builder is not None:
            if batch.edge_index.numel():
                raise InputError(f"the model builds its own graphs, and would ignore the batch's edges; {_HINT}")
            return batch
        return batch if self.sizes is None else self._validate_graph(batch, self.sizes)

    def _validate_graph(self, batch: Batch, sizes: Sizes) -> Batch:
        """Check `batch` against `sizes`, and drop its edge list if the model takes none."""
        if batch.features.shape[1] != sizes.region_channels:
            raise InputError(f"x is {batch.features.shape[1]} wide, and the model takes {sizes.region_channels}")
        without_edges = replace(batch, edge_index=batch.edge_index[:, :0], edge_type=batch.edge_type[:0])
        if sizes.graph == "none":
            return replace(without_edges, edge_attr=None, edge_weight=None)

        edge_channels = 0 if batch.edge_attr is None else batch.edge_attr.shape[1]
        if edge_channels != sizes.edge_channels:
            raise InputError(f"edge_attr is {edge_channels} wide, and the model takes {sizes.edge_channels}; {_HINT}")
        self.require_edge_features(False, batch.edge_weight is not None, "the batch")
        if not sizes.num_relations:  # the implicit graph
            if len(batch.edge_type) != int(batch.regions.counts.square().sum()) or batch.edge_weight is not None:
                raise InputError(f"the model attends over all pairs, and would ignore the batch's edges; {_HINT}")
            return without_edges
        if len(batch.edge_type) and (max_type := int(batch.edge_type.max())) >= sizes.num_relations:
            raise InputError(f"the batch has edges of type {max_type}, and the model knows {sizes.num_relations} types")
        return batch


def _add_text_vectors(batch: Batch, lexicon: Lexicon) -> None:
    """Set the encodings of out-of-vocabulary words and of the regions' terms."""
    assert batch.metadata is not None
    device = batch.features.device
    tokens = batch.tokens.cpu().numpy()
    if not tokens.all():
        if any(example.text is None for example in batch.metadata):
            raise InputError("the batch has out-of-vocabulary words, and no `text` to read them from")
        sentences = [tokenize_text(example.text) for example in batch.metadata]
        batch.unseen_words = lexicon.embed_unseen_words(tokens, batch.words.counts.cpu().numpy(), sentences).to(device)
    if isinstance(lexicon, TermLexicon):
        term_counts = [len(example.terms or example.names or [""]) for example in batch.metadata]
        if term_counts != batch.regions.counts.tolist():
            raise InputError("the model needs `names` or `terms` for each node; or create it with matcher='none'")
        batch.terms = lexicon.encode_terms(batch.metadata).to(device)

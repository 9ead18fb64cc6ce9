"""The properties of the data that a model is built for."""

from dataclasses import dataclass

from relvqa.data.text_side import TextSide

# The name of a task in `relvqa.tasks`, which defines the logits: "open", "choice", "pointing" or "matching".
Task = str


@dataclass(frozen=True)
class Sizes:
    """The first argument of every model's constructor."""

    words: int
    answers: int
    region_channels: int = 2048
    grid_channels: int = 0
    graph: str = "none"
    num_relations: int = 0  # the number of edge types, including the self-loop; 0 without an edge list
    task: Task = "open"
    edge_channels: int = 0  # the width of `edge_attr`; 0 if the graph has none
    text_side: TextSide | None = None  # the feature columns that can be compared with text embeddings
    named: bool = False  # whether the regions have names
    features_encode_terms: bool = False  # whether the features are only a multi-hot encoding of names and attributes

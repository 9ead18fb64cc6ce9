"""A run's setup, as tables and reports show it: its architecture, graph, edges, control and loss."""

from collections.abc import Mapping, Sequence

from relvqa import plugins
from relvqa.data.dataset import DatasetSplits
from relvqa.runs.record import RunRecord

Setup = Mapping[str, str]

SETUP_COLUMNS = "architecture", "graph", "edges", "control", "loss"


def get_setup(record: RunRecord, dataset: DatasetSplits) -> Setup:
    """`edges` differs from `graph` for `--graph all`, which uses the edge types that `dataset` supports."""
    config = record.config
    architecture = plugins.get_short_name(config.model)
    if conv := config.options.get("conv"):
        architecture += f" with {plugins.get_short_name(conv)}"
    graph = edges = plugins.get_short_name(record.sizes.graph)
    if record.sizes.graph == "all":
        available = {"spatial": dataset.get_regions(record.features).has_boxes, "semantic": record.semantic_source}
        edges = " + ".join(name for name, is_available in available.items() if is_available) or "none"
    values = architecture, graph, edges, config.control, plugins.get_short_name(config.debias)
    return dict(zip(SETUP_COLUMNS, values, strict=True))


def get_prior_setup(name: str) -> Setup:
    return dict.fromkeys(SETUP_COLUMNS, "none") | {"architecture": name}


def merge_setups(setups: Sequence[Setup]) -> Setup:
    """The distinct values of each column, over an ensemble's members or a row's seeds."""
    return {column: " / ".join(dict.fromkeys(setup[column] for setup in setups)) for column in SETUP_COLUMNS}


def format_graph(setup: Setup) -> str:
    return setup["graph"] if setup["edges"] == setup["graph"] else f"{setup['graph']} ({setup['edges']})"


def format_setup(setup: Setup) -> str:
    """As in "regat, graph all (spatial), control no-edges"."""
    parts = {"graph": format_graph(setup), "control": setup["control"], "loss": setup["loss"]}
    return ", ".join([setup["architecture"], *(f"{key} {value}" for key, value in parts.items() if value != "none")])

"""Comparing a user's `Data` with the stored image that it came from, so that no edit is silently ignored."""

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from relvqa.data.batching.lexicon import TermLexicon
from relvqa.data.loading.loader import BatchLoader
from relvqa.evaluation.loaded_run import LoadedRun
from relvqa.utils.boxes import box_center
from relvqa.utils.console import log_message


def load_original_item(loader: BatchLoader) -> Data:
    """Return the nodes and edges that a `VQADataset` gives the single question of `loader`."""
    regions = loader.source.regions
    image = int(loader.images[0])
    batch, _ = loader.load_batch(np.zeros(1, np.int64))
    edge_mask = batch.edge_type >= 0
    original = Data(x=regions.graph(image).x, **regions.get_text_attributes(image))
    original.update({"edge_index": batch.edge_index[:, edge_mask], "edge_type": batch.edge_type[edge_mask]})
    if batch.box is not None:
        original.update({"box": batch.box, "pos": box_center(batch.box), "image_size": batch.image_size})
    return original.cpu()


def _is_edited(item: Data, original: Data, *keys: str) -> bool:
    pairs = [(item[key], original.get(key)) for key in keys if key in item]
    return any(b is None or not (torch.equal(a, b) if isinstance(a, Tensor) else a == b) for a, b in pairs)


def _require_current_terms(item: Data, original: Data) -> None:
    """Raise `ValueError` if a node's name was edited while its terms, which a model reads instead, were not."""
    if "terms" not in item or "terms" not in original or not _is_edited(item, original, "names"):
        return
    original_nodes = list(zip(original.names, original.terms, strict=True))
    for name, terms in zip(item.names, item.terms, strict=True):
        if terms in original.terms and (name, terms) not in original_nodes:
            raise ValueError(f"`names` has the new name {name!r}, and the run reads its `terms` {terms}; edit those")


def validate_edits(run: LoadedRun, item: Data, original: Data) -> None:
    """Raise `ValueError` for an edit that reaches no input of `run`. Log an edit that reaches only some."""
    model = run.model
    reads_terms = isinstance(model.lexicon, TermLexicon)
    if reads_terms:
        _require_current_terms(item, original)
    if len(item.x) != len(original.x):
        return
    has_new_boxes = _is_edited(item, original, "box", "image_size")
    if _is_edited(item, original, "pos") and not has_new_boxes:
        raise ValueError("`pos` was edited, and models compute positions from `box`; edit that")
    if model.graph_builder is not None:  # it may read any attribute
        return

    has_new_features = _is_edited(item, original, "x")
    has_new_terms = _is_edited(item, original, "names", "terms")
    reads_features = model.lexicon is None or model.lexicon.reads_features
    if has_new_features and not has_new_terms and not reads_features:
        raise ValueError(f"`x` was edited, and {run.description} reads `terms` or `names` instead; edit those")
    if has_new_terms and not has_new_features and not reads_terms:
        raise ValueError(f"`names` or `terms` were edited, and {run.description} reads only `x`; edit that")
    if has_new_features != has_new_terms and reads_features and run.record.sizes.features_encode_terms:
        log_message("`x` encodes the regions' names, and only one of `x` and `names` was edited, so they now disagree")

    if has_new_boxes and not (run.record.sizes.num_relations and _is_edited(item, original, "edge_index", "edge_type")):
        if not model.needs_boxes:
            raise ValueError(f"`box` or `image_size` was edited, and {run.description} reads no boxes")
        if run.record.sizes.num_relations:
            log_message("The boxes were edited and the edges were not. The edges are used as given, and not rebuilt")

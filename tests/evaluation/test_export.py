"""An exported run gives the run's logits on batches of other sizes than its example."""

import pytest
import torch
from torch_geometric.data import Batch

import relvqa
from relvqa.utils.errors import InputError


def test_an_exported_run_gives_its_logits(demo, graph_runs):
    run = relvqa.load(graph_runs["spatial"], device="cpu")
    val = relvqa.VQADataset(demo, "val", like=run)
    items = [item for item in val[:40] if len(item.tokens) <= 6]
    program = relvqa.export_run(run, items[0], max_words=6).module()

    subgraphs = [item.subgraph(torch.arange(count)) for item, count in zip(items[1:4], (3, 1, 6), strict=True)]
    subgraphs[0].tokens = subgraphs[0].tokens[:3].index_fill(0, torch.tensor([1]), 0)  # an unknown word
    for batch in (subgraphs[0], Batch.from_data_list(subgraphs)):
        torch.testing.assert_close(program(relvqa.build_export_inputs(run, batch)), run(batch).logits)


def test_a_run_with_inputs_that_are_not_exported_is_refused(demo, graph_runs):
    run = relvqa.load(graph_runs["spatial"], device="cpu")
    item = relvqa.VQADataset(demo, "val", like=run)[0]
    with pytest.raises(InputError, match="export takes one run"):
        relvqa.export_run(run.model, item)
    run.model.reads_grid = True
    with pytest.raises(InputError, match="has grid features"):
        relvqa.export_run(run, item)

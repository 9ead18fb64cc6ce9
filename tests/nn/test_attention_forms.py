"""The fast paths of attention against the plain form, and the grouping of graphs into blocks."""

import copy
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import build_model, collate_samples, random_samples
from torch.utils._python_dispatch import TorchDispatchMode

from relvqa.nn import CompleteGraph, GraphHeads, LabelledGraph, Segments
from relvqa.nn.fast import plain
from relvqa.utils.blocks import _BLOCK_OVERHEAD, group_by_size
from relvqa.utils.packing import map_tensors

MODELS = [("regat", "implicit"), ("mcan", "none")] + [(name, "spatial") for name in ("regat", "dfaf", "multigraph")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@given(st.lists(st.integers(0, 200), min_size=1, max_size=7))
def test_size_groups_are_the_cheapest_partition(counts):
    def compute_cost(groups):
        return sum(_BLOCK_OVERHEAD + len(group) * max(group) ** 2 for group in groups)

    groups = group_by_size(np.array(counts))
    assert sorted(np.concatenate(groups)) == list(range(len(counts)))
    ordered, split_points = sorted(counts), range(1, len(counts))
    partitions = [
        (0, *inner, len(counts))
        for split_count in range(len(counts))
        for inner in combinations(split_points, split_count)
    ]
    min_cost = min(
        compute_cost([ordered[start:stop] for start, stop in pairwise(partition)]) for partition in partitions
    )
    assert compute_cost([np.array(counts)[group] for group in groups]) == min_cost


def test_one_large_image_gets_a_separate_block_on_a_gpu():
    groups = group_by_size(np.array([36] * 255 + [500]), torch.device("cuda"))
    assert [len(group) for group in groups] == [1, 255]


@pytest.mark.parametrize(("name", "graph"), MODELS)
def test_batched_products_on_the_cpu_avoid_bf16(name, graph):
    """oneDNN would build and keep a kernel for each of their shapes."""
    dtypes = set()

    class DtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.bmm, torch.ops.aten.baddbmm):
                dtypes.add(args[1].dtype)
            return op(*args, **kwargs or {})

    model, batch = build_model(name, graph=graph).train(), collate_samples(random_samples([5, 9], [3, 4]))
    with DtypeRecorder():
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(batch).logits
        logits.sum().backward()
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("name", "graph"), MODELS)
def test_low_precision_blocks_stay_near_the_plain_form(name, graph, dtype, device):
    model = build_model(name, graph=graph)
    groups = [np.array([2]), np.array([3, 0, 1])]
    batch = collate_samples(random_samples([5, 1, 12, 7], [3, 5, 1, 2]), groups=groups)
    batch.edge_type[(batch.edge_index == 3).any(0)] = -1  # an isolated node
    for module in model.modules():  # cuDNN's backward pass needs training mode
        module.training = isinstance(module, torch.nn.RNNBase) or type(module).__name__ == "Recurrent"

    def run(model, batch):
        logits = model(batch).logits.float()
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()), materialize_grads=True)
        return logits.cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()

    with plain():
        expected = run(model, batch)
    with torch.autocast(device, dtype):
        actual = run(copy.deepcopy(model).to(device), map_tensors(batch, lambda tensor: tensor.to(device)))
    for value, reference, tolerance in zip(actual, expected, (0.03, 0.15), strict=True):
        assert (value - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_a_receiver_without_senders_gets_zero(device):
    groups = [np.arange(2)]
    segments = [
        map_tensors(Segments.from_counts(counts, groups), lambda tensor: tensor.to(device))
        for counts in ([2, 1], [3, 0])
    ]
    x = torch.randn(3, 16, device=device, requires_grad=True)
    out = GraphHeads(2)(x, x, x, CompleteGraph(*segments))
    assert out[:2].all() and not out[2].any()
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


def test_dropout_on_labeled_edges_keeps_the_mean():
    nodes, heads = Segments.from_counts([3] * 4000), GraphHeads(1, 0.3, num_relations=2, channels=4)
    pairs = nodes.list_pairs()
    graph, x = LabelledGraph(nodes, pairs, pairs[0] % 3 % 2, directed=False), torch.randn(3, 4).repeat(4000, 1)
    dropped, expected = heads(x, x, x, graph), heads.eval()(x, x, x, graph)
    assert dropped.view(-1, 3, 4).std(0).min() > 0.01
    torch.testing.assert_close(dropped.view(-1, 3, 4).mean(0), expected[:3], atol=0.08, rtol=0)

"""How the graph models use labels, `edge_attr`, `edge_weight`, edge masks and third-party layers."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import are_different, collate_samples, random_boxes, random_samples
from torch_geometric.explain.algorithm.utils import set_masks

from relvqa.models import MODELS, Sizes
from relvqa.nn import BUTDFusion
from relvqa.nn.fast import plain
from relvqa.utils.errors import InputError

GRAPH_MODELS = ["regat", "multigraph", "mcan", "dfaf"]


def build_model(name, num_relations=12, edge_channels=0, **options):
    torch.manual_seed(0)
    sizes = Sizes(20, 4, 12, graph="custom", num_relations=num_relations, edge_channels=edge_channels)
    fusion = [lambda *widths: BUTDFusion(*widths, **BUTDFusion.small)] if name == "regat" else []
    return MODELS[name](sizes, *fusion, **MODELS[name].small | options).eval()


def build_spatial_batch():
    return collate_samples(random_samples(counts=[5, 1, 9], lengths=[3, 7, 1]))


def train_and_evaluate(model, make_batch, steps):
    """Return the accuracy in percent. Training stops early once the loss on a new batch is below 0.04."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, betas=(0.9, 0.98))
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    for _ in range(steps):
        batch, answers = make_batch(32)
        logits = model(batch).logits
        if (loss := torch.nn.functional.cross_entropy(logits, answers)) < 0.04:
            break
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warmup.step()
    batch, answers = make_batch(200)
    return (model(batch).logits.argmax(1) == answers).float().mean() * 100


def build_graph_batch(classes, tokens, edges):
    """Images of three regions of the given classes. `edges` [B, E, 3] are each image's (subject, object, type)."""
    box = random_boxes(1).expand(3, 4)
    samples = [
        {"x": torch.eye(12)[row], "box": box, "tokens": words} for row, words in zip(classes, tokens, strict=True)
    ]
    edge_index = edges[..., :2] + 3 * torch.arange(len(edges)).view(-1, 1, 1)
    return replace(collate_samples(samples), edge_index=edge_index.flatten(0, 1).T, edge_type=edges[..., 2].flatten())


STAR_EDGES = torch.tensor([(0, 0, 0), (1, 1, 0), (2, 2, 0), (0, 1, 1), (0, 2, 1)])


def sample_region_classes(questions):
    return torch.cat([torch.full((questions, 1), 4), torch.rand(questions, 4).argsort(1)[:, :2]], dim=1)


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_only_edge_attr_identifies_the_target(name):
    def make_batch(questions):
        classes, target = sample_region_classes(questions), torch.randint(2, (questions,))
        batch = build_graph_batch(classes, torch.ones(questions, 1).long(), STAR_EDGES.repeat(questions, 1, 1))
        attr = torch.zeros(questions, 5)
        attr[range(questions), 3 + target] = 1
        return replace(batch, edge_attr=attr.view(-1, 1)), classes[range(questions), 1 + target]

    assert train_and_evaluate(build_model(name, 2, edge_channels=1), make_batch, 200) > 90


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_the_question_selects_an_edge_by_its_label(name):
    def make_batch(questions):
        classes, target = sample_region_classes(questions), torch.randint(2, (questions,))
        predicates, edges = 1 + torch.rand(questions, 2).argsort(1), STAR_EDGES.repeat(questions, 1, 1)
        edges[:, 3:, 2] = predicates
        return build_graph_batch(classes, predicates.gather(1, target[:, None]), edges), classes[
            range(questions), 1 + target
        ]

    assert train_and_evaluate(build_model(name, 3, channels=64), make_batch, 300) > 90


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_weights_and_masks_scale_edges_through_a_whole_model(name):
    model, batch = build_model(name, edge_channels=2), build_spatial_batch()
    edges = len(batch.edge_type)
    batch.edge_attr = torch.randn(edges, 2, requires_grad=True)
    for parameter in model.parameters():  # some start at zero
        parameter.data += 0.02 * torch.randn_like(parameter)
    keep_mask = torch.rand(edges) < 0.5
    weight = keep_mask.float().requires_grad_()
    full_logits = model(batch).logits
    pruned_logits = model(replace(batch, edge_type=batch.edge_type.where(keep_mask, -1))).logits
    weighted = model(replace(batch, edge_weight=weight)).logits
    assert are_different(full_logits, pruned_logits)
    torch.testing.assert_close(weighted, pruned_logits)
    torch.testing.assert_close(model(replace(batch, edge_weight=torch.ones(edges))).logits, full_logits)
    for gradient in torch.autograd.grad(weighted.sum(), [weight, batch.edge_attr]):
        assert gradient.isfinite().all() and gradient.any()
    with plain():
        torch.testing.assert_close(model(batch).logits, full_logits)
    set_masks(model, weight, batch.edge_index, apply_sigmoid=False)
    torch.testing.assert_close(model(batch).logits, pruned_logits)


@pytest.mark.parametrize("conv", ["GATv2Conv", "TransformerConv", "RGCNConv", "RGATConv"])
def test_pyg_layers_learn_from_labels(conv):
    def make_batch(questions):
        classes, target = sample_region_classes(questions), torch.randint(2, (questions,))
        edges = STAR_EDGES.repeat(questions, 1, 1)
        edges[range(questions), 3 + target, 2] = 2
        return build_graph_batch(classes, torch.ones(questions, 1).long(), edges), classes[range(questions), 1 + target]

    assert train_and_evaluate(build_model("regat", 3, conv=conv, channels=32), make_batch, 300) > 90


SPY_SOURCE = """
import torch

class Spy(torch.nn.Module):
    def __init__(self, in_channels, out_channels, edge_dim, add_self_loops=True, gain: float = 1.0):
        super().__init__()
        self.arguments = in_channels, out_channels, edge_dim, add_self_loops, gain

    def forward(self, x, edge_index, edge_attr, pos):
        self.inputs = edge_index, edge_attr
        return x
"""


def test_a_users_layer_gets_no_padding_edges():
    Path("spy.py").write_text(SPY_SOURCE)
    batch = build_spatial_batch()
    implicit = build_model("regat", 0, conv="spy.py")
    implicit(batch)
    assert torch.equal(
        implicit.layers[0].conv.inputs[0], (batch.regions.batch[:, None] == batch.regions.batch).nonzero().T
    )

    model = build_model("regat", edge_channels=2, conv="spy.py", conv_options={"gain": "3"})
    batch.edge_type[::3] = -1
    batch.edge_attr = torch.randn(len(batch.edge_type), 2)
    batch.edge_weight = torch.randn(len(batch.edge_type)).relu()
    model(batch)
    spy, edge_mask = model.layers[0].conv, (batch.edge_type >= 0) & (batch.edge_weight > 0)
    assert spy.arguments == (128, 128, 14, False, 3.0)
    assert torch.equal(spy.inputs[0], batch.edge_index[:, edge_mask])
    expected = torch.cat([torch.eye(12)[batch.edge_type], batch.edge_attr], dim=1) * batch.edge_weight[:, None]
    torch.testing.assert_close(spy.inputs[1], expected[edge_mask])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conv": "GCNConv"}, "GCNConv takes neither `edge_type` nor `edge_attr`"),
        ({"conv": "RGCNConv", "edge_channels": 2}, "RGCNConv takes no `edge_attr`"),
        ({"conv": "RGCNConv"}, "RGCNConv takes no `edge_weight`"),
        ({"conv": "GATv2Conv", "conv_options": {"head": 2}}, "no option 'head'"),
        ({"conv": "GATv2Conv", "conv_options": {"heads": 3}}, "cannot give 128 channels"),
        ({"conv": "GCNConv", "label_bias": False, "conv_options": {"cached": True}}, "cached"),
        ({"conv": "ChebConv", "label_bias": False}, "requires --conv-options.K"),
        ({"conv": "GATConv3"}, "unknown layer"),
    ],
)
def test_unsupported_inputs_are_rejected_by_name(settings, message):
    batch = build_spatial_batch()
    with pytest.raises(InputError, match=message):
        build_model("regat", **settings)(replace(batch, edge_weight=torch.ones(len(batch.edge_type))))

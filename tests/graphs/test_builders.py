import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_boxes
from torch_geometric.data import Batch, Data

from relvqa.graphs import ImplicitGraph, SpatialGraph

SIZE = torch.tensor([[16, 12]])
# On a coarse grid, ties and exact diagonals are common.
boxes = st.lists(
    st.tuples(*[st.integers(0, 8)] * 4).map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3])), min_size=1, max_size=9
)


def compute_reference_label(a, b):
    def is_inside(inner, outer):
        return inner[0] > outer[0] and inner[1] > outer[1] and inner[2] < outer[2] and inner[3] < outer[3]

    def compute_area(x1, y1, x2, y2):
        return max(0, x2 - x1 + 1) * max(0, y2 - y1 + 1)

    intersection = compute_area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    dx, dy = (b[0] + b[2] - a[0] - a[2]) / 2, (b[1] + b[3] - a[1] - a[3]) / 2
    if is_inside(b, a) or is_inside(a, b):
        return 1 if is_inside(b, a) else 2
    if intersection / (compute_area(*a) + compute_area(*b) - intersection) >= 0.5 or dx == dy == 0:
        return 3
    theta = round(math.degrees(math.atan2(dy, dx)), 9) % 360 or 360
    return 3 + math.ceil(theta / 45) if math.hypot(dx, dy) < math.hypot(16, 12) / 2 else None


def get_edge_types(graph):
    return dict(zip(map(tuple, graph.edge_index.T.tolist()), graph.edge_type.tolist(), strict=True))


@given(boxes)
@settings(max_examples=200)
def test_spatial_labels_follow_the_rules_and_reverse_exactly(box):
    actual = get_edge_types(SpatialGraph()(Data(box=torch.tensor(box), image_size=SIZE)))
    expected = {
        (i, j): 0 if i == j else compute_reference_label(a, b) for i, a in enumerate(box) for j, b in enumerate(box)
    }
    assert actual == {pair: label for pair, label in expected.items() if label is not None}
    opposite = [0, 2, 1, 3, 8, 9, 10, 11, 4, 5, 6, 7]
    assert all(actual[j, i] == opposite[label] for (i, j), label in actual.items())


def test_y_grows_downwards():
    graph = SpatialGraph()(Data(box=torch.tensor([[0.0, 0, 1, 1], [1, 5, 2, 6]]), image_size=SIZE))
    assert SpatialGraph.labels[get_edge_types(graph)[0, 1]] == "toward 45-90°"


@pytest.mark.parametrize("builder", [SpatialGraph(), ImplicitGraph()])
def test_a_batch_gets_the_edges_of_its_images(builder):
    images = [
        Data(x=torch.zeros(count, 1), box=random_boxes(count), image_size=torch.tensor([[side, side]]))
        for count, side in ((5, 300), (0, 10), (1, 400), (12, 900))
    ]
    assert get_edge_types(builder(Batch.from_data_list(images))) == get_edge_types(
        Batch.from_data_list([builder(i) for i in images])
    )
    assert "edge_index" not in images[0]


def test_the_implicit_graph_is_complete():
    assert get_edge_types(ImplicitGraph()(Data(x=torch.zeros(2, 1)))) == {(0, 0): 0, (0, 1): 1, (1, 0): 1, (1, 1): 0}


def test_the_spatial_graph_names_a_missing_attribute():
    with pytest.raises(ValueError, match="image_size"):
        SpatialGraph()(Data(box=random_boxes(2)))

"""Which edges a trained run needs for one answer, by PyG's GNNExplainer.

relvqa train --graph semantic --out runs/demo
python examples/gnn_explainer.py runs/demo [ROW OF VAL]
"""

import copy
import sys

import torch
from torch_geometric.explain import Explainer, GNNExplainer

import relvqa

run = relvqa.load(sys.argv[1], device="cpu")
val = relvqa.VQADataset(run.record.config.data, "val", like=run)
question = val[int(sys.argv[2]) if len(sys.argv) > 2 else 0]


class QuestionModel(torch.nn.Module):
    """An explainer calls a model as `model(x, edge_index)`."""

    def __init__(self) -> None:
        super().__init__()
        self.run = run

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        data = copy.copy(question)
        data.x = x
        data.edge_index = edge_index
        return self.run(data).logits


explainer = Explainer(
    QuestionModel(),
    GNNExplainer(epochs=100),
    explanation_type="model",
    edge_mask_type="object",
    model_config={"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"},
)
explanation = explainer(question.x, question.edge_index)

print(question.text, val.answers[int(explanation.target)])
names = question.get("names") or [f"region {index}" for index in range(question.num_nodes)]
for edge in explanation.edge_mask.argsort(descending=True)[:5]:
    subject, target = question.edge_index[:, edge].tolist()
    label = val.labels[question.edge_type[edge]]
    print(f"{explanation.edge_mask[edge]:.2f}  {names[subject]} --{label}--> {names[target]}")

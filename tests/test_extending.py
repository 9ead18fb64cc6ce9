"""A task or a graph is one class and one line in a registry, as CONTRIBUTING.md says."""

import torch
from support import TINY

import relvqa
from relvqa.data.edges.base import EdgeSource
from relvqa.data.edges.sources import GRAPHS, GraphKind
from relvqa.models import MODELS
from relvqa.tasks.base import ScoredAnswers
from relvqa.tasks.open import Open
from relvqa.tasks.registry import TASKS


class Brevity(Open):
    name = "brevity"
    main_metric = "letters"

    def score_split(self, scorer, dataset, questions):
        answers = scorer.predict_answers()
        return ScoredAnswers({"letters": sum(map(len, answers)) / len(answers)}, answers)


class Chain(EdgeSource):
    labels = ("identical", "before")
    computed = True

    def __init__(self, gap):
        self.gap = gap

    def label_pairs(self, batch, pairs):
        return torch.where(pairs[1] - pairs[0] == self.gap, 1, -1) * (pairs[0] != pairs[1])


def open_chain(request, *, gap: int = 1):
    return [Chain(gap)]


def test_a_new_task(demo, monkeypatch):
    monkeypatch.setitem(TASKS, "brevity", Brevity())
    monkeypatch.setattr(MODELS["butd"], "tasks", ("brevity",))
    result = relvqa.train(data=demo, model="butd", max_steps=1, **TINY)
    assert result["scores"]["val"] == {"letters": relvqa.evaluate(result["run"])["letters"]}


def test_a_new_graph(demo, monkeypatch):
    monkeypatch.setitem(GRAPHS, "chain", GraphKind(open_chain))
    run = relvqa.load(relvqa.train(data=demo, graph="chain", graph_options={"gap": "2"}, max_steps=1, **TINY)["run"])
    item = relvqa.VQADataset(demo, like=run)[0]
    assert item.edge_index[:, item.edge_type == 1].T.tolist() == [[i, i + 2] for i in range(item.num_nodes - 2)]

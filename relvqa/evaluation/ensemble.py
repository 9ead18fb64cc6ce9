"""A predictor that averages the answer scores of several runs."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from relvqa.data.loading.loader import BatchLoader
from relvqa.evaluation.base import Predictor
from relvqa.models import Output


class Ensemble(Predictor):
    """P = sum_m weights[m] P_m, over the union of the members' answers, matched by name.

    `fitted` adds the caveat that `weights` were fitted on the val split.
    """

    def __init__(self, members: Sequence[Predictor], weights: Sequence[float], fitted: bool = False) -> None:
        super().__init__()
        self.members = list(members)
        self.weights = list(weights)
        self.fitted = fitted
        self.modules_of_members = nn.ModuleList(members)
        self.runs = [run for member in members for run in member.runs]
        self.caveats = list(dict.fromkeys(caveat for member in members for caveat in member.caveats))
        if fitted:
            self.caveats.append("The ensemble's weights were fitted on val, so its score there is slightly optimistic.")
        spellings: dict[str, str] = {}
        for member in members:
            for key, answer in zip(member.answer_keys, member.answers, strict=True):
                spellings.setdefault(key, answer)
        self.answer_keys = list(spellings)
        self.answers = list(spellings.values())

    def forward(self, batch: Data) -> Output:
        """Return log P as the logits, and the embeddings of member 0. Members must share a vocabulary and a graph."""
        outputs = [member(batch) for member in self.members]
        total = torch.zeros((), device=outputs[0].logits.device)
        for member, weight, output in zip(self.members, self.weights, outputs, strict=True):
            is_ensemble = isinstance(member, Ensemble)
            scores = (
                output.logits.exp() if is_ensemble else member.runs[0].network.objective.compute_probabilities(output)
            )
            total = total + weight * scores
        return Output(total.log(), outputs[0].question, outputs[0].joint)

    def compute_member_scores(self, loaders: Iterator[BatchLoader], plan: Sequence[np.ndarray]) -> Iterator[Tensor]:
        """Yield scores [members, rows, answers]. An answer outside a member's vocabulary scores 0 for that member."""
        column_by_key = {key: column for column, key in enumerate(self.answer_keys)}
        columns = [torch.tensor([column_by_key[key] for key in member.answer_keys]) for member in self.members]
        first_loader = next(loaders)
        loaders = chain([first_loader], loaders)
        streams = [member.predict_scores(loaders, plan) for member in self.members]
        if first_loader.choices is not None:  # every member scores the same choices
            return map(torch.stack, zip(*streams, strict=True))

        def align_columns(parts: tuple[Tensor, ...]) -> Tensor:
            aligned = parts[0].new_zeros(len(parts), len(parts[0]), len(column_by_key))
            for target, part, member_columns in zip(aligned, parts, columns, strict=True):
                target.index_copy_(1, member_columns.to(part.device), part)
            return aligned

        return map(align_columns, zip(*streams, strict=True))

    def predict_scores(self, loaders: Iterator[BatchLoader], plan: Sequence[np.ndarray]) -> Iterator[Tensor]:
        member_scores = self.compute_member_scores(loaders, plan)
        return (torch.tensordot(scores.new_tensor(self.weights), scores, dims=1) for scores in member_scores)

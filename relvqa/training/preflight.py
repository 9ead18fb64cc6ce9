"""Checks that run the network before the first step, so that a run which cannot succeed fails at once."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from relvqa.evaluation.inference import predict_probabilities
from relvqa.evaluation.microbatches import MAX_UNPLANNED_PAIRS
from relvqa.tasks.losses import ModelWithLoss
from relvqa.training.memory import preserve_buffers
from relvqa.training.setup.prepare import TrainingSetup
from relvqa.utils.devices import create_autocast
from relvqa.utils.errors import InputError

_PROBE_QUESTION_COUNT = 128


def require_scorable(setup: TrainingSetup) -> None:
    """Run the most expensive questions of each scored split, and reject one that does not fit in memory."""
    for loader in setup.eval_loaders.values() if setup.record.task.answers_questions else ():
        pair_counts = np.square(loader.node_counts.astype(np.int64))
        if pair_counts.max() > MAX_UNPLANNED_PAIRS:
            rows = np.unique([pair_counts.argmax(), (pair_counts * loader.encoded.lengths).argmax()])
            list(predict_probabilities(setup.network, loader, setup.record.config.precision, list(rows[:, None])))


def require_builder_gradient(setup: TrainingSetup) -> None:
    """Reject a learned graph builder if the loss gives none of its parameters a nonzero gradient."""
    network = setup.network
    loader = setup.train_loader
    config = setup.record.config
    builder = network.model.graph_builder
    if builder is None or config.control == "no-relations":  # that control discards the builder's edges
        return
    device = loader.source.device
    precision = "32" if config.precision == "16" else config.precision  # an unscaled float16 gradient may underflow
    sample = np.random.default_rng(0).permutation(len(loader))[:_PROBE_QUESTION_COUNT]
    with torch.random.fork_rng(devices=[]), preserve_buffers(network), _perturb_zero_parameters(network, builder):
        torch.default_generator.manual_seed(0)
        for row in [*sample, loader.node_counts.argmax()]:
            with create_autocast(precision, device):
                loss = network.train()(*loader.load_batch(np.array([row, sample[0]])))  # batch normalization needs two
            loss.backward()
            has_gradient = any(weight.grad is not None and weight.grad.any() for weight in builder.parameters())
            network.zero_grad()
            if has_gradient:
                return
    raise InputError(
        f"{builder.name}: no gradient reaches the builder's parameters, so they would never be trained. Return what "
        "they compute in `edge_weight`, `edge_attr` or `x`, without detaching, rounding or thresholding it: "
        "`edge_index` and `edge_type` have no gradient. For a fixed builder, call `self.requires_grad_(False)`"
    )


@contextmanager
def _perturb_zero_parameters(network: ModelWithLoss, builder: nn.Module) -> Iterator[None]:
    """Fill the model's zero-initialized parameters with noise: they block the gradient only until they are updated."""
    builder_parameters = set(builder.parameters())
    trainable = [weight for weight in network.parameters() if weight.requires_grad and weight not in builder_parameters]
    zero_parameters = [weight for weight in trainable if not nn.parameter.is_lazy(weight) and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in zero_parameters:
            weight.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    yield
    for weight in zero_parameters:
        nn.init.zeros_(weight)

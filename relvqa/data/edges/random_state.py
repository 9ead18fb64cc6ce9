"""The state of the host's global random generators, any of which a graph builder may use."""

import random
from contextlib import ExitStack

import numpy as np
import torch


def save_random_state() -> ExitStack:
    """Return a context manager that restores the current state on exit, or when its `close` is called."""
    stack = ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    return stack

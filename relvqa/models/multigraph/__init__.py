"""Multigraph: one network over the implicit, spatial and semantic edges at once."""

from relvqa.models.multigraph.model import Multigraph

__all__ = ["Multigraph"]

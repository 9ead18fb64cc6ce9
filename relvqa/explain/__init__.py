"""Figures, drawn with Matplotlib from plain data.

Each `*_figure` module composes one figure: of an answer, of a graph, or of the training curves. `style` has the
shared colors and dimensions. The other modules draw and lay out the parts of a figure.
"""

from relvqa.explain.canvas import Picture
from relvqa.explain.graph_figure import draw_graph

__all__ = ["Picture", "draw_graph"]

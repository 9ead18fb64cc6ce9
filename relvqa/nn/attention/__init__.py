"""Multi-head attention, and the graphs that it runs on.

A receiver is the row of a query, and a sender the row of a key and a value.
Symbols: N receivers, M senders, H heads of width D, P pairs, E edges, K keys for each sender.
"""

from relvqa.nn.attention.complete import CompleteGraph
from relvqa.nn.attention.heads import GraphHeads
from relvqa.nn.attention.labeled import Edges, LabelledGraph
from relvqa.nn.attention.listed import EdgeGraph
from relvqa.nn.attention.message_passing import attention
from relvqa.nn.attention.packed import create_complete_graph
from relvqa.nn.attention.weights import Attention

__all__ = [
    "Attention",
    "CompleteGraph",
    "EdgeGraph",
    "Edges",
    "GraphHeads",
    "LabelledGraph",
    "attention",
    "create_complete_graph",
]

"""Layers. They take tensors and plain arguments, and do not depend on datasets or training."""

from relvqa.nn.anchors import AnchorGeometry, PhraseMatching
from relvqa.nn.attention import Attention, CompleteGraph, EdgeGraph, Edges, GraphHeads, LabelledGraph, attention
from relvqa.nn.co_attention import AlternatingCoAttention, DenseCoAttention, ParallelCoAttention
from relvqa.nn.conv.adapter import ConvAdapter
from relvqa.nn.conv.box_bias import BoxBias
from relvqa.nn.conv.explicit import ExplicitRelationConv
from relvqa.nn.conv.gated import GatedRelationConv
from relvqa.nn.conv.implicit import ImplicitRelationConv
from relvqa.nn.copying import CopyHead, GraphTerms
from relvqa.nn.counter import Counter
from relvqa.nn.dropout import Dropout
from relvqa.nn.fusion.ban import BANFusion
from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.fusion.butd import BUTDFusion, TopDownAttention
from relvqa.nn.fusion.mcb import MCBFusion
from relvqa.nn.fusion.mfb import MFBFusion, MFHFusion
from relvqa.nn.fusion.mlb import MLBFusion
from relvqa.nn.fusion.mutan import MutanFusion
from relvqa.nn.grounding import PhraseGrounding, RelationGrounding
from relvqa.nn.linear import FC, MLP, ConditionedLinear, GatedTanh, Linear
from relvqa.nn.matching import MatchReader, match_words
from relvqa.nn.pooling import AttentionPool, GlimpseProjections, GuidedAttention, pool
from relvqa.nn.text.attention_lstm import AttentionLSTM
from relvqa.nn.text.question import PrefixEmbedding, QuestionEncoder, RareWordDropout, WordConvolutions, WordEmbedding
from relvqa.nn.text.recurrent import Recurrent, RecurrentStack
from relvqa.nn.text.terms import TermEmbedding, hash_terms
from relvqa.nn.word_grounding import WordGrounding
from relvqa.utils.packing import Segments

__all__ = [
    "FC",
    "MLP",
    "AlternatingCoAttention",
    "AnchorGeometry",
    "Attention",
    "AttentionLSTM",
    "AttentionPool",
    "BANFusion",
    "BUTDFusion",
    "BoxBias",
    "CompleteGraph",
    "ConditionedLinear",
    "ConvAdapter",
    "CopyHead",
    "Counter",
    "DenseCoAttention",
    "Dropout",
    "EdgeGraph",
    "Edges",
    "ExplicitRelationConv",
    "Fusion",
    "FusionInput",
    "GatedRelationConv",
    "GatedTanh",
    "GlimpseProjections",
    "GraphHeads",
    "GraphTerms",
    "GuidedAttention",
    "ImplicitRelationConv",
    "LabelledGraph",
    "Linear",
    "MCBFusion",
    "MFBFusion",
    "MFHFusion",
    "MLBFusion",
    "MatchReader",
    "MutanFusion",
    "ParallelCoAttention",
    "PhraseGrounding",
    "PhraseMatching",
    "PrefixEmbedding",
    "QuestionEncoder",
    "RareWordDropout",
    "Recurrent",
    "RecurrentStack",
    "RelationGrounding",
    "Segments",
    "TermEmbedding",
    "TopDownAttention",
    "WordConvolutions",
    "WordEmbedding",
    "WordGrounding",
    "attention",
    "hash_terms",
    "match_words",
    "pool",
]

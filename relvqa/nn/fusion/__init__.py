"""Fusions, which combine the regions and the question into one vector."""

from relvqa.nn.fusion.ban import BANFusion
from relvqa.nn.fusion.base import Fusion
from relvqa.nn.fusion.bilinear import CompactBilinear, FactorizedBilinear
from relvqa.nn.fusion.butd import BUTDFusion
from relvqa.nn.fusion.mcb import MCBFusion
from relvqa.nn.fusion.mfb import MFBFusion, MFHFusion
from relvqa.nn.fusion.mlb import MLBFusion
from relvqa.nn.fusion.mutan import MutanFusion, Tucker

FUSIONS: dict[str, type[Fusion]] = {
    "butd": BUTDFusion,
    "ban": BANFusion,
    "mutan": MutanFusion,
    "mlb": MLBFusion,
    "mcb": MCBFusion,
    "mfb": MFBFusion,
    "mfh": MFHFusion,
}

__all__ = ["FUSIONS", "CompactBilinear", "FactorizedBilinear", "Fusion", "Tucker"]

"""The models, one file for each paper, and their registry."""

from relvqa.models.base import AttentionStep, Matcher, Output, VQAModel
from relvqa.models.create import create_model
from relvqa.models.recipe import Recipe
from relvqa.models.registry import MODELS, list_models
from relvqa.models.sizes import Sizes

__all__ = ["MODELS", "AttentionStep", "Matcher", "Output", "Recipe", "Sizes", "VQAModel", "create_model", "list_models"]

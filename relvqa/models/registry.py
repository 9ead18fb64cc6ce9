"""The built-in models, and the resolution of a name and options into a model."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from relvqa.models.base import Sizes, VQAModel
from relvqa.models.dan import MatchingDAN, ReasoningDAN
from relvqa.models.dcn import DCN
from relvqa.models.dfaf import DFAF
from relvqa.models.differential import DiffDAN, DiffDCN
from relvqa.models.dual_mfa import DualMFA
from relvqa.models.fusion_only import BAN, BUTD, MLB, MUTAN
from relvqa.models.hiecoatt import HieCoAtt
from relvqa.models.mcan import MCAN, MCANLarge
from relvqa.models.mcb import MCB
from relvqa.models.mfb import MFB, MFH
from relvqa.models.mlan import MLAN
from relvqa.models.multigraph import Multigraph
from relvqa.models.oda import ODA
from relvqa.models.pythia import Pythia
from relvqa.models.question_only import QuestionOnly
from relvqa.models.regat import ReGAT
from relvqa.models.san import SAN
from relvqa.models.updown import UpDown
from relvqa.models.visual7w import Visual7W
from relvqa.models.where_to_look import WhereToLook
from relvqa.nn.fusion import FUSIONS, Fusion
from relvqa.plugins import find_class
from relvqa.utils.errors import InputError, require_choice
from relvqa.utils.options import get_default_options, resolve_options

MODELS: dict[str, type[VQAModel]] = {
    "regat": ReGAT,
    "multigraph": Multigraph,
    "mcan": MCAN,
    "mcan-large": MCANLarge,
    "dfaf": DFAF,
    "updown": UpDown,
    "pythia": Pythia,
    "butd": BUTD,
    "ban": BAN,
    "mutan": MUTAN,
    "mlb": MLB,
    "mcb": MCB,
    "mfb": MFB,
    "mfh": MFH,
    "san": SAN,
    "hiecoatt": HieCoAtt,
    "rdan": ReasoningDAN,
    "mdan": MatchingDAN,
    "dcn": DCN,
    "mlan": MLAN,
    "dual-mfa": DualMFA,
    "oda": ODA,
    "diff-dan": DiffDAN,
    "diff-dcn": DiffDCN,
    "where-to-look": WhereToLook,
    "visual7w": Visual7W,
    "question-only": QuestionOnly,
}


def list_models() -> list[str]:
    return list(MODELS)


@dataclass
class ModelSpec:
    """A model class with all its options resolved. Building it needs only the `Sizes`."""

    cls: type[VQAModel]
    graph: str
    options: dict[str, Any]
    fusion: str | None
    fusion_options: dict[str, Any]

    @classmethod
    def from_options(
        cls,
        name: str,
        size: str,
        graph: str | None,
        fusion: str | None,
        options: dict[str, Any],
        fusion_options: dict[str, Any],
        model: type[VQAModel] | None = None,
    ) -> Self:
        """`model` is the class to build, by default the one called `name`."""
        require_choice("size", size, ("small", "paper"))
        model = model or find_class(name, VQAModel, "model", MODELS)
        graph = graph or model.default_graph
        if graph != "none" and not model.takes_edges:
            graph_models = ", ".join(key for key, other in MODELS.items() if other.takes_edges)
            raise InputError(f"the model {name} reads no graph; --graph {graph} goes with {graph_models}")
        if model.default_fusion is None and (fusion or fusion_options):
            raise InputError(f"the model {name} has no fusion to choose; --fusion goes with regat")
        fusion = fusion or model.default_fusion
        options = _get_model_options(name, model, size, options, {"graph": graph, "fusion": fusion})
        fusion_options = _get_fusion_options(fusion, model, size, fusion_options) if fusion else {}
        return cls(model, graph, options, fusion, fusion_options)

    def require_no_word_options(self, name: str, size: str) -> None:
        """Refuse the options that have no effect with a text encoder, unless they are at their defaults."""
        for option in self.cls.word_switches:
            defaults = self.from_options(name, size, self.graph, self.fusion, {}, {}).options
            if option in self.options and self.options[option] != defaults.get(option):
                raise InputError(f"the model {name}'s option {option} does nothing under a text encoder")

    def build_model(self, sizes: Sizes) -> VQAModel:
        arguments: list[Any] = [sizes]
        if self.fusion is not None:
            fusion: Any = find_class(self.fusion, Fusion, "fusion", FUSIONS)
            arguments.append(partial(fusion, **self.fusion_options))
        try:
            model = self.cls(*arguments, **self.options)
        except (ValueError, ZeroDivisionError) as error:
            raise InputError(f"{self.cls.__name__} cannot be built with these options: {error}") from error
        model.sizes = sizes
        return model


def _get_model_options(
    name: str, model: type[VQAModel], size: str, user_options: dict[str, Any], parts: dict[str, str | None]
) -> dict[str, Any]:
    """Resolve every option that has an effect. `parts` names the graph and the fusion."""
    preset = model.paper | (model.small if size == "small" else {})
    defaults = get_default_options(model) | preset
    built_in = name in MODELS
    options = resolve_options(model, (defaults if built_in else preset) | user_options, f"the model {name}")
    settings = defaults | options | parts
    for option, setting in model.find_unused_options(settings).items():
        if option in options and options.pop(option) != defaults.get(option):
            raise InputError(f"the model {name}'s option {option} does nothing when {setting} is {settings[setting]}")
    if built_in:
        _require_valid_sizes(name, options)
    return options


def _require_valid_sizes(name: str, options: dict[str, Any]) -> None:
    for option, value in options.items():
        if type(value) is int and value < 1:
            raise InputError(f"the model {name}'s option {option} must be at least 1, got {value}")
    if options.get("channels", 0) % options.get("heads", 1):
        raise InputError(f"the model {name}: {options['heads']} heads do not divide {options['channels']} channels")


def _get_fusion_options(name: str, model: type[VQAModel], size: str, user_options: dict[str, Any]) -> dict[str, Any]:
    fusion = find_class(name, Fusion, "fusion", FUSIONS)
    preset = dict(fusion.paper)
    if size == "small":
        preset |= fusion.small
    elif name == model.default_fusion:
        preset |= model.fusion_defaults
    return resolve_options(fusion, preset | user_options, f"the fusion {name}")

"""Reading a checkpoint of OpenVQA's MCAN, and mapping its `state_dict` to that of `relvqa.models.mcan`."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from relvqa.models import VQAModel
from relvqa.utils.errors import InputError, format_list, wrap_read_errors

_UNKNOWN_ROW = 1
SPECIAL_TOKEN_COUNT = 3  # OpenVQA's embedding starts with PAD, UNK and CLS, of which only UNK is imported


class OpenVQACheckpoint:
    """A checkpoint of OpenVQA's trainer, or a bare `state_dict`. It is loaded with `weights_only`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path):
            try:
                content = torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                raise InputError(f"{path}: is damaged, or holds more than tensors and so could run code") from error
        state = content.get("state_dict", content) if isinstance(content, dict) else None
        if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
            raise InputError(f"{path}: holds no `state_dict` of tensors, as a checkpoint of OpenVQA does")
        self.tensors: dict[str, Tensor] = {str(name).removeprefix("module."): tensor for name, tensor in state.items()}

        self.word_count, word_channels = self._get_shape("embedding.weight")
        hidden, channels = self._get_shape("backbone.dec_list.0.ffn.mlp.fc.linear.weight")
        self.region_channels = self._get_shape("adapter.frcn_linear.weight")[1]
        self.answer_count = self._get_shape("proj.weight")[0]
        if "adapter.bbox_linear.weight" in self.tensors:
            raise InputError(f"{path}: was trained with USE_BBOX_FEAT, whose box features are not supported")
        self.options = {
            "channels": channels,
            "layers": len({name.split(".")[2] for name in self.tensors if name.startswith("backbone.dec_list.")}),
            "expansion": max(1, hidden // channels),
            "pool_channels": self._get_shape("attflat_img.mlp.fc.linear.weight")[0],
            "word_channels": word_channels,
        }

    def _get_shape(self, name: str) -> torch.Size:
        if name not in self.tensors or self.tensors[name].dim() != 2 or not self.tensors[name].numel():
            raise InputError(f"{self.path}: is not a checkpoint of OpenVQA's MCAN for VQA: it has no matrix {name}")
        return self.tensors[name].shape

    def load_into(self, model: VQAModel) -> None:
        """`model` is an MCAN built with `self.options`. Its vocabulary may be a prefix of the checkpoint's."""
        names = _map_tensor_names(self.options["layers"])
        if missing := [name for name in names if name not in self.tensors]:
            raise InputError(f"{self.path}: lacks weights that MCAN needs: {format_list(missing)}")
        if extra := [name for name in self.tensors if name not in names]:
            raise InputError(f"{self.path}: has unexpected weights: {format_list(extra)}")

        expected = model.state_dict()
        state = {}
        for source, target in names.items():
            tensor = self.tensors[source].float()
            if source == "embedding.weight":
                tensor = torch.cat([tensor[[_UNKNOWN_ROW]], tensor[SPECIAL_TOKEN_COUNT:]])[: len(expected[target])]
            if tensor.shape != expected[target].shape:
                shapes = f"{list(tensor.shape)}, expected {list(expected[target].shape)}"
                raise InputError(f"{self.path}: {source} has shape {shapes}")
            if not tensor.isfinite().all():
                raise InputError(f"{self.path}: {source} holds values that are not finite")
            if source.endswith(".a_2"):  # OpenVQA's LayerNorm uses the unbiased standard deviation, unlike torch's
                tensor = tensor * (1 - 1 / len(tensor)) ** 0.5
            state[target] = tensor
        model.load_state_dict(state)


def _map_tensor_names(layer_count: int) -> dict[str, str]:
    """Map each `state_dict` key of OpenVQA's MCAN to the key of relvqa's."""
    modules = {"adapter.frcn_linear": "region.features", "proj_norm": "norm", "proj": "classifier"}
    encoder_sublayers = {"mhatt": "self_attention"}
    decoder_sublayers = {"mhatt1": "self_attention", "mhatt2": "guided"}
    for depth in range(layer_count):
        modules |= _map_unit(f"backbone.enc_list.{depth}", f"word_units.{depth}", encoder_sublayers)
        modules |= _map_unit(f"backbone.dec_list.{depth}", f"region_units.{depth}", decoder_sublayers)
    for source, target in (("attflat_lang", "word"), ("attflat_img", "region")):
        modules |= _map_mlp(f"{source}.mlp", f"{target}_pool.score")
        modules[f"{source}.linear_merge"] = f"{target}_out"

    names = {"embedding.weight": "encoder.embedding.tables.0.weight"}
    for name in ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"):
        names[f"lstm.{name}"] = f"encoder.recurrent.rnn.{name}"
    for source, target in modules.items():
        weight, bias = ("a_2", "b_2") if target.endswith("norm") else ("weight", "bias")
        names |= {f"{source}.{weight}": f"{target}.weight", f"{source}.{bias}": f"{target}.bias"}
    return names


def _map_unit(source: str, target: str, sublayers: dict[str, str]) -> dict[str, str]:
    """Map the modules of one attention unit. OpenVQA numbers its norms from 1, in the order of the sublayers."""
    modules = _map_mlp(f"{source}.ffn.mlp", f"{target}.feed_forward")
    for position, (attention, sublayer) in enumerate(sublayers.items(), 1):
        for suffix, projection in (("q", "query"), ("k", "key"), ("v", "value"), ("merge", "out")):
            modules[f"{source}.{attention}.linear_{suffix}"] = f"{target}.{sublayer}.{projection}"
        modules[f"{source}.norm{position}"] = f"{target}.{sublayer}.residual.norm"
    return modules | {f"{source}.norm{len(sublayers) + 1}": f"{target}.residual.norm"}


def _map_mlp(source: str, target: str) -> dict[str, str]:
    return {f"{source}.fc.linear": f"{target}.0", f"{source}.linear": f"{target}.3"}

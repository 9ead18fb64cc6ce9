"""Pretrained backbones, which compute a feature map of the whole photo."""

import math

import numpy as np
import torch
from torch import Tensor

from relvqa.utils.boxes import average_in_boxes, cell_area_fractions
from relvqa.utils.errors import InputError
from relvqa.vision.pretrained import PretrainedNetwork, build_text_columns, create_test_image

_MAX_PREFIX_TOKENS = 9  # a class token and 8 registers


class Backbone(PretrainedNetwork):
    """A vision transformer or a convolutional network. `size` is the side of its square input, in pixels."""

    def __init__(self, name: str, device: torch.device, size: int, revision: str | None = None) -> None:
        super().__init__(name, "AutoModel", device, revision)
        self.size = size
        self._timm_model = getattr(self.model, "timm_model", None)
        patch_size = getattr(getattr(self._timm_model, "patch_embed", self.model.config), "patch_size", None)
        self.patch_size = patch_size[0] if isinstance(patch_size, tuple | list) else patch_size
        self._configure_model()

    def _configure_model(self) -> None:
        """A hook for subclasses, called after the model is loaded."""

    def __call__(self, photos: list[np.ndarray]) -> Tensor:
        """Return the feature maps [photos, side, side, C]."""
        pixels = self.preprocess_photos(photos)
        with self.time_inference():
            states = self._compute_states(pixels)
        if states.dim() == 4:
            is_channels_last = getattr(self._timm_model, "output_fmt", None) == "NHWC"
            return states if is_channels_last or states.shape[2] != states.shape[3] else states.permute(0, 2, 3, 1)
        # Class and register tokens precede the patches. A hierarchical transformer has merged its patches.
        token_count = states.shape[1]
        side = min(math.isqrt(token_count), max(1, self.size // (self.patch_size or 1)))
        if states.dim() != 3 or token_count - side**2 > _MAX_PREFIX_TOKENS:
            raise InputError(f"{self.name}: is not supported: its {token_count} tokens do not form a grid of patches")
        return states[:, -(side**2) :].unflatten(1, (side, side))

    def _compute_states(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=pixels).last_hidden_state

    @torch.inference_mode()
    def validate_feature_map(self) -> None:
        """Raise `InputError` if the feature map is nondeterministic, or covers only part of the photo."""
        images = [create_test_image(self.size)]
        feature_map = self(images)
        if not torch.allclose(feature_map, self(images), atol=1e-3, rtol=1e-3):
            raise InputError(f"{self.name}: is not supported: two calls on one photo return different features")
        self.seconds = 0.0
        if self.patch_size and self.size != getattr(self.model.config, "image_size", None):
            side = feature_map.shape[1]
            merge_count = round(math.log2(self.size // self.patch_size / side))
            stride = self.patch_size * 2**merge_count
            if side * stride < self.size:
                raise InputError(
                    f"--backbone-size must be a multiple of {stride}, the stride of {self.name}, got {self.size}"
                )

    def pool_boxes(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        """Shapes: feature_map [side, side, C], boxes [K, 4] from 0 to 1 -> [K, C]"""
        return average_in_boxes(feature_map.unsqueeze(0), boxes.new_zeros(len(boxes)).long(), boxes)

    def embed_boxes(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        """Return the columns of `boxes` in the backbone's text space: [K, 0] if there is none."""
        return feature_map.new_zeros(len(boxes), 0)


class MaeBackbone(Backbone):
    """ViT-MAE, without the masking and shuffling of patches that it applies even in eval mode."""

    def _configure_model(self) -> None:
        self.model.config.mask_ratio = 0.0
        self.extra_steps.append("unmasked")

    def _compute_states(self, pixels: Tensor) -> Tensor:
        patch_count = (self.size // self.model.config.patch_size) ** 2
        noise = torch.arange(patch_count, device=self.device).expand(len(pixels), -1)  # the sort key of each patch
        is_resized = self.size != self.model.config.image_size
        return self.model(pixel_values=pixels, noise=noise, interpolate_pos_encoding=is_resized).last_hidden_state


class ClipBackbone(Backbone):
    """The vision tower of a contrastive image-text model."""

    def _configure_model(self) -> None:
        self.require_whole_patches("--backbone-size", self.size)
        del self.model.text_model
        self.tower = self.model.vision_model
        self.prefer_bf16(self.tower)
        self.tower.post_layernorm.float()

    def validate_feature_map(self) -> None:
        """The architecture is known, and `require_whole_patches` has checked the size."""

    def _encode_patches(self, pixels: Tensor, first_norm: torch.nn.Module) -> Tensor:
        is_resized = self.size != self.model.config.vision_config.image_size
        tokens = first_norm(self.tower.embeddings(pixels, interpolate_pos_encoding=is_resized))
        return self.tower.post_layernorm(self.tower.encoder(inputs_embeds=tokens).last_hidden_state.float())

    def _compute_states(self, pixels: Tensor) -> Tensor:
        return self._encode_patches(pixels, self.tower.pre_layrnorm)  # sic


class SiglipBackbone(ClipBackbone):
    """SigLIP embeds a photo by attention pooling over its patches. Pooling over those in a box embeds the box."""

    def _configure_model(self) -> None:
        super()._configure_model()
        self.text_channels = self.model.config.vision_config.hidden_size
        self.tower.head.float()

    def _compute_states(self, pixels: Tensor) -> Tensor:
        return self._encode_patches(pixels, torch.nn.Identity())

    def embed_boxes(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        """Return [K, C + 2]. A patch's attention is weighted by its overlap with the box."""
        head = self.tower.head
        patches = feature_map.flatten(0, 1)
        probes = head.probe[0].expand(len(boxes), -1)
        bias = cell_area_fractions(boxes, len(feature_map)).log()
        with self.time_inference():
            pooled = head.attention(probes, patches, patches, attn_mask=bias, need_weights=False)[0]
            pooled = pooled + head.mlp(head.layernorm(pooled))
        scale = self.model.logit_scale.exp().expand(len(boxes), 1)
        return build_text_columns(pooled, self.model.logit_bias / scale, scale)

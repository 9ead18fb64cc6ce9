"""Pretrained object detectors, which predict a photo's boxes and class names."""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from relvqa.data.text_side import TextSpace
from relvqa.graphs.base import WHOLE_PHOTO
from relvqa.utils.files import hash_values
from relvqa.vision.nouns import NOUN_PROMPT, NOUNS
from relvqa.vision.pretrained import PretrainedNetwork, build_text_columns, wrap_load_errors
from relvqa.vision.text import embed_texts

_STRIDE = 32  # inputs are rounded to it, so that photos share shapes and no batch is padded
_NMS_IOU = 0.5
_NOMINAL_PIXELS = 1000  # the image side at which NMS is computed


class Detections(NamedTuple):
    """Region 0 is the whole photo. The detections follow, by decreasing score."""

    boxes: Tensor  # [K, 4] from 0 to 1
    names: list[str]
    features: Tensor  # [K, C]; C is 0 unless the detector has a text space

    def flip_horizontally(self) -> "Detections":
        left, top, right, bottom = self.boxes.unbind(1)
        return self._replace(boxes=torch.stack([1 - right, top, 1 - left, bottom], dim=1))


def _prepend_whole_photo(boxes: Tensor) -> Tensor:
    return torch.cat([boxes.new_tensor([[0, 0, 1, 1]]), boxes])


def get_square_size(processor: Any) -> int | None:
    """Return the side of the square to which `processor` resizes, as RT-DETR's does, or None if it does not."""
    size = getattr(processor, "size", None) or {}
    return size.get("height") if size.get("height") == size.get("width") else None


class FixedClassDetector(PretrainedNetwork):
    """A closed-vocabulary detector, such as DETR. `size` is the shorter side of its input, in pixels."""

    def __init__(self, name: str, device: torch.device, size: int, revision: str | None = None) -> None:
        super().__init__(name, "AutoModelForObjectDetection", device, revision)
        self.size = size
        self.fingerprint = self.hashes
        self.is_square = get_square_size(self.processor) is not None
        if self.is_square:
            self.extra_steps.append("square")

    def resize_photo(self, photo: Image, full_size: tuple[int, int]) -> Image:
        if self.is_square:
            full_size = 1, 1
        scale = min(self.size / min(full_size), self.size * 5 / 3 / max(full_size))
        width, height = (max(1, round(length * scale / _STRIDE)) * _STRIDE for length in full_size)
        return photo.resize((width, height), Resampling.BILINEAR)

    def __call__(self, photos: list[np.ndarray], threshold: float, max_count: int) -> list[Detections]:
        """Return the whole photo and at most `max_count` detections, for each of `photos`."""
        pixels = self.preprocess_photos(photos)
        with self.time_inference():
            output = self.model(pixel_values=pixels)
        results = self.processor.post_process_object_detection(
            output, threshold=threshold, target_sizes=[(1, 1)] * len(photos)
        )
        detections = []
        for result in results:
            indices = result["scores"].argsort(descending=True, stable=True)[:max_count]
            boxes = _prepend_whole_photo(result["boxes"][indices].clamp(0, 1))
            names = [self.model.config.id2label[label] for label in result["labels"][indices].tolist()]
            detections.append(Detections(boxes, [WHOLE_PHOTO, *names], boxes.new_zeros(len(boxes), 0)))
        return detections


class OpenVocabularyDetector(PretrainedNetwork):
    """OWL-ViT or OWLv2, which predicts a box and a text-aligned embedding for each patch of a square input of `size`.

    A box gets the score and the name of its best-matching entry of `NOUNS`.
    """

    def __init__(self, name: str, device: torch.device, size: int, revision: str | None = None) -> None:
        with wrap_load_errors(name, "a detector"):
            import_module("torchvision.ops")  # reports a missing `vision` extra before any photo is read
        super().__init__(name, "AutoModelForZeroShotObjectDetection", device, revision)
        self.require_whole_patches("--detector-size", size)
        self.size = size
        self.fingerprint = [*self.hashes, hash_values(NOUN_PROMPT, NOUNS)]  # the nouns select the boxes
        self.text_channels = self.model.config.text_config.hidden_size
        self.space = TextSpace(name, hash_values(self.hashes), 0, self.text_channels, revision)
        self.nouns = embed_texts(self.space, NOUNS, NOUN_PROMPT).to(device)
        towers = getattr(self.model, self.model.config.model_type)
        del towers.text_model
        self.prefer_bf16(towers.vision_model, self.model.layer_norm)

    def _is_plain_normalization(self) -> bool:
        """Always true for OWL models. It cannot be measured: OWLv2's processor fails with `do_resize=False`."""
        return True

    def resize_photo(self, photo: Image, full_size: tuple[int, int]) -> Image:
        """OWL-ViT was trained on photos stretched to a square, and OWLv2 on photos padded to one."""
        shape = (1, 1) if self.model.config.model_type == "owlvit" else full_size
        width, height = (max(1, round(self.size * length / max(shape))) for length in shape)
        return photo.resize((width, height), Resampling.BICUBIC)

    def __call__(self, photos: list[np.ndarray], threshold: float, max_count: int) -> list[Detections]:
        proposals = zip(*self._propose_boxes(photos), strict=True)
        return [self._select_boxes(boxes, columns, threshold, max_count) for boxes, columns in proposals]

    def _propose_boxes(self, photos: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Return boxes [photos, patches, 4] in [0, 1], and their text columns [photos, patches, C + 2]."""
        height, width, _ = photos[0].shape
        padding = (0, self.size - height), (0, self.size - width), (0, 0)
        pixels = self.preprocess_photos([np.pad(photo, padding) for photo in photos])
        is_resized = self.size != self.model.config.vision_config.image_size
        head = self.model.class_head
        with self.time_inference():
            maps = self.model.image_embedder(pixels, interpolate_pos_encoding=is_resized)[0].float()
            patches = maps.flatten(1, 2)
            centers, extents = self.model.box_predictor(patches, maps, is_resized).split(2, dim=-1)
            scale = head.elu(head.logit_scale(patches)) + 1
            columns = build_text_columns(head.dense0(patches), head.logit_shift(patches), scale)
        boxes = torch.cat([centers - extents / 2, centers + extents / 2], dim=-1)
        unpadding = boxes.new_tensor([self.size / width, self.size / height]).repeat(2)
        return (boxes * unpadding).clamp(0, 1), columns

    def _select_boxes(self, boxes: Tensor, columns: Tensor, threshold: float, max_count: int) -> Detections:
        logits, nouns = self.space.logits(columns, self.nouns).max(dim=1)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
        scores = logits.sigmoid().where(areas > 0, 0)  # a box without area lies in the padding
        indices = suppress_duplicates(boxes * _NOMINAL_PIXELS, scores, threshold, max_count)
        names = [NOUNS[noun] for noun in nouns[indices].tolist()]
        largest = int(areas.argmax())  # its embedding substitutes for that of the whole photo
        return Detections(_prepend_whole_photo(boxes[indices]), [WHOLE_PHOTO, *names], columns[[largest, *indices]])


def suppress_duplicates(boxes: Tensor, scores: Tensor, threshold: float, max_count: int) -> list[int]:
    """Return the indices of at most `max_count` boxes, in pixels, that score above `threshold` and survive NMS."""
    from torchvision.ops import nms

    inclusive_boxes = boxes.cpu() + torch.tensor([0, 0, 1, 1])  # a box covers x2 - x1 + 1 pixels, as in `box_iou`
    indices = nms(inclusive_boxes, scores.cpu(), _NMS_IOU)
    return indices[scores.cpu()[indices] > threshold][:max_count].tolist()

"""Loading and running networks from Hugging Face or a directory, without remote code or pickled weights."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relvqa.utils.devices import has_bf16
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats

_WEIGHT_FILES = "model.safetensors", "model.safetensors.index.json"
_CONVERSION_BOT = "SFconvertbot"  # Hugging Face's account, which adds safetensors weights in pull requests
_UNUSED_WEIGHTS = "pooler", "mask_token"  # many checkpoints lack them, and no feature depends on them


def require_model_directory(name: str, flag: str | None = None) -> None:
    """Raise `InputError` if `name` is an absolute path that does not exist. `flag` is the option that sets `name`."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        hint = f"pass its new path as {flag}, or move it back" if flag else "move it back"
        raise InputError(f"{name}: no such model directory; if it has moved, {hint}")


@contextmanager
def wrap_load_errors(name: str, description: str) -> Iterator[Any]:
    """Yield the transformers package, and re-raise any failure as an `InputError` about the model `name`."""
    require_model_directory(name)
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        yield transformers
    except InputError:
        raise
    except ImportError as error:
        hint = "install the vision extra, with `pip install '.[vision]'` in relvqa's directory"
        raise InputError(f"{name} needs more packages: {hint} ({_summarize_error(error)})") from error
    except Exception as error:  # the hub client, safetensors and each model class have their own exception types
        message = f"{name}: cannot be loaded as {description}, from a directory or Hugging Face"
        raise InputError(f"{message}: {_summarize_error(error)}") from error


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download_file(name: str, filename: str, revision: str | None) -> Path:
    """Return the file's path in the hub cache, whose parent directory is named after the commit hash."""
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision))


def _list_revisions(name: str) -> Iterator[str]:
    """Yield the revisions in which transformers looks for safetensors weights, in its order."""
    import huggingface_hub

    yield "main"
    for discussion in huggingface_hub.get_repo_discussions(
        name, author=_CONVERSION_BOT, discussion_type="pull_request", discussion_status="open"
    ):
        yield f"refs/pr/{discussion.num}"


def resolve_revision(name: str, recorded_revision: str | None = None) -> str | None:
    """Return the hash of the commit from which to load all files of a model, or None for a local directory.

    If `recorded_revision` is neither cached nor available, the latest commit is returned.
    Callers verify the weights' hash.
    """
    if Path(name).is_dir():
        return None
    with wrap_load_errors(name, "a model"):
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError

        if recorded_revision is not None:
            with suppress(RevisionNotFoundError, EntryNotFoundError):
                return _download_file(name, "config.json", recorded_revision).parent.name
        for revision in _list_revisions(name):
            commit = huggingface_hub.resolve_revision(name, revision=revision).resolved
            for filename in _WEIGHT_FILES:
                with suppress(EntryNotFoundError):
                    _download_file(name, filename, commit)
                    return commit
    raise InputError(f"{name}: has no safetensors weights, and pickled weights are never loaded")


def load_part(name: str, loader: str, revision: str | None = None, **options: Any) -> Any:
    """Load a model's config, tokenizer, processor or weights with the transformers class named `loader`."""
    with wrap_load_errors(name, loader) as transformers:
        loader_class = getattr(transformers, loader)
        return loader_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def load_checkpoint(name: str, loader: str, revision: str | None) -> tuple[Any, dict[str, Tensor]]:
    """Return the model in float32, and by name its parameters that the checkpoint lacks."""
    model, info = load_part(name, loader, revision, use_safetensors=True, dtype=torch.float32, output_loading_info=True)
    return model, {key: weight for key, weight in model.named_parameters() if key in info["missing_keys"]}


def load_model(name: str, loader: str, revision: str | None) -> Any:
    """Raise `InputError` if the checkpoint would leave a used parameter randomly initialized."""
    model, missing = load_checkpoint(name, loader, revision)
    if missing_keys := [key for key in missing if not any(part in key for part in _UNUSED_WEIGHTS)]:
        raise InputError(f"{name}: cannot be loaded as {loader}: it lacks the weights {format_list(missing_keys)}")
    return model.eval()


def read_model_type(name: str, revision: str | None = None) -> str:
    return load_part(name, "AutoConfig", revision).model_type


def hash_weight_files(name: str, revision: str | None) -> list[str]:
    """Return the SHA-256 of each safetensors file of a loaded model. `revision` is from `resolve_revision`."""
    directory = Path(name) if revision is None else _download_file(name, "config.json", revision).parent
    if not (paths := sorted(directory.glob("*.safetensors"))):
        raise InputError(f"{name}: {directory} contains no safetensors file")
    return [_hash_weight_file(path) for path in paths]


def _hash_weight_file(path: Path) -> str:
    """The digest is cached, since hashing takes longer than loading the model."""

    def write_digest(target: Path) -> None:
        with path.open("rb") as file:
            target.write_text(hashlib.file_digest(file, "sha256").hexdigest())

    return get_or_build_cache_entry("weights.sha256", hash_file_stats([path]), write_digest).read_text()


def create_test_image(side: int) -> np.ndarray:
    """Return deterministic uint8 noise of shape [side, side, 3]."""
    return np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)


class PretrainedNetwork:
    """A pretrained network that takes photos.

    Callers resize the photos, because a processor's crop would invalidate the boxes. All other preprocessing is the
    processor's. Where that is only a normalization by mean and standard deviation, it runs on `device`.

    Args:
        name: A Hugging Face name, or a directory.
        loader: The name of the transformers class that loads the model.
        device: The device on which the model runs.
        revision: The result of `resolve_revision`.
    """

    text_channels = 0  # the dimension of its text space; 0 if it has none

    def __init__(self, name: str, loader: str, device: torch.device, revision: str | None) -> None:
        self.name = name
        self.device = device
        self.revision = revision
        self.model = load_model(name, loader, revision).to(device)
        self.processor = load_part(name, "AutoImageProcessor", revision)
        self.hashes = hash_weight_files(name, revision)
        self.dtype = torch.float32
        self.seconds = 0.0  # spent within `time_inference`
        self._calls_processor = not self._is_plain_normalization()
        # Preprocessing beyond resizing and normalizing. Stores record it, to keep incompatible features apart.
        self.extra_steps = ["processor"] if self._calls_processor else []

    def prefer_bf16(self, *first_layers: nn.Module) -> None:
        """Convert `first_layers` to bf16 if the device supports it. Later layers stay in float32."""
        if has_bf16(self.device):
            self.dtype = torch.bfloat16
            for module in first_layers:
                module.to(self.dtype)

    def preprocess_photos(self, photos: list[np.ndarray]) -> Tensor:
        """Shapes: photos, each [height, width, 3] -> [photos, 3, height, width]"""
        pixels = self._run_processor(photos) if self._calls_processor else self._normalize_pixels(photos)
        return pixels.to(self.device, self.dtype)

    def _normalize_pixels(self, photos: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.stack(photos)).to(self.device).permute(0, 3, 1, 2) / 255
        if getattr(self.processor, "do_normalize", False):
            mean = pixels.new_tensor(self.processor.image_mean).view(-1, 1, 1)
            deviation = pixels.new_tensor(self.processor.image_std).view(-1, 1, 1)
            pixels = (pixels - mean) / deviation
        return pixels

    def _run_processor(self, photos: list[np.ndarray]) -> Tensor:
        """Apply the processor without its resizing, cropping and padding."""
        if self.model.config.model_type == "timm_wrapper":  # its processor takes no options, and ends with Normalize
            pixels = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
            return self.processor.val_transforms.transforms[-1](pixels)
        options = {key: False for key in ("do_resize", "do_center_crop", "do_pad") if hasattr(self.processor, key)}
        images = [np.ascontiguousarray(photo) for photo in photos]
        inputs = self.processor(images, input_data_format="channels_last", return_tensors="pt", **options)
        return inputs["pixel_values"]

    def _is_plain_normalization(self) -> bool:
        """Return whether `_normalize_pixels` equals the processor. Raise if the processor does not return images."""
        images = [create_test_image(64)]
        problem = (
            f"{self.name}: {self.model.config.model_type} models are not supported: "
            f"{type(self.processor).__name__} does not return pixel_values of shape [batch, 3, height, width]"
        )
        try:
            expected = self._run_processor(images)
        except Exception as error:
            raise InputError(f"{problem} ({_summarize_error(error)})") from error
        if expected.shape != (1, 3, 64, 64):
            raise InputError(problem)
        return torch.allclose(self._normalize_pixels(images).cpu(), expected.float(), atol=1e-4)

    @contextmanager
    def time_inference(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (ValueError, TypeError, AttributeError, AssertionError, RuntimeError) as error:
            raise InputError(f"{self.name}: failed on the resized photos: {_summarize_error(error)}") from error
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - start

    def require_whole_patches(self, flag: str, side: int) -> None:
        """A transformer ignores the pixels beyond its last whole patch, which would shift every box."""
        patch = self.model.config.vision_config.patch_size
        if side < patch or (side % patch and side != self.model.config.vision_config.image_size):
            raise InputError(f"{flag} must be a multiple of {patch}, the patch size of {self.name}, got {side}")


def build_text_columns(embeddings: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Return the feature columns of a `TextSpace`, for a model whose logit is (cosine + shift) * scale.

    Shapes: embeddings [..., C], shift and scale [..., 1] -> [..., C + 2]
    """
    gain = embeddings.shape[-1] ** 0.5  # gives a unit vector a root mean square of 1
    return torch.cat([nn.functional.normalize(embeddings, dim=-1) * gain, shift * gain, scale / gain], dim=-1)

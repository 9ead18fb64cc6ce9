"""Choosing the device and the precision, and finding the memory limit."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath

import psutil
import torch

from relvqa.config import Device, Precision
from relvqa.utils.errors import InputError

PRECISION_NAMES = {"32": "float32", "bf16": "bf16", "16": "float16"}
_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_MAPPED_ROUNDING = 2**28  # bytes; small differences between runs then do not change the memory plan

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # parameters of glibc's mallopt
_RETAIN_FREED_MEMORY = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 0}
_DEFAULT_MALLOC = {
    _TRIM_THRESHOLD: 2**26,
    _MMAP_THRESHOLD: 2**25,
    _MMAP_MAX: 2**16,
}  # where glibc settles


def choose_device(device: Device = "auto") -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch sees no GPU")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Whether `device` has bf16 instructions. Emulated bf16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def choose_precision(precision: Precision, device: torch.device, wide: bool = True) -> Precision:
    """Resolve "auto". On a CPU, bf16 is used only for a `wide` model, where the faster matmuls outweigh the casts."""
    if precision == "16" and device.type != "cuda":
        raise InputError("--precision 16 needs a GPU; on a CPU choose 32 or bf16")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if has_bf16(device) else "16"
    return "bf16" if wide and has_bf16(device) else "32"


def get_supported_precision(recorded: Precision, device: torch.device) -> Precision:
    """The `recorded` precision, or float32 if `device` does not support it."""
    available = {"bf16": has_bf16(device), "16": device.type == "cuda"}
    return recorded if available.get(recorded) else "32"


def get_dtype(precision: Precision) -> torch.dtype:
    return _DTYPES[precision]


def create_autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    dtype = get_dtype(choose_precision(precision, device))
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def read_cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits, in bytes, of this process's cgroup and of its ancestors. `root` holds `proc` and `sys`."""
    membership = root / "proc/self/cgroup"
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, filename = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, filename = root / "sys/fs/cgroup" / controllers, "memory.limit_in_bytes"
        else:
            continue
        cgroup = PurePosixPath(name.lstrip("/"))
        # A container may mount its own cgroup as the root, so only some of these files exist.
        paths = [mount / directory / filename for directory in (cgroup, *cgroup.parents)]
        values = [path.read_text().strip() for path in paths if path.exists()]
        limits += [int(value) for value in values if value != "max"]
    return limits


def get_free_bytes(device: torch.device) -> int:
    """On a CPU this is the process's limit, which unlike the free memory is the same at every run."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [psutil.virtual_memory().total, *read_cgroup_limits()]
    process = psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        # `ulimit -v` also counts libraries and mapped files: gigabytes for a CUDA build of torch.
        usage = process.memory_info()
        mapped_bytes = math.ceil((usage.vms - usage.data) / _MAPPED_ROUNDING) * _MAPPED_ROUNDING
        limits.append(max(address_limit - mapped_bytes, _MAPPED_ROUNDING))
    return min(limits)


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextmanager
def enable_fast_settings() -> Iterator[None]:
    """Process-wide settings that make steps faster. They are restored afterwards.

    glibc would return freed tensors to the system, only to fault them in again at the next step. On a GPU,
    float32 products use TF32.
    """
    matmul = torch.backends.cuda.matmul
    # Set `allow_tf32`, which `torch.compile` reads. A user's choice of `fp32_precision` is left unchanged.
    use_tf32 = torch.cuda.is_available() and matmul.fp32_precision == "none"
    if use_tf32:
        matmul.allow_tf32 = True
    _set_allocator(_RETAIN_FREED_MEMORY)
    try:
        yield
    finally:
        _set_allocator(_DEFAULT_MALLOC)
        if use_tf32:
            matmul.allow_tf32 = False
            matmul.fp32_precision = "none"


def _set_allocator(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)

"""Compiling the shim against the installed torch. Nothing here imports torch, as the shim must be loaded first."""

import hashlib
import os
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_name("shim.cpp")
_BUILT = _SOURCE.parents[2] / "build"


def build_shim():
    """The path of the library, which is built on first use. It needs Linux and a C++ compiler."""
    torch = Path(find_spec("torch").origin).parent
    digest = hashlib.sha256(f"{torch} {version('torch')} {_SOURCE.read_text()}".encode()).hexdigest()
    library = _BUILT / f"simulated-cuda-{digest[:12]}.so"
    if not library.exists():
        _BUILT.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        against_torch = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", _SOURCE, *against_torch, "-o", unfinished], check=True)
        unfinished.replace(library)
    return library

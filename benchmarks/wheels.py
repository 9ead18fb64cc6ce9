"""The package's small dependencies as wheels, for a machine that has PyTorch's usual company but no network.

python benchmarks/wheels.py download DIRECTORY [--python-version 3.12] [--machine x86_64]
python benchmarks/wheels.py install DIRECTORY TARGET
"""

import argparse
import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.requirements import Requirement

# The machine must have these. pytorch-lightning supplies lightning-fabric's module too.
_LARGE = {"torch", "torch-geometric", "lightning-fabric", "numpy", "scipy", "h5py", "matplotlib", "pillow"}
_GLIBC_VERSIONS = range(17, 29)  # pip takes only the wheels that are tagged with one of these exactly


def small_requirements() -> list[Requirement]:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    return [requirement for requirement in requirements if requirement.name not in _LARGE]


def is_met(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False


def run_pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def download_wheels(directory: str, python_version: str, machine: str) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_VERSIONS)]
    platforms = [f"--platform={tag}_{machine}" for tag in tags]
    for_target = "--only-binary=:all:", f"--python-version={python_version}", *platforms
    run_pip("download", "--dest", directory, *for_target, *small_requirements())


def install_wheels(directory: str, target: str) -> None:
    """Into `target`, and only what this Python lacks."""
    if missing := [requirement for requirement in small_requirements() if not is_met(requirement)]:
        run_pip("install", "--no-index", "--no-cache-dir", "--find-links", directory, "--target", target, *missing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(required=True)
    downloading = actions.add_parser("download")
    downloading.add_argument("folder")
    downloading.add_argument("--python-version", default="3.12")
    downloading.add_argument("--machine", default="x86_64")
    downloading.set_defaults(action=download_wheels)
    installing = actions.add_parser("install")
    installing.add_argument("folder")
    installing.add_argument("target")
    installing.set_defaults(action=install_wheels)
    options = vars(parser.parse_args())
    options.pop("action")(**options)

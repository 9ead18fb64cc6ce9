"""Extraction and asking, with the real pretrained models.

python benchmarks/photos.py extract DIRECTORY [--photos 16]    # each pair of networks, on the same photos
python benchmarks/photos.py ask DIRECTORY                      # photos, with questions about them
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from speed import run_command
from timing import print_row

import relvqa
from relvqa.data.store import open_store
from relvqa.vision.photo_index import find_photos

QUESTION = "What is this?"
NETWORKS = {"OWL-ViT and SigLIP": [], "DETR and DINOv2": ["--detector", "facebook/detr-resnet-50"]}


def time_call(name: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    print_row(name, f"{time.perf_counter() - start:.2f}")


def time_extraction(directory: Path, count: int, scratch: Path) -> None:
    """Start-up is that of a first use, with the weights downloaded and relvqa's own cache empty."""
    sample = scratch / "photos"
    sample.mkdir()
    for record in find_photos(directory)[0][:count]:
        shutil.copy(record.file, sample)
    print_row("Networks", "Photos", "Regions", "Start-up (s)", "A photo (s)", "Outside the networks", header=True)
    for name, flags in NETWORKS.items():
        store = scratch / f"{name}.h5"
        start = time.perf_counter()
        result = json.loads(run_command("extract", sample, "--out", store, "--json", *flags))
        start_up = time.perf_counter() - start - result["seconds"]
        regions = open_store(store).counts.mean()
        each = result["seconds"] / result["extracted"]
        outside = 1 - result["network_seconds"] / result["seconds"]
        print_row(name, result["extracted"], f"{regions:.0f}", f"{start_up:.1f}", f"{each:.2f}", f"{outside:.1%}")


def time_asking(directory: Path, scratch: Path) -> None:
    store = scratch / "regions.h5"
    run = scratch / "run"
    picture = scratch / "why.png"
    run_command("extract", directory, "--out", store)
    run_command("train", "--data", directory, "--regions", store, "--size", "small", "--graph", "spatial", "--out", run)
    first, second, third, *_ = (record.file for record in find_photos(directory)[0])
    key = first.stem
    print_row("Asking", "Seconds", header=True)
    time_call("command, a new photo", lambda: run_command("ask", run, first, QUESTION))
    time_call("command, the same photo again", lambda: run_command("ask", run, first, QUESTION))
    time_call(
        "command, an image id, with a picture", lambda: run_command("ask", run, key, QUESTION, "--picture", picture)
    )
    model = relvqa.load(run)
    model.ask(second, QUESTION, picture=picture)  # loads the networks
    time_call("Python, a further photo", lambda: model.ask(third, QUESTION))
    time_call("Python, the same photo again", lambda: model.ask(third, QUESTION))
    time_call("Python, the same with a picture", lambda: model.ask(third, QUESTION, picture=picture))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["extract", "ask"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=16, help="how many photos `extract` times")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["RELVQA_CACHE"] = str(scratch / "cache")
        if arguments.what == "extract":
            time_extraction(arguments.directory, arguments.photos, scratch)
        else:
            time_asking(arguments.directory, scratch)


if __name__ == "__main__":
    main()

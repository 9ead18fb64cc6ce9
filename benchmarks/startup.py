"""Time to the first step, and private memory, on a data directory; and how TSV conversion scales. Linux only.

python benchmarks/startup.py [DIRECTORY]
"""

import base64
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from synthetic import CHANNELS, random_boxes
from timing import monitor_process, print_row

_FIRST_STEP = """
import os, sys, relvqa
from relvqa.training.step import TrainingStep
def first_step(step, batches, rows):
    next(batches)
    os._exit(0)
TrainingStep.backward = first_step
relvqa.train(data=sys.argv[1], out=sys.argv[2], graph="spatial")
"""
_CONVERT = """
import sys, time
from relvqa.data.dataset import open_images
start = time.perf_counter()
open_images(sys.argv[1])
print(time.perf_counter() - start)
"""


def write_tsv(path: Path, images: int) -> None:
    random = np.random.default_rng(0)
    cells = [base64.b64encode(array) for array in (random_boxes(36, random), random.random((36, CHANNELS), np.float32))]
    with path.open("wb") as file:
        file.writelines(b"%d\t640\t480\t36\t%b\t%b\r\n" % (image, *cells) for image in range(images))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["RELVQA_CACHE"] = str(scratch / "cache")
        print_row("Work", "Seconds", "Private MB", header=True)
        for attempt in ("the first time", "afterwards") if sys.argv[1:] else ():
            usage = monitor_process("-c", _FIRST_STEP, sys.argv[1], scratch / attempt)
            print_row(f"To the first step, {attempt}", f"{usage.seconds:.1f}", max(usage.megabytes))
        for images in (500, 5000):
            write_tsv(scratch / "regions.tsv", images)
            usage = monitor_process("-c", _CONVERT, scratch / "regions.tsv")
            print_row(f"Converting a TSV of {images:,} images", f"{float(usage.output):.1f}", max(usage.megabytes))

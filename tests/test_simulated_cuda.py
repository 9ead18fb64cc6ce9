"""The GPU's tests and counts on the simulated device. Each needs a process of its own, as torch is changed for good."""

import os
import subprocess
import sys

import pytest
from support import ROOT

CUDA_TESTS = (
    "tests/test_cuda.py",
    "tests/test_cuda_capture.py",
    "tests/models/test_text_matching.py",
    "tests/nn/test_attention_forms.py",
    "tests/nn/test_packed_attention.py",
    "tests/nn/test_packed_kernels.py",
)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulated GPU needs Linux")


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.timeout(600)
def test_the_cuda_tests_pass():
    selection = "-m", "cuda", "-k", "not h100"  # the simulated operators launch no Triton kernel
    report = run_python("-m", "pytest", "-p", "simulated_cuda.install", "-q", "--tb=short", *selection, *CUDA_TESTS)
    assert " passed" in report and " skipped" not in report


def test_a_step_at_the_papers_size_stays_within_its_counts():
    limits = {  # operations, and GB moved
        "regat implicit butd": (280, 8.0),
        "regat spatial butd": (400, 12.7),
        "regat semantic butd": (360, 12.5),
        "mcan": (1050, 17.6),
    }
    rows = [
        line.strip("| ").split(" | ")
        for line in run_python("benchmarks/counts.py", *limits).splitlines()[-len(limits) :]
    ]
    for case, operations, moved, _, waits in rows:
        assert 100 < int(operations) <= limits[case][0]
        assert 1 < float(moved) <= limits[case][1]
        assert waits == "0"

import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which importing PyG may cause

from hypothesis import settings
from support import TINY

import relvqa
from relvqa.data.demo import write_demo

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    """Without a GPU, the `cuda` tests run only in `test_simulated_cuda.py`."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
    items.sort(key=lambda item: item.path.name != "test_simulated_cuda.py")  # the longest test starts first


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == "not vision and not browser":
        terminalreporter.line("Not run here: `make test-vision` and `make test-browser`.")


def pytest_sessionfinish(session):
    """In CI, a skipped test is a failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.line("\nCI must skip no test.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _enable_sigint():
    """A shell starts background jobs with SIGINT ignored, and the tests' subprocesses would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_and_threads(tmp_path_factory):
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELVQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_directory(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _skip_drawing_curves(request, monkeypatch):
    """Drawing takes longer than a tiny run's training, so curves and plots are drawn only with the `curves` mark."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr("relvqa.explain.curves_figure.draw_curves", lambda path, rows: path.touch())
        monkeypatch.setattr("relvqa.experiments.compare.plot.save_plots", lambda comparison, directory: None)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A small copy of the demo, which tests must not change."""
    directory = tmp_path_factory.mktemp("demo")
    write_demo(directory, {"train": 60, "val": 12})
    return directory


@pytest.fixture(scope="session")
def graph_runs(demo, tmp_path_factory, _isolate_cache_and_threads):
    """A tiny finished ReGAT run for each of the three graphs."""
    root = tmp_path_factory.mktemp("runs")
    for graph in ("implicit", "spatial", "semantic"):
        relvqa.train(data=demo, graph=graph, out=str(root / graph), **TINY)
    return {path.name: path for path in root.iterdir()}

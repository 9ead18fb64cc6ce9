from types import SimpleNamespace

from relvqa.utils import console


def test_without_a_terminal_progress_is_printed_at_growing_intervals(monkeypatch, capsys):
    seconds = iter(range(1000))
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    assert list(console.track_progress(range(5), "Short")) == [0, 1, 2, 3, 4]
    list(console.track_progress(range(70), "Long"))
    list(console.track_progress((index for index in range(10)), "Unsized"))
    assert capsys.readouterr().err.splitlines() == [
        "Long: 10/70, 0:01:00 remaining",
        "Long: 20/70, 0:00:50 remaining",
        "Long: 40/70, 0:00:30 remaining",
        "Unsized: 10",
    ]

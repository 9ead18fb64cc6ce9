"""Writing the metrics rows to `metrics.jsonl`, `curves.png` and the loggers."""

import json
import time
from typing import Any

from relvqa.runs.directory import RunDirectory
from relvqa.training.logging.logger_group import LoggerGroup
from relvqa.utils.files import write_bytes

_DRAW_INTERVAL = 60.0  # seconds


class MetricsWriter:
    def __init__(self, run: RunDirectory, loggers: LoggerGroup, logged_count: int) -> None:
        self.run = run
        self.loggers = loggers
        self.logged_count = logged_count
        self.drawn_at = time.monotonic()

    def log_rows(self, rows: list[dict[str, Any]]) -> None:
        """Send the loggers the `rows` that they have not received yet."""
        for row in rows[self.logged_count :]:
            self.loggers.call_method("log_metrics", {name: row[name] for name in row if name != "step"}, row["step"])
        self.logged_count = len(rows)

    def save(self, rows: list[dict[str, Any]], is_final: bool = False) -> None:
        self.log_rows(rows)
        write_bytes(self.run.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
        if is_final or time.monotonic() - self.drawn_at > _DRAW_INTERVAL:
            from relvqa.explain.curves_figure import draw_curves  # matplotlib would delay the first step

            draw_curves(self.run.path / "curves.png", rows)
            self.drawn_at = time.monotonic()
        self.loggers.call_method("save")

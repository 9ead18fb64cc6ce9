"""What a comparison produces: its files, and the result that `relvqa.compare` returns."""

from pathlib import Path
from typing import Any

from relvqa.experiments.compare import markup, plot
from relvqa.experiments.compare.table import TYPE_COLUMNS, Comparison
from relvqa.utils.files import write_bytes

_TABLE_FILES = "table.md", "table.tex", "table.csv", "types.md", "types.tex", "types.csv"
OUTPUT_FILES = *_TABLE_FILES, "plot.png", "plot.pdf", "plot.svg", "plot.tex"


class ComparisonResult(dict[str, Any]):
    """The object that `relvqa compare --json` prints. `print` and notebooks display it as a table."""

    def __init__(self, summary: dict[str, Any], table: markup.Table) -> None:
        super().__init__(summary)
        self._table = table

    def __repr__(self) -> str:
        return markup.format_text(self._table, self["problems"])

    def _repr_html_(self) -> str:
        return markup.format_html(self._table, self["problems"])


def write_files(comparison: Comparison, directory: Path) -> None:
    """Write the `OUTPUT_FILES`."""

    def format_csv(rows: list[dict[str, Any]], columns: list[str]) -> str:
        rows = [row | {"caveats": " ".join(comparison.caveats[row["model"]])} for row in rows]
        return markup.format_csv(rows, [*columns, "caveats"])

    type_tables = list(comparison.build_type_tables())
    contents = {
        "table.md": markup.format_markdown(comparison.build_table()),
        "table.tex": markup.format_latex(comparison.build_paper_table()),
        "table.csv": format_csv(comparison.rows, comparison.columns),
        "types.md": "\n".join(map(markup.format_markdown, type_tables)),
        "types.tex": "\n".join(map(markup.format_latex, type_tables)),
        "types.csv": format_csv(comparison.type_rows, list(TYPE_COLUMNS)),
        "plot.tex": markup.format_latex_figure("plot.pdf", plot.format_caption(comparison)),
    }
    for name, content in contents.items():
        write_bytes(directory / name, content.encode())
    plot.save_plots(comparison, directory)

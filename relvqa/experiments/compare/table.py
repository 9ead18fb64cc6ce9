"""The tables of a comparison: the scores of each row, overall and by question type."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from relvqa.experiments.caveats import merge_caveats
from relvqa.experiments.compare.markup import Table
from relvqa.experiments.compare.seed_statistics import Gain, ResultsByRow, compute_confidence_interval, compute_gain
from relvqa.experiments.setups import SETUP_COLUMNS, format_graph, merge_setups

TYPE_COLUMNS = "split", "by", "type", "model", "questions", "seeds", "accuracy", "accuracy ci95"

_ANSWER_TYPES = "yes/no", "number", "other"
_EXTRA_SCORES = {"pair_accuracy": "pairs", "set_accuracy": "set equality"}
_RUN_COLUMNS = "train seconds", *SETUP_COLUMNS  # omitted from the table for a paper
# By the first word of a column's name.
_NUMBER_FORMATS = {"seeds": "d", "gain": "+z.1f", "p": ".2g", "parameters": ",d", "train": ",.0f"}


class Comparison:
    """Aggregates `results` over seeds. Gains are on the last split, against each row in `baselines`.

    `sweep_values` has each row's swept options. They are columns of `rows`, which the formatted tables omit.
    """

    def __init__(
        self,
        results: ResultsByRow,
        baselines: list[str],
        failure_count: int = 0,
        sweep_values: Mapping[str, dict[str, Any]] | None = None,
    ) -> None:
        self.results = results
        self.failure_count = failure_count
        self.sweep_values = sweep_values or {}
        self.runs = [run for runs in results.values() for run in runs.values()]
        self.title = " and ".join(dict.fromkeys(run["dataset"] for run in self.runs))
        splits = dict.fromkeys(split for run in self.runs for split in run["scores"])
        self.splits = sorted(splits, key=lambda split: split != "val")
        self.caveats = {
            name: list(dict.fromkeys(caveat for run in runs.values() for caveat in run.get("caveats", ())))
            for name, runs in results.items()
        }
        self.gains = {baseline: self._compute_gains(baseline) for baseline in baselines}
        self.rows = [self._aggregate_row(name) for name in results]
        self.type_rows = self._aggregate_types()

        keys = dict.fromkeys(key for row in self.rows for key in row)
        self._score_columns = {split: [key for key in keys if key.split(" ")[0] == split] for split in self.splits}
        score_columns = [column for columns in self._score_columns.values() for column in columns]
        gain_columns = [column for baseline in baselines for column in self._get_gain_columns(baseline)]
        columns = ["model", "seeds", *score_columns, *gain_columns, "parameters", *_RUN_COLUMNS]
        self._visible_columns = [column for column in columns if _is_visible(column, self.rows)]
        self.columns = list(dict.fromkeys([*columns, *keys]))

    def summarize_results(self) -> dict[str, Any]:
        """The numeric `rows`, the formatted `table` with its `caption`, and the numeric rows by question type."""
        table = self.build_table()
        cells = [table.header, *table.body]
        return {"rows": self.rows, "table": cells, "caption": table.caption, "types": self.type_rows}

    def build_table(self, omitted_columns: tuple[str, ...] = ()) -> Table:
        columns = [column for column in self._visible_columns if column not in omitted_columns]
        body = [[_format_cell(row, column) for column in columns] for row in self.rows]
        table = Table(columns, body, self._format_caption())
        for split in filter(self._has_same_questions, self.splits):
            for column in set(columns).intersection(self._score_columns[split]):
                best_rows = _find_best_indices([row.get(column) for row in self.rows])
                table.best_cells.update((index, columns.index(column)) for index in best_rows)
        return table

    def build_paper_table(self) -> Table:
        """The table without `_RUN_COLUMNS`, and with one title over the columns of each split and each baseline."""
        table = self.build_table(_RUN_COLUMNS)
        labels: dict[str, tuple[str, str]] = {}  # by column: the title of its group, and its own label
        for split, columns in self._score_columns.items():
            if len(set(columns).intersection(table.header)) > 1:
                labels |= {column: (split, column.removeprefix(split).strip() or "all") for column in columns}
        for baseline in self.gains:
            labels |= {column: (f"vs {baseline}", column.split(" ")[0]) for column in self._get_gain_columns(baseline)}
        for index, column in enumerate(table.header):
            if column in labels:
                title, table.header[index] = labels[column]
                table.column_groups.setdefault(title, []).append(index)
        return table

    def _has_same_questions(self, split: str) -> bool:
        """Whether all runs were scored on the same questions and answers, without which none is the best."""
        return len({run["question_digests"][split] for run in self.runs if split in run["scores"]}) == 1

    def _compute_gains(self, baseline: str) -> dict[str, Gain]:
        names = [name for name, runs in self.results.items() if runs and self.splits and name != baseline]
        return {name: compute_gain(self.results[name], self.results[baseline], self.splits[-1]) for name in names}

    def _get_gain_columns(self, baseline: str) -> tuple[str, str]:
        return ("gain", "p") if len(self.gains) == 1 else (f"gain vs {baseline}", f"p vs {baseline}")

    def _aggregate_row(self, name: str) -> dict[str, Any]:
        runs = list(self.results[name].values())
        row: dict[str, Any] = {"model": name, "seeds": len(runs)}
        for split in self.splits:
            if scores := [run["scores"][split] for run in runs if split in run["scores"]]:
                row[split], row[f"{split} ci95"] = compute_confidence_interval([score["accuracy"] for score in scores])
                types = scores[0]["by_answer_type"]
                for key in _ANSWER_TYPES if set(types) == set(_ANSWER_TYPES) else types:
                    row[f"{split} {key}"] = float(np.mean([score["by_answer_type"][key] for score in scores]))
                for key, column in _EXTRA_SCORES.items():
                    if key in scores[0]:
                        row[f"{split} {column}"] = float(np.mean([score[key] for score in scores]))
        for baseline, gains in self.gains.items():
            if name in gains:
                row.update(zip(self._get_gain_columns(baseline), (gains[name].mean, gains[name].p), strict=True))
        if runs:
            row["parameters"] = runs[0]["parameters"]
            row["train seconds"] = float(np.mean([run["train_seconds"] for run in runs]))
            row |= merge_setups([run["setup"] for run in runs])
        return row | self.sweep_values.get(name, {})

    def _aggregate_types(self) -> list[dict[str, Any]]:
        """A row for each split, tag, type and model."""
        accuracies = defaultdict(list)
        for split, (name, runs) in product(self.splits, self.results.items()):
            for run in runs.values():
                for tag, types in run["types"].get(split, {}).items():
                    for type_name, (accuracy, question_count) in types.items():
                        accuracies[split, tag.replace("_", " "), type_name, name, question_count].append(accuracy)
        return [
            dict(zip(TYPE_COLUMNS, (*key, len(values), *compute_confidence_interval(values)), strict=True))
            for key, values in accuracies.items()
        ]

    def build_type_tables(self) -> Iterator[Table]:
        """A table for each split and tag, with the most frequent types first."""
        # The question count is part of a line's key, since rows that were scored on different data may differ in it.
        grouped: dict[tuple[str, str], dict[tuple[str, int], dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        for row in self.type_rows:
            grouped[row["split"], row["by"]][row["type"], row["questions"]][row["model"]] = row
        for (split, tag), lines in grouped.items():
            title = f"Accuracy on {self.title}, {split}, by {tag}: {self._describe_aggregation()}."
            table = Table([tag, "questions", *self.results], [], " ".join([title, *self.list_caveats()]))
            for type_name, question_count in sorted(lines, key=lambda key: -key[1]):
                rows = [lines[type_name, question_count].get(name, {}) for name in self.results]
                best_columns = _find_best_indices([row.get("accuracy") for row in rows])
                if self._has_same_questions(split):
                    table.best_cells.update((len(table.body), 2 + index) for index in best_columns)
                table.body.append([type_name, f"{question_count:,}", *(_format_cell(row, "accuracy") for row in rows)])
            yield table

    def _format_caption(self) -> str:
        if not self.runs:
            return "No run finished."
        return " ".join([*self.describe_scores(), *self._describe_gains(), *self.list_caveats()])

    def describe_scores(self) -> list[str]:
        sentences = [f"Accuracy on {self.title}: {self._describe_aggregation()}."]
        if self.splits == ["val", "test"] and any(run["shifted_test"] for run in self.runs):
            sentences.append("Val is in distribution and test is not; both score the same weights.")
        return sentences

    def _describe_gains(self) -> list[str]:
        all_gains = [gain for gains in self.gains.values() for gain in gains.values()]
        baselines = " and ".join(self.gains)
        sentences = []
        if any(gain.p is not None for gain in all_gains):
            sentences.append(f"Gain and p: on {self.splits[-1]}, against {baselines}, by a t-test paired by seed.")
        elif any(gain.mean is not None for gain in all_gains):
            sentences.append(f"Gain: on {self.splits[-1]}, against {baselines}.")
        reasons = {
            name if len(self.gains) == 1 else f"{name} vs {baseline}": [gain.reason] if gain.reason else []
            for baseline, gains in self.gains.items()
            for name, gain in gains.items()
        }
        return sentences + merge_caveats(reasons)

    def _describe_aggregation(self) -> str:
        seed_counts = {len(runs) for runs in self.results.values() if runs}
        if seed_counts == {1}:
            return "one seed, which gives no interval"
        exception = "; a row with one seed has no interval" if 1 in seed_counts else ""
        return f"mean and 95% interval over seeds{exception}"

    def list_caveats(self) -> list[str]:
        notes = [f"Runs that failed and are left out: {self.failure_count}."] if self.failure_count else []
        datasets = {name: {run["dataset"] for run in runs.values()} for name, runs in self.results.items() if runs}
        if len(set().union(*datasets.values())) > 1:
            notes += merge_caveats(
                {name: [f"Scored on {title}." for title in titles] for name, titles in datasets.items()}
            )
        return notes + merge_caveats(self.caveats)


def _format_cell(row: dict[str, Any], column: str) -> str:
    if (value := row.get(column, "")) is None:
        return "n/a"
    if isinstance(value, str):
        return format_graph(row) if value and column == "graph" else value
    half_width = row.get(f"{column} ci95")
    number_format = _NUMBER_FORMATS.get(column.split(" ")[0], ".1f")
    return format(value, number_format) + ("" if half_width is None else f" ± {half_width:.1f}")


def _find_best_indices(accuracies: list[float | None]) -> list[int]:
    """The indices of the highest accuracy, as rounded in a cell. There are none if all accuracies are equal."""
    rounded = {index: round(value, 1) for index, value in enumerate(accuracies) if value is not None}
    values = set(rounded.values())
    return [index for index, value in rounded.items() if len(values) > 1 and value == max(values)]


def _is_visible(column: str, rows: list[dict[str, Any]]) -> bool:
    """Intervals and edges appear in other columns' cells, and a column without a value is omitted."""
    if column.endswith(" ci95") or column == "edges":
        return False
    empty_values = (None, "none") if column in ("control", "loss") else (None,)
    return any(row.get(column) not in empty_values for row in rows)

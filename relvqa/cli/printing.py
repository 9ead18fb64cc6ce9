"""One `show_<command>` function per command, which prints its result unless `--json` is set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Result = dict[str, Any]

_GRAPH_SOURCES = {
    "classifier": "Semantic edges were predicted by the relation classifier.",
    "bundled": "Semantic edges are model-labeled: the bundled relation classifier predicted them from names and boxes.",
    "file": "Semantic edges came from the predicted scene graphs in --relations.",
    "stored": "Semantic edges came from the matrices stored with the features.",
}
_METRIC_LABELS = {
    "set_accuracy": "all questions, by set equality",
    "pair_accuracy": "complementary pairs",
    "consistency": "consistency",
    "partial_consistency": "partial consistency",
    "validity": "validity",
    "plausibility": "plausibility",
    "grounding": "grounding",
    "distribution": "distribution (lower is better)",
}


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # avoids wrapping cells in a log or a pipe
    console.print(table)


def _print_scores(by_split: dict[str, Result]) -> None:
    columns = {
        split: {"accuracy": scores["accuracy"]}
        | {f"  {name}": value for name, value in scores["by_answer_type"].items()}
        | {f"  {name}": value for name, value in scores.get("by_structural_type", {}).items()}
        | {label: scores[name] for name, label in _METRIC_LABELS.items() if name in scores}
        for split, scores in by_split.items()
    }
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(f"{column[name]:.2f}" if name in column else "" for column in columns.values())] for name in names]
    _print_table(["", *columns], [*rows, ["questions", *(f"{scores['questions']:,}" for scores in by_split.values())]])
    for scores in by_split.values():
        reasons = scores.get("unavailable_metrics", {})
        for reason in dict.fromkeys(reasons.values()):
            print(f"No {' or '.join(name for name in reasons if reasons[name] == reason)}: {reason}.")


def _print_recalls(by_split: dict[str, Result]) -> None:
    for split, scores in by_split.items():
        rows = [
            [direction.replace("_", " "), *(f"{value:.1f}" for value in scores[direction].values())]
            for direction in ("image_to_text", "text_to_image")
        ]
        title = f"{split}: {scores['images']:,} images, {scores['captions']:,} captions"
        _print_table([title, *(name.replace("_", " ") for name in scores["image_to_text"])], rows)


def _print_results(result: Result, by_split: dict[str, Result]) -> None:
    print(f"Results on {result['dataset']}")
    if any("mean_recall" in scores for scores in by_split.values()):
        _print_recalls(by_split)
    elif by_split:
        _print_scores(by_split)
    if result["graph_source"] in _GRAPH_SOURCES:
        print(_GRAPH_SOURCES[result["graph_source"]])
    _print_caveats(result)


def _print_caveats(result: Result) -> None:
    for caveat in result.get("caveats", ()):
        print(caveat)


def show_train(result: Result) -> None:
    _print_results(result, result["scores"])
    print(f"Saved in {result['run']}")


def show_ensemble(result: Result) -> None:
    print("Weights:", ", ".join(f"{weight:.2f}" for weight in result["weights"]))
    show_train(result)


def show_report(result: Result) -> None:
    print(f"Results on {result['dataset']}: {result['questions']:,} {result['split']} questions")
    baseline = next(iter(result["accuracy"]))
    rows = {name: [name, f"{accuracy:.2f}"] for name, accuracy in result["accuracy"].items()}
    for pair in result["differences"]:
        if pair["against"] == baseline:
            cells = (pair["difference"], "+.2f"), (pair["p"], ".2g")
            rows[pair["run"]] += ["n/a" if value is None else format(value, spec) for value, spec in cells]
    _print_table(["run", "accuracy", *(["difference", "p"] if len(rows) > 1 else [])], list(rows.values()))
    _print_caveats(result)
    print(f"Saved in {result['out']}")


def show_probe(result: Any) -> None:
    for title, (header, *rows) in result.build_tables():
        print(title)
        _print_table(header, rows)
    print(*result.list_notes(), sep="\n")


def show_import(result: Result) -> None:
    _print_caveats(result)
    print(f"Saved {result['parameters']:,} parameters in {result['run']}")


def show_evaluate(result: Result) -> None:
    if "accuracy" in result or "mean_recall" in result:
        _print_results(result, {result["split"]: result})
    else:
        print(f"Answered {result['questions']:,} questions")
        _print_caveats(result)


def show_ask(result: Result) -> None:
    rows = [[result["display_names"].get(name, name), f"{score:.1%}"] for name, score in result["answers"].items()]
    _print_table(["answer", "score"], rows)
    _print_caveats(result)
    if result["picture"]:
        print(f"Saved in {result['picture']}")


def show_draw(result: Result) -> None:
    if result["relations"] and not result["picture"]:
        names = [f"#{index} {item['name'] or ''}".strip() for index, item in enumerate(result["objects"])]
        rows = [
            [names[item["subject"]], item["predicate"], names[item["object"]], f"{item['score']:.2f}"]
            for item in result["relations"]
        ]
        _print_table(["subject", "predicate", "object", "score"], rows)
    location = f" Saved in {result['picture']}" if result["picture"] else ""
    print(f"{result['regions']:,} regions and {result['edges']:,} edges.{location}")
    if result["graph_source"] in _GRAPH_SOURCES:
        print(_GRAPH_SOURCES[result["graph_source"]])


def show_extract(result: Result) -> None:
    print(
        f"Extracted {result['extracted']:,} of {result['photos']:,} photos in {result['seconds']:.1f} s, "
        f"of which the networks took {result['network_seconds']:.1f} s"
    )
    if result["problems"]:
        print(f"{len(result['problems']):,} could not be read:", *result["problems"], sep="\n")
    if Path(result["out"]).exists():
        print(f"Saved in {result['out']}")


def show_search(result: Result) -> None:
    _print_table(["image", "score"], [[name, f"{score:.2f}"] for name, score in result["images"].items()])
    _print_caveats(result)


def show_score(result: Result) -> None:
    by_task = {"score": result} if "accuracy" in result else result  # A-OKVQA has two tasks
    _print_scores(by_task)
    for scores in by_task.values():
        _print_caveats(scores)


def show_compare(result: Result) -> None:
    if result["out"] is None:
        print("No run finished, and nothing was written.", *result["problems"], sep="\n")
        return
    _print_table(result["table"][0], result["table"][1:])
    print(result["caption"], f"Saved in {result['out']}", *result["problems"], sep="\n")


def _print_fields(result: Result, indent: str = "") -> None:
    for name, value in result.items():
        if isinstance(value, dict):
            print(f"{indent}{name}:")
            _print_fields(value, indent + "  ")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(f"{indent}{name.replace('_', ' ')}: {text}")


def show_check(result: Result) -> None:
    _print_fields({name: value for name, value in result.items() if name != "problems"})
    print("".join(f"\nProblem: {problem}" for problem in result["problems"]) or "No problems found.")


def show_relations_evaluate(result: Result) -> None:
    columns = {name: result[name] for name in ("classifier", "frequency_baseline") if result[name]}
    rows = [
        [name.replace("_", " "), *(f"{value:.1f}" for value in scores.values())] for name, scores in columns.items()
    ]
    _print_table(["PredCls", *(name.replace("_", " ") for name in result["classifier"])], rows)
    _print_fields({name: value for name, value in result.items() if isinstance(value, int | float)})
    if not result["frequency_baseline"]:
        print("The frequency baseline needs named regions, and the classifier's training images or --baseline-data.")
    _print_caveats(result)


show_list = show_relations_train = _print_fields

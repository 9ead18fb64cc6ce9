"""The command line's options."""

from dataclasses import MISSING, fields
from typing import Any, get_args

from jsonargparse import ArgumentParser

from relvqa import __version__
from relvqa.config import (
    SINGLE_RUN_OPTIONS,
    CompareConfig,
    Config,
    DataConfig,
    ExtractorConfig,
    Precision,
    RelationConfig,
)


def _add_fields(parser: ArgumentParser, config: type, skip: tuple[str, ...] = (), only: tuple[str, ...] = ()) -> None:
    for field in fields(config):
        if field.name in skip or (only and field.name not in only):
            continue
        default = field.default_factory() if field.default_factory is not MISSING else field.default
        settings: dict[str, Any] = {"type": field.type, "default": default}
        if field.type is bool:
            settings = {"action": "store_true"}
        elif isinstance(default, list):
            settings |= {"type": get_args(field.type)[0], "nargs": "+"}
        elif field.name == "precision":
            settings["type"] = lambda value: str(value)  # YAML reads 32 as a number
        parser.add_argument(f"--{field.name.replace('_', '-')}", help=field.metadata["help"], **settings)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="relvqa", description="Relational visual question answering.")
    parser.add_argument("--version", action="version", version=f"relvqa {__version__}")
    commands = parser.add_subcommands(dest="command")

    def add_command(name: str, summary: str, parent: Any = commands, **positionals: str) -> ArgumentParser:
        child = ArgumentParser(description=summary[0].upper() + summary[1:] + ".")
        parent.add_subcommand(name, child, help=summary)
        for argument, text in positionals.items():
            child.add_argument(argument, help=text)
        if name != "relations":
            child.add_argument("--json", action="store_true", help="print one JSON object")
        return child

    def add_device_and_trust(child: ArgumentParser) -> None:
        _add_fields(child, Config, only=("device",))
        child.add_argument("--trust", action="store_true", help="allow importing the run's plug-in code")

    def add_data_overrides(child: ArgumentParser) -> None:
        child.add_argument("--data", help="the data directory; by default the run's")
        child.add_argument("--dataset", help="the dataset, if --data holds several")
        child.add_argument("--regions", help="the region files; by default the run's")

    def add_load_options(child: ArgumentParser) -> None:
        child.add_argument("--precision", choices=get_args(Precision), default="auto", help="auto is the run's")
        child.add_argument("--text-encoder", help="the new path of the run's text encoder, if it has moved")
        add_device_and_trust(child)

    train = add_command("train", "train a model; with no --data, on the synthetic demo")
    train.add_argument("--config", help="a YAML file of these options; flags override it")
    _add_fields(train, Config)

    evaluate = add_command("evaluate", "score a run, or write its answers", run="a run directory")
    evaluate.add_argument("--split", default="val", help="val, test, or another split of the data")
    evaluate.add_argument("--results", help="write the answers in the evaluation server's format")
    evaluate.add_argument("--predictions", help="write each question's answer, ground truth and score as CSV")
    add_data_overrides(evaluate)
    add_load_options(evaluate)

    score = add_command("score", "score a results file with the official metric", results="as `evaluate` writes it")
    score.add_argument("annotations", help="a data directory, an annotation file, or a custom dataset's dataset.yaml")
    score.add_argument("--split", help="the split of the results, if the annotations hold several")
    score.add_argument("--ids", help="score only the question ids in this file, such as VQA-CE's counterexamples")
    _add_fields(score, DataConfig, only=("dataset",))

    check = add_command("check", "validate and summarize a data directory", data="the data directory")
    _add_fields(check, DataConfig, skip=("data",))

    compare = add_command("compare", "train models x graphs x losses x seeds, and tabulate the scores")
    compare.add_argument("--config", help="a YAML file of these options; flags override it")
    _add_fields(compare, CompareConfig)
    _add_fields(compare, Config, skip=SINGLE_RUN_OPTIONS)

    ensemble = add_command("ensemble", "average the answer scores of several runs")
    ensemble.add_argument("runs", nargs="+", help="run directories")
    ensemble.add_argument("--out", help="the ensemble's directory; by default a new one in runs/")
    ensemble.add_argument("--weights", type=float, nargs="+", help="one per run; by default ReGAT's, or equal")
    ensemble.add_argument("--fit", action="store_true", help="fit the weights on the validation questions")
    add_device_and_trust(ensemble)

    report = add_command("report", "write an interactive HTML report of the answers and errors of runs")
    report.add_argument("runs", nargs="+", help="run directories; the first is the baseline")
    report.add_argument("--out", required=True, help="the .html file to write")
    report.add_argument("--split", default="val", help="val, test, or another split that has answers")
    report.add_argument("--pictures", type=int, default=24, help="the number of sampled questions with a figure")
    report.add_argument("--draw", nargs="+", default=[], help="the ids of additional questions with a figure")
    report.add_argument("--text-encoder", help="the new path of the runs' text encoder, if it has moved")
    add_data_overrides(report)
    add_device_and_trust(report)

    probe = add_command("probe", "measure how a run's answers change with its edges and boxes, without retraining")
    probe.add_argument("runs", nargs="+", help="run directories")
    probe.add_argument("--split", default="val", help="val, test, or another split that has answers")
    probe.add_argument("--probes", nargs="+", help="only these: a control, mirror, mirror-swapped or without:LABEL")
    probe.add_argument("--labels", type=int, help="the number of most frequent edge labels to remove; by default 5")
    probe.add_argument("--transforms", nargs="+", default=[], help="PyG transforms to add: file.py, or file.py:Name")
    probe.add_argument("--picture", help="save a figure as a .png, .pdf or .svg file")
    add_data_overrides(probe)
    add_device_and_trust(probe)

    importer = add_command("import", "convert an OpenVQA MCAN checkpoint to a run", checkpoint="such as epoch13.pkl")
    importer.add_argument("--data", required=True, help="VQA v2, with the question files that OpenVQA read")
    importer.add_argument("--out", required=True, help="the run directory to write")
    importer.add_argument("--regions", help="the region files to use; by default all in --data")
    importer.add_argument("--answers", help="OpenVQA's answer_dict.json; by default from --data, or rebuilt")
    importer.add_argument("--train-on", help="train, train+val or train+val+vg; by default val is assumed")
    importer.add_argument("--heads", type=int, default=8, help="OpenVQA's MULTI_HEAD, which is not in the weights")

    extract = add_command("extract", "extract regions from photos", photos="a directory of photos or Parquet shards")
    extract.add_argument("--out", required=True, help="the region store, FILE.h5; an existing store is updated")
    extract.add_argument("--mirror", action="store_true", help="also store mirror images, for `train --mirror`")
    extract.add_argument("--batch-size", type=int, help="photos per batch; by default 16 on a GPU, 1 on a CPU")
    _add_fields(extract, Config, only=("device",))
    _add_fields(extract, ExtractorConfig)

    ask = add_command("ask", "answer one question about a photo or an image id", run="a run directory")
    ask.add_argument("image", help="a photo, or an image id")
    ask.add_argument("question", help="the question, in quotes")
    ask.add_argument("--top", type=int, default=5, help="the number of answers to print")
    ask.add_argument("--choices", nargs="+", default=[], help="restrict the answers to these")
    ask.add_argument("--picture", help="save a figure that explains the answer as a .png, .pdf or .svg file")
    ask.add_argument("--data", help="the data directory or region store of the image id; by default the run's")
    for name in ("detector", "backbone"):
        ask.add_argument(f"--{name}", help=f"the new path of the run's {name}, if it has moved")
    add_load_options(ask)

    draw = add_command("draw", "print or draw the graph of one image", image="a photo, or an id in --data or the demo")
    draw.add_argument("--picture", help="save a figure as a .png, .pdf or .svg file")
    draw.add_argument("--graph", default="spatial", help="implicit, spatial, semantic, all, or a builder's file.py")
    draw.add_argument("--region", type=int, help="draw only the edges of the region with this index")
    draw.add_argument("--question", help="the question, for a question-dependent builder")
    _add_fields(draw, Config, only=("data", "dataset", "regions", "relations", "graph_options", "device"))

    search = add_command("search", "retrieve images by a sentence", run="a run of mdan", text="the query")
    search.add_argument("--regions", help="the region files to search; by default those of the run's data")
    search.add_argument("--top", type=int, default=10, help="the number of images to print")
    add_load_options(search)

    relations = add_command("relations", "train or evaluate the semantic relation classifier")
    add_command("list", "list the models, graphs, fusions, losses and datasets")

    actions = relations.add_subcommands(dest="action")
    path_help = "a directory with Visual Genome's relationships.json and image_data.json, or GQA's scene graphs"
    fit = add_command("train", "train the classifier", actions, path=path_help)
    fit.add_argument("--out", required=True, help="the directory to write")
    fit.add_argument("--data", help="the target VQA data, whose evaluation images are excluded")
    fit.add_argument("--dataset", help="the dataset, if --data holds several; by default all")
    _add_fields(fit, RelationConfig)
    test = add_command("evaluate", "measure recall", actions, classifier="a directory, or `bundled`", path=path_help)
    test.add_argument("--baseline-data", help="annotations for the frequency baseline; by default its training images")
    for child in (fit, test):
        child.add_argument("--regions", help="the region files, if they are not in the annotation directory")
        _add_fields(child, Config, only=("device",))
    return parser

"""One `run_<command>` function per command, which passes the parsed options to the library."""

from dataclasses import fields
from typing import Any, get_args

import relvqa
from relvqa.config import Control, DataConfig, RelationConfig
from relvqa.utils.errors import InputError

Options = dict[str, Any]


def run_train(options: Options) -> Options:
    return relvqa.train(**options)


def _load_predictor(options: Options) -> Any:
    from relvqa.evaluation.trained_model import open_run
    from relvqa.runs.directory import RunDirectory
    from relvqa.utils.devices import choose_device

    device = choose_device(options.pop("device"))
    settings = {name: options.pop(name) for name in ("precision", "trust", "text_encoder")}
    return open_run(RunDirectory(options.pop("run")), device, **settings)


def run_evaluate(options: Options) -> Options:
    return relvqa.evaluate(_load_predictor(options), **options)


def run_ask(options: Options) -> Options:
    from relvqa.data.questions.answers import get_display_names

    model = _load_predictor(options)
    data = options.pop("data")
    answers = model.ask(**options, dataset=None if data is None else model.open_images(data))
    result = {"answer": next(iter(answers)), "answers": answers, "display_names": get_display_names(model.answers)}
    return result | {"picture": options["picture"], "caveats": model.caveats}


def run_extract(options: Options) -> Options:
    return relvqa.extract(**options)


def run_draw(options: Options) -> Options:
    from relvqa.evaluation.draw import draw_image_graph

    return draw_image_graph(**options)


def run_search(options: Options) -> Options:
    run = options["run"]
    if not hasattr(model := _load_predictor(options), "search"):
        raise InputError(f"{run}: answers questions; searching needs a run of --model mdan")
    return {"images": model.search(**options), "caveats": model.caveats}


def run_score(options: Options) -> Options:
    from relvqa.tasks.score import score_results

    return score_results(**options)


def run_check(options: Options) -> Options:
    from relvqa.data.check import check_data

    return check_data(DataConfig(**options))


def run_compare(options: Options) -> Options:
    return relvqa.compare(**options)


def run_ensemble(options: Options) -> Options:
    from relvqa.experiments.ensemble import create_ensemble

    return create_ensemble(**options)


def run_report(options: Options) -> Options:
    return relvqa.report(**options)


def run_probe(options: Options) -> Options:
    runs = options.pop("runs")
    return relvqa.probe(runs[0] if len(runs) == 1 else runs, **options)


def run_import(options: Options) -> Options:
    from relvqa.experiments.importing.run import import_checkpoint

    return import_checkpoint(**options)


def run_relations_train(options: Options) -> Options:
    from relvqa.relations.commands import train_relations

    config = RelationConfig(**{field.name: options.pop(field.name) for field in fields(RelationConfig)})
    spec = train_relations(config=config, **options).spec
    return {"out": options["out"], "predicates": len(spec.predicates), "threshold": round(spec.threshold, 3)}


def run_relations_evaluate(options: Options) -> Options:
    from relvqa.relations.commands import evaluate_relations

    return evaluate_relations(options.pop("classifier"), **options)


def run_list(options: Options) -> Options:
    from relvqa.data.benchmarks import BENCHMARKS
    from relvqa.data.edges.sources import GRAPHS
    from relvqa.nn.fusion import FUSIONS
    from relvqa.tasks.debias import OBJECTIVES

    return {
        "models": relvqa.list_models(),
        "graphs": list(GRAPHS),
        "fusions": list(FUSIONS),
        "debias": list(OBJECTIVES),
        "controls": list(get_args(Control)),
        "datasets": list(BENCHMARKS),
    }

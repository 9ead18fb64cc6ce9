"""Whether each model's paper recipe starts at a sound scale, and learns.

python benchmarks/recipes.py scales FEATURES [--models NAME ...]
python benchmarks/recipes.py learning DATA --out FILE.json [--width 0.125] [--epochs 12] [--rate 1] [--models NAME ...]

A model may carry options, as in "dfaf blocks=5".
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from synthetic import ANSWERS, question_lengths
from timing import print_row

import relvqa
from relvqa.data.dataset import open_dataset, open_images
from relvqa.models import MODELS, Recipe
from relvqa.models.registry import ModelSpec
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.files import write_json

CONTROL = "question-only"
ANSWERING = [name for name, model in MODELS.items() if "open" in model.tasks]
_VQA_TRAINING_QUESTIONS = 443_757
_WIDTH_OPTIONS = "channels", "hidden", "product", "width"
_MIN_WIDTH = 64
_MAX_HEADS = 16


def _parse_case(case: str) -> tuple[str, dict[str, Any]]:
    name, *switches = case.split()
    return name, {key: yaml.safe_load(value) for key, value in (switch.split("=") for switch in switches)}


def _write_questions(directory: Path, images: list[str]) -> None:
    """Random words of VQA's lengths, with as many answers as VQA v2 has."""
    random = np.random.default_rng(0)
    records = []
    for number, length in enumerate(question_lengths(ANSWERS, random)):
        text = " ".join(f"w{word}" for word in random.integers(1000, size=length))
        records.append({"image_id": images[number % len(images)], "question": text, "answers": [f"a{number}"] * 10})
    (directory / "questions.json").write_text(json.dumps(records))
    (directory / "dataset.yaml").write_text("train: questions.json\n")


def _compute_rms(tensor: torch.Tensor) -> float:
    return tensor.detach().square().mean().sqrt().item()


def measure_initial_scales(case: str, questions: Path, features: Path) -> list[float]:
    """Of the model as training would start it, on 16 questions."""
    name, options = _parse_case(case)
    config = relvqa.Config(
        data=str(questions),
        regions=str(features),
        model=name,
        options=options,
        size="paper",
        train_on="train+val",
        min_answer_count=1 if name in ANSWERING else None,
    )
    setup = prepare_training(resolve_config(config), torch.device("cpu"))
    network = setup.network
    network.eval().model.start_epoch(setup.train_loader)
    batch, labels = setup.train_loader.load_batch(np.arange(16))
    with torch.no_grad():
        output = network.model(batch)
    loss = network.train()(batch, labels) / labels.weight.sum()
    loss.backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    varying_logits = output.logits - output.logits.mean(0)
    activations = [_compute_rms(tensor) for tensor in (output.question, output.joint, varying_logits)]
    return [*activations, loss.item(), torch.nn.utils.get_total_norm(gradients).item()]


def print_scales(features: Path, models: list[str]) -> None:
    """The root mean squares of activations, and the loss and its gradient's norm, before the first step."""
    print_row("Model", "Question", "Joint", "Logits, less their mean", "Loss", "Gradient", header=True)
    with tempfile.TemporaryDirectory() as directory:
        _write_questions(Path(directory), list(open_images(features).regions.index))
        for case in models:
            print_row(case, *(f"{value:.3g}" for value in measure_initial_scales(case, Path(directory), features)))


def scale_widths(options: dict[str, Any], width: float) -> dict[str, int]:
    """The options that are widths, times `width`."""
    widths = {name: value for name, value in options.items() if name.endswith(_WIDTH_OPTIONS)}
    return {
        name: min(value, max(_MIN_WIDTH, _MAX_HEADS * math.ceil(value * width / _MAX_HEADS)))
        for name, value in widths.items()
    }


def scale_dropout(options: dict[str, Any], width: float) -> dict[str, float]:
    """The dropout rates p that keep the variance of a layer's noise, p / (1 - p) / channels, at the paper's."""
    rates = {name: rate for name, rate in options.items() if name.endswith("dropout") and rate}
    return {name: width * rate / (1 - rate + width * rate) for name, rate in rates.items()}


def compress_schedule(recipe: Recipe, steps: int) -> dict[str, Any]:
    """The fields that make `recipe` reach all its milestones within `steps`. One without any is only truncated."""
    if recipe.schedule == "cosine" or not recipe.milestones:
        return {"steps": steps}
    steps_per_epoch = math.ceil(_VQA_TRAINING_QUESTIONS / recipe.batch_size)
    ratio = steps / (recipe.steps or recipe.epochs * steps_per_epoch)
    by_epochs = recipe.schedule == "epochs"
    milestones = [milestone * steps_per_epoch for milestone in recipe.milestones] if by_epochs else recipe.milestones
    warmup_steps = len(recipe.warmup) * steps_per_epoch if by_epochs else recipe.warmup_steps
    return {
        "schedule": "steps",
        "steps": steps,
        "milestones": [round(milestone * ratio) for milestone in milestones],
        "warmup_steps": round(warmup_steps * ratio),
        "step_decay": recipe.step_decay ** (1 / ratio),
    }


def measure_learning_curve(case: str, data: dict[str, Any], width: float, epochs: int, rate: float) -> dict[str, Any]:
    """Train with the paper's recipe, narrowed and shortened, and give the score after each epoch."""
    name, options = _parse_case(case)
    paper = ModelSpec.from_options(name, "paper", None, None, options, {})
    questions = len(open_dataset(relvqa.Config(**data)).get_split("train"))
    steps = epochs * math.ceil(questions / paper.cls.recipe.batch_size)
    settings = {
        "options": options | scale_widths(paper.options, width) | scale_dropout(paper.options, width),
        "fusion_options": scale_widths(paper.fusion_options, width) | scale_dropout(paper.fusion_options, width),
        "recipe": compress_schedule(paper.cls.recipe, steps) | {"lr": rate * paper.cls.recipe.lr},
    }
    started = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        result = relvqa.train(**data, **settings, model=name, size="paper", out=f"{directory}/run")
        log = [json.loads(line) for line in Path(result["run"], "metrics.jsonl").read_text().splitlines()]
    return {
        "score": result["scores"]["val"]["accuracy"],
        "curve": [line["val_accuracy"] for line in log if "val_accuracy" in line],
        "cpu_seconds": round(time.process_time() - started),
        "settings": settings,
    }


def print_learning_curves(
    data: dict[str, Any], models: list[str], width: float, epochs: int, rate: float, out: Path
) -> None:
    """Each model against the control, which sees as many questions. What `out` already holds is not run again."""
    results = json.loads(out.read_text()) if out.exists() else {"data": data, "runs": {}}
    if results["data"] != data:
        raise SystemExit(f"{out}: holds results for {results['data']}; name another file")
    runs = results["runs"].setdefault(f"width {width:g}, {epochs} epochs, rate {rate:g}", {})
    print_row("Model", "Val after each epoch", "Val", "Gain", "CPU seconds", header=True)
    for case in dict.fromkeys([CONTROL, *models]):
        if case not in runs:
            runs[case] = measure_learning_curve(case, data, width, epochs, rate)
            write_json(out, results)
        run = runs[case]
        curve = ", ".join(f"{score:.1f}" for score in run["curve"])
        gain = run["score"] - runs[CONTROL]["score"]
        print_row(case, curve, f"{run['score']:.1f}", f"{gain:+.1f}", run["cpu_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    first = commands.add_parser("scales", help=print_scales.__doc__)
    first.add_argument("features", type=Path, help="region files, such as a directory of bottom-up .npz files")
    second = commands.add_parser("learning", help=print_learning_curves.__doc__)
    second.add_argument("data", type=Path)
    second.add_argument("--dataset")
    second.add_argument("--regions")
    second.add_argument("--precision", choices=["auto", "32", "bf16"], default="32")
    second.add_argument("--width", type=float, default=0.125, help="a factor on every width; 1 for the paper's")
    second.add_argument("--epochs", type=int, default=12)
    second.add_argument("--rate", type=float, default=1, help="a factor on the learning rate")
    second.add_argument("--out", type=Path, required=True)
    first.add_argument("--models", nargs="+", default=list(MODELS))
    second.add_argument("--models", nargs="+", default=ANSWERING)
    arguments = parser.parse_args()
    if arguments.command == "scales":
        print_scales(arguments.features, arguments.models)
    else:
        data = {name: vars(arguments)[name] for name in ("dataset", "regions", "precision")}
        data["data"] = str(arguments.data.resolve())
        print_learning_curves(data, arguments.models, arguments.width, arguments.epochs, arguments.rate, arguments.out)


if __name__ == "__main__":
    main()

"""Choosing a run's GloVe file: `--glove`, or one in the data directory if the recipe uses GloVe."""

from pathlib import Path

from relvqa.config import Config
from relvqa.data.file_index import FileIndex
from relvqa.data.formats.word_lists import find_glove_files, read_glove_width
from relvqa.models import Recipe, VQAModel
from relvqa.runs.directory import RunDirectory
from relvqa.utils.console import log_message
from relvqa.utils.options import get_default_options

NO_GLOVE = "none"
_DEFAULT_WIDTH = 300


def choose_glove(
    config: Config, model: type[VQAModel], recipe: Recipe, file_index: FileIndex, resumed_run: RunDirectory | None
) -> str:
    """Return a path, or `NO_GLOVE`. An unfinished `resumed_run` keeps its original choice."""
    if config.glove is not None:
        return config.glove
    if not recipe.glove or _has_pretrained_words(config):
        return NO_GLOVE
    files = [path.resolve() for path in find_glove_files(file_index)]
    if resumed_run is not None and not resumed_run.finished:
        stored_file = resumed_run.read_record().config.glove or NO_GLOVE
        if stored_file == NO_GLOVE or Path(stored_file) in files:
            return stored_file

    width = config.options.get("word_channels", _DEFAULT_WIDTH)
    widths = {path: read_glove_width(path) for path in files}
    if not _takes_any_width(config, model):
        files = [path for path in files if widths[path] == width]
    if not files:
        if widths:
            log_message(f"The data's GloVe vectors are not used, as none are {width} wide like the word embeddings")
        return NO_GLOVE
    nearest = min(files, key=lambda path: abs(widths[path] - width))
    log_message(f"Word vectors: {nearest}, {widths[nearest]} wide; `--glove none` disables them")
    return str(nearest)


def _has_pretrained_words(config: Config) -> bool:
    return config.init is not None or config.text_encoder is not None


def _takes_any_width(config: Config, model: type[VQAModel]) -> bool:
    """Return whether `model` has the option `word_channels`, and `config` leaves it at its default."""
    defaults = get_default_options(model) | model.paper | (model.small if config.size == "small" else {})
    return "word_channels" in config.options and config.options["word_channels"] == defaults.get("word_channels")


def describe_glove(config: Config, model: type[VQAModel]) -> list[str]:
    """Return the caveat for a paper's recipe without GloVe. `config.glove` is the result of `choose_glove`."""
    if config.size == "paper" and model.recipe.glove and config.glove == NO_GLOVE and not _has_pretrained_words(config):
        return ["This run departs from the paper's recipe: its word embeddings did not start from GloVe."]
    return []

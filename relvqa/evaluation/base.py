"""`Predictor`, the base class of a trained model and an ensemble, and its `InferenceSession` on some questions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn
from torch_geometric.data import Data

from relvqa.config import DataConfig
from relvqa.data.batching.choices import decode_answers
from relvqa.data.benchmarks import find_benchmarks
from relvqa.data.dataset import DatasetSplits, index_data_directory, open_images
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.questions.answers import get_display_names
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.questions.text_column import PHOTO_SUFFIX
from relvqa.evaluation.ask_inputs import ImageInput, resolve_photo, validate_question
from relvqa.evaluation.embed import embed_split
from relvqa.evaluation.inference import plan_evaluation, select_best_answers
from relvqa.evaluation.item_loader import create_item_loader
from relvqa.evaluation.loaded_run import LoadedRun
from relvqa.models import Matcher
from relvqa.pyg.spec import DatasetSpec
from relvqa.runs.inputs import get_run_semantics, list_input_paths, open_run_dataset
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.outputs import guard_output_file
from relvqa.vision.photos import PhotoBytes, PhotoSource

if TYPE_CHECKING:
    from relvqa.explain import Picture


def select_top(names: Sequence[str], scores: Tensor, top: int) -> dict[str, float]:
    if top < 1:
        raise InputError(f"--top must be at least 1, got {top}")
    values, indices = scores.topk(min(top, len(scores)))
    return {names[index]: value for index, value in zip(indices.tolist(), values.tolist(), strict=True)}


def describe_unknown_choices(choices: Sequence[str]) -> str:
    return f"the run knows none of the choices {format_list(choices)}; give choices from its `answers`"


@dataclass
class InferenceSession:
    """A predictor bound to some questions. `loaders` has one loader for each of `predictor.runs`."""

    predictor: "Predictor"
    loaders: list[BatchLoader]
    dataset: DatasetSplits | None = None  # None for a `Data` without an `image_id`
    photo: PhotoSource | None = None  # for figures, in place of the photo that the region store records

    @property
    def questions(self) -> Questions:
        return self.loaders[0].questions

    @cached_property
    def _best_answers(self) -> tuple[np.ndarray, np.ndarray]:
        plan = plan_evaluation(self.loaders[0])
        return select_best_answers(self.predictor.predict_scores(iter(self.loaders), plan), plan, self.loaders[0])

    def predict_answers(self) -> list[str]:
        return decode_answers(self._best_answers[0], self.questions, self.predictor.answers)

    def get_confidence(self) -> np.ndarray:
        """Return the score of each question's predicted answer, in [0, 1]."""
        return self._best_answers[1]

    @cached_property
    def question_scores(self) -> tuple[Sequence[str], Tensor]:
        """The candidate answers and their scores, in a session of one question."""
        return _score_question(self.predictor, self.loaders)

    def draw_answer(self, path: str | Path | None = None, top: int = 5) -> "Picture":
        """Draw the figure of a session of one question, with its `top` answers. Save it if `path` is set."""
        from relvqa.evaluation.attention_maps import build_panel  # Matplotlib is slow to import
        from relvqa.explain.answer_figure import draw_answer, draw_ensemble

        (question,) = self.questions.texts.to_list()
        display_names = get_display_names(self.predictor.answers)
        answers = {
            display_names.get(name, name): score for name, score in select_top(*self.question_scores, top).items()
        }
        members = list(zip(self.predictor.runs, self.loaders, strict=True))
        panels = [build_panel(run, loader, question, self.photo) for run, loader in members]
        if len(panels) == 1:
            picture = draw_answer(panels[0], answers, self.predictor.caveats)
        else:
            for (run, loader), panel in zip(members, panels, strict=True):
                ((answer, score),) = select_top(*_score_question(run, [loader]), top=1).items()
                panel.caption = f"Alone it answers: {display_names.get(answer, answer)} ({score:.0%})"
            picture = draw_ensemble(panels, answers, self.predictor.caveats)
        if path is not None:
            picture.save(path)
        return picture

    def compute_embeddings(self) -> tuple[Tensor, Tensor, Tensor]:
        run = self.predictor.runs[0]
        assert isinstance(run.model, Matcher)
        return embed_split(run.model, self.loaders[0], run.precision)


class Predictor(nn.Module):
    """A trained run or an ensemble. It maps a batch of `VQADataset(..., like=predictor)` to an `Output`."""

    answers: list[str]
    answer_keys: list[str]
    runs: list[LoadedRun]
    caveats: list[str]  # reported with every score and answer

    def predict_scores(self, loaders: Iterator[BatchLoader], plan: Sequence[np.ndarray]) -> Iterator[Tensor]:
        """Yield scores [rows, answers] for each array of rows in `plan`. Takes one of `loaders` for each run."""
        raise NotImplementedError

    def open_dataset(self, **overrides: Any) -> DatasetSplits:
        """Open the training dataset. `overrides` replace its `data`, `dataset` and `regions` options."""
        return open_run_dataset(self.runs[0].record, **overrides)

    def open_images(self, path: str | Path) -> DatasetSplits:
        """Open the images at `path`: a data directory, or region files without questions."""
        config = DataConfig(data=str(path))
        if find_benchmarks(index_data_directory(config), config, required=False):
            return self.open_dataset(data=path)
        return open_images(path)

    @property
    def dataset_spec(self) -> DatasetSpec:
        """The preprocessing settings that `VQADataset(like=...)` copies."""
        run = self.runs[0]
        record = run.record
        return DatasetSpec(
            config=replace(record.config, features=record.features),
            task=record.sizes.task,
            vocabulary=run.vocabulary,
            semantics=get_run_semantics(record, run.directory.load_classifier()),
            grid=run.model.reads_grid,
            labels=record.labels,
            feature_scale=record.feature_scale,
            stored_features=(record.stored_channels, record.extractor),
        )

    @cached_property
    def training_dataset(self) -> DatasetSplits:
        return self.open_dataset()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached dataset, whose features pickling would copy."""
        return {name: value for name, value in super().__getstate__().items() if name != "training_dataset"}

    def create_session(self, dataset: DatasetSplits, questions: Questions) -> InferenceSession:
        return InferenceSession(self, [run.create_loader(dataset, questions) for run in self.runs], dataset)

    def list_input_paths(self, dataset: DatasetSplits | None) -> Iterator[Path]:
        """Yield the input files and directories, which no output may overwrite."""
        for run in self.runs:
            yield from list_input_paths(run.record.config, dataset)

    def ask(
        self,
        image: ImageInput,
        question: str,
        top: int = 5,
        choices: Sequence[str] = (),
        picture: str | Path | None = None,
        dataset: DatasetSplits | None = None,
        detector: str | None = None,
        backbone: str | None = None,
    ) -> dict[str, float]:
        """Return the `top` answers to `question` and their scores.

        Args:
            image: a photo, as a path or a PIL image; an image id in `dataset`, which defaults to the training
                dataset; or a PyG `Data`, such as an edited item of `VQADataset(..., like=self)`.
            choices: restricts the answers to these.
            picture: the file in which to save the figure of `draw_answer`.
            detector, backbone: the new paths of the run's pretrained networks, if they have moved.
        """
        photo = resolve_photo(image)
        if isinstance(photo, Path) and picture is not None and Path(picture).exists() and photo.samefile(picture):
            raise InputError(f"{picture}: is the photo itself; give the picture another name")
        session = self._open_question(photo or image, question, choices, dataset, detector, backbone)
        answers = select_top(*session.question_scores, top)
        if picture is not None:
            with guard_output_file(picture, lambda: self.list_input_paths(session.dataset)):
                session.draw_answer(picture, top)
        return answers

    def draw_answer(
        self, image: ImageInput, question: str, top: int = 5, choices: Sequence[str] = (), **sources: Any
    ) -> "Picture":
        """Return the figure of the answer. `sources` are the `dataset`, `detector` and `backbone` of `ask`."""
        return self._open_question(resolve_photo(image) or image, question, choices, **sources).draw_answer(top=top)

    def _open_question(
        self,
        image: ImageInput | PhotoSource,
        question: str,
        choices: Sequence[str],
        dataset: DatasetSplits | None = None,
        detector: str | None = None,
        backbone: str | None = None,
    ) -> InferenceSession:
        """`image` is a photo if it is a `PhotoSource`, so a str is an image id."""
        run = self.runs[0]
        validate_question(question, run.vocabulary, all(member.record.text_encoder for member in self.runs))
        if isinstance(choices, str):
            raise InputError(f"choices: expected a list of answers, got the str {choices!r}")
        record = Question(0, "", question, choices=[str(choice) for choice in choices])
        if isinstance(image, Path | PhotoBytes):
            from relvqa.vision.extract import extract_photo

            if dataset is not None:
                raise InputError(f"--data is for looking up an image id, and {image} is a photo")
            store = extract_photo(image, run.record.extractor, run.description, run.device, detector, backbone)
            dataset = open_images(store)
            session = self.create_session(dataset, self._create_questions(record, dataset.regions.ids[0]))
            session.photo = image
        elif detector or backbone:
            raise InputError("--detector and --backbone are for reading a photo, and the image is an id or a Data")
        elif isinstance(image, Data):
            session = self._open_item(image, record, dataset)
        else:
            session = self._open_image_id(image, record, dataset or self.training_dataset)
        if record.choices and not session.question_scores[1].any():
            raise InputError(describe_unknown_choices(record.choices))
        return session

    def _create_questions(self, record: Question, image_id: str) -> Questions:
        questions = Questions.from_records([record._replace(image=image_id)], "the question")
        return questions.retokenize(self.runs[0].vocabulary.word_pattern)

    def _open_image_id(self, image: object, record: Question, dataset: DatasetSplits) -> InferenceSession:
        image_id = dataset.regions.resolver.resolve(image, "the question")
        if re.search(f"{PHOTO_SUFFIX}$", str(image).lower()) and image_id not in dataset.regions.index:
            raise InputError(f"{image}: no such photo, and no such image in {dataset.regions.origin}")
        dataset.regions.find_image(image)
        session = self.create_session(dataset, self._create_questions(record, image_id))
        for run in self.runs:
            run.require_matching_features(dataset, image_id)
        return session

    def _open_item(self, item: Data, record: Question, dataset: DatasetSplits | None) -> InferenceSession:
        """The image of `dataset` that has the item's `image_id`, if any, supplies the unedited item and the photo."""
        image_id = str(item.get("image_id", "unnamed"))
        questions = self._create_questions(record, image_id)
        if "image_id" in item:
            dataset = dataset or self.training_dataset
        originals: Sequence[BatchLoader | None] = [None] * len(self.runs)
        photo = None
        if dataset is not None and image_id in dataset.regions.index:
            originals = self.create_session(dataset, questions).loaders
            photo = dataset.regions.find_photo(dataset.regions.index[image_id])
        members = zip(self.runs, originals, strict=True)
        loaders = [create_item_loader(run, item, questions, original) for run, original in members]
        return InferenceSession(self, loaders, dataset, photo)


def _score_question(model: Predictor | LoadedRun, loaders: list[BatchLoader]) -> tuple[Sequence[str], Tensor]:
    choices = loaders[0].questions.choices
    scores = next(model.predict_scores(iter(loaders), [np.zeros(1, np.int64)]))[0]
    return model.answers if choices is None else choices.to_list(), scores

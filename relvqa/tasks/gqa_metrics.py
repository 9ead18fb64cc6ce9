"""GQA's metrics other than accuracy, as its `eval.py` computes them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from relvqa.data.formats.gqa_annotations import ChoicesRecord, QuestionRecord, SceneRecord, ScoringFiles, read_records
from relvqa.utils.errors import InputError, format_list

_COMMON_ANSWERS = "color", "material", "shape"  # the choices of a question about what two objects have in common


def _to_mean_percent(scores: Sequence[float]) -> float:
    return round(sum(scores) / len(scores) * 100, 2)


def compute_chi_square(expected: Counter[str], observed: Counter[str]) -> float:
    """As in `eval.py`, an answer that is not in `expected` has no term."""
    return sum((observed[answer] - count) ** 2 / count for answer, count in expected.items())


def compute_grounding(attention: np.ndarray, object_boxes: np.ndarray) -> float:
    """The sum over regions r and objects o of weight_r * area(r & o) / area(r). An empty region contributes 0.

    Shapes: attention [regions, 5], each a box and its weight; object_boxes [objects, 4]
    """
    boxes = attention[:, None, :4].astype(np.float64)
    overlaps = np.minimum(boxes[..., 2:], object_boxes[:, 2:]) - np.maximum(boxes[..., :2], object_boxes[:, :2])
    intersections = overlaps.clip(min=0).prod(2)
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(2)
    return float((attention[:, 4:] * intersections / np.where(areas > 0, areas, 1)).sum())


@dataclass
class GQAScorer:
    """Each `_score_*` method raises an `InputError` if its metric is unavailable, and the result gives the message.

    Args:
        predictions: The predicted answer to each scored question, by id.
        predict_entailed: Returns the available predictions for some other questions, by id.
        read_attention: Yields each scored question's id and its attention [regions, 5], with boxes in [0, 1].
    """

    files: ScoringFiles
    predictions: Mapping[str, str]
    predict_entailed: Callable[[Mapping[str, QuestionRecord]], Mapping[str, str]]
    read_attention: Callable[[], Iterable[tuple[str, np.ndarray]]] | None = None
    _scores: dict[str, float] = field(default_factory=dict, init=False)

    def compute_scores(self) -> dict[str, Any]:
        """The available metrics, and under `unavailable_metrics` the reason for each of the others."""
        reasons: dict[str, str] = {}
        for names, score_metrics in (
            (["consistency"], self._score_consistency),
            (["validity", "plausibility"], self._score_choices),
            (["distribution"], self._score_distribution),
            (["grounding"], self._score_grounding),
        ):
            try:
                score_metrics()
            except InputError as error:
                reasons |= dict.fromkeys(names, str(error))
        return self._scores | {"unavailable_metrics": reasons}

    @cached_property
    def _records(self) -> dict[str, QuestionRecord]:
        return dict(read_records(self.files.questions, self.predictions, QuestionRecord))

    def _get_annotations(self, name: str) -> dict[str, Any]:
        """The field `name` of each scored question's record."""
        values = {id_: getattr(self._records.get(id_), name, None) for id_ in self.predictions}
        if missing_count := sum(value is None for value in values.values()):
            raise InputError(f"{missing_count:,} of {len(values):,} questions have no `{name}` field")
        return values

    def _score_consistency(self) -> None:
        """The accuracy on the questions that a correctly answered question entails, averaged over the latter."""
        groups = [
            [other_id for other_id in entailed_ids if other_id != id_]
            for id_, entailed_ids in self._get_annotations("entailed").items()
            if self.predictions[id_] == self._records[id_].answer
        ]
        if not any(groups):
            raise InputError("no correctly answered question entails another")
        is_correct = {id_: self.predictions[id_] == record.answer for id_, record in self._records.items()}

        def average_groups(id_groups: Iterable[list[str]]) -> float:
            return _to_mean_percent([sum(is_correct[id_] for id_ in ids) / len(ids) for ids in id_groups if ids])

        try:
            is_correct |= self._score_entailed(sorted({id_ for ids in groups for id_ in ids} - is_correct.keys()))
        except InputError as error:
            scored_groups = [[id_ for id_ in ids if id_ in is_correct] for ids in groups]
            if not any(scored_groups):
                raise
            self._scores["partial_consistency"] = average_groups(scored_groups)
            raise InputError(
                f"{error}. Partial consistency is not GQA's metric: it counts only the entailments between scored "
                f"questions, {sum(map(len, scored_groups)):,} of {sum(map(len, groups)):,}"
            ) from error
        self._scores["consistency"] = average_groups(groups)

    def _score_entailed(self, ids: list[str]) -> dict[str, bool]:
        """Whether each of the unscored questions `ids` is answered correctly."""
        records = dict(read_records(self.files.questions, ids, QuestionRecord))
        if missing_count := len(ids) - len(records):
            name = f"{self.files.tier}_all_questions.json"
            raise InputError(f"{missing_count:,} entailed questions are missing; GQA has them in {name}")
        predictions = self.predict_entailed(records) if records else {}
        if missing_ids := [id_ for id_ in ids if id_ not in predictions]:
            raise InputError(f"{len(missing_ids):,} entailed questions have no prediction: {format_list(missing_ids)}")
        return {id_: predictions[id_] == record.answer for id_, record in records.items()}

    def _score_choices(self) -> None:
        if not self.files.choices:
            raise InputError(f"GQA's {self.files.tier}_choices.json was not found")
        types = self._get_annotations("types")
        if any(item.detailed is None for item in types.values()):
            raise InputError("some questions have no `types.detailed` field")
        is_valid, is_plausible = [], []
        for id_, choices in read_records(self.files.choices, self.predictions, ChoicesRecord):
            is_common = "Common" in types[id_].detailed
            is_valid.append(self.predictions[id_] in (_COMMON_ANSWERS if is_common else choices.valid))
            is_plausible.append(self.predictions[id_] in (_COMMON_ANSWERS if is_common else choices.plausible))
        if missing_count := len(types) - len(is_valid):
            raise InputError(f"{format_list(self.files.choices)}: lacks {missing_count:,} of {len(types):,} questions")
        self._scores |= {"validity": _to_mean_percent(is_valid), "plausibility": _to_mean_percent(is_plausible)}

    def _score_distribution(self) -> None:
        """The chi-square of the predicted answer counts in each global group, weighted by group size, over 100."""
        expected: dict[str, Counter[str]] = defaultdict(Counter)
        observed: dict[str, Counter[str]] = defaultdict(Counter)
        for id_, groups in self._get_annotations("groups").items():
            if groups.global_group is not None:
                expected[groups.global_group][self._records[id_].answer] += 1
                observed[groups.global_group][self.predictions[id_]] += 1
        if not expected:
            raise InputError("no question has a global group")
        total = sum(compute_chi_square(counts, observed[name]) * counts.total() for name, counts in expected.items())
        self._scores["distribution"] = round(total / sum(counts.total() for counts in expected.values()) / 100, 2)

    def _score_grounding(self) -> None:
        if self.read_attention is None:
            raise InputError("a results file has no attention; use `relvqa evaluate`")
        object_boxes = self._read_object_boxes()
        scores = [compute_grounding(attention, object_boxes[id_]) for id_, attention in self.read_attention()]
        self._scores["grounding"] = _to_mean_percent(scores)

    def _read_object_boxes(self) -> dict[str, np.ndarray]:
        """The box of each reference in a question and its full answer, repeats included.

        `eval.py` never adds the whole image for a question about the scene: it looks for "scene" among a step's keys.
        """
        references = self._get_annotations("annotations")
        image_ids = {id_: str(record.image_id) for id_, record in self._records.items()}
        scenes = dict(read_records(self.files.scenes, image_ids.values(), SceneRecord))
        if missing_ids := sorted(set(image_ids.values()) - scenes.keys()):
            raise InputError(f"{len(missing_ids):,} images have no scene graph: {format_list(missing_ids)}")
        object_boxes = {}
        for id_, image_id in image_ids.items():
            scene = scenes[image_id]
            object_ids = references[id_].list_object_ids()
            if unknown_ids := sorted(set(object_ids) - scene.objects.keys()):
                raise InputError(f"image {image_id} lacks objects of question {id_}: {format_list(unknown_ids)}")
            if min(scene.width, scene.height) <= 0:
                raise InputError(f"the scene graph of image {image_id} has size {scene.width:g} x {scene.height:g}")
            object_boxes[id_] = np.array(list(map(scene.get_normalized_box, object_ids))).reshape(-1, 4)
        return object_boxes

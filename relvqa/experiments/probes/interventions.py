"""The built-in interventions: the controls, mirroring, and the removal of an edge label."""

from dataclasses import dataclass, replace

from relvqa.config import Control
from relvqa.data.augment import swap_left_right, swap_question_sides
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.store import to_mirrored_id
from relvqa.experiments.probes.inputs import RunInputs, relabel_edges
from relvqa.experiments.probes.regions import mirror_regions
from relvqa.tasks.base import has_box_choices
from relvqa.utils.errors import InputError, format_list

LABEL_PREFIX = "without:"
CONTROL_DESCRIPTIONS: dict[Control, str] = {
    "no-edges": "only the self-loops remain",
    "shuffled-edges": "the same graph on permuted regions",
    "shuffled-labels": "the labels are permuted among the edges",
    "reversed-edges": "each edge's subject and object are exchanged",
    "no-boxes": "all boxes are equal; the edges remain",
    "no-relations": "no edges, and all boxes are equal",
}


class InapplicableProbeError(InputError):
    """A probe has no meaning for a run."""


class Intervention:
    """A change to a run's inputs."""

    name: str
    description: str
    swaps_sides = False  # whether "left" and "right" are exchanged in the questions and answers

    def create_loaders(self, members: list[RunInputs]) -> list[BatchLoader]:
        """Return a loader of the modified inputs for each run of an ensemble, or for a single run."""
        raise NotImplementedError


@dataclass
class ControlIntervention(Intervention):
    """The inputs of `train --control`."""

    control: Control

    def __post_init__(self) -> None:
        self.name = self.control
        self.description = CONTROL_DESCRIPTIONS[self.control]

    def create_loaders(self, members: list[RunInputs]) -> list[BatchLoader]:
        if not any(map(self._affects_run, members)):
            inputs = {"no-boxes": "boxes", "no-relations": "boxes or labeled edges"}.get(self.control, "labeled edges")
            raise InapplicableProbeError(f"the model reads no {inputs}")
        return [self._create_loader(member) if self._affects_run(member) else member.loader for member in members]

    def _affects_run(self, member: RunInputs) -> bool:
        if self.control == "no-boxes":
            return member.reads_boxes
        return member.reads_edges or (self.control == "no-relations" and member.reads_boxes)

    def _create_loader(self, member: RunInputs) -> BatchLoader:
        if (control := member.run.record.config.control) != "none":
            raise InapplicableProbeError(f"the run was trained with --control {control}, and controls do not combine")
        try:
            graph = member.open_graph(member.regions, member.opened_semantics, self.control)
            return member.create_loader(member.loader.questions, member.regions, graph)
        except InputError as error:  # as `train` would refuse this control
            raise InapplicableProbeError(str(error)) from error


@dataclass
class MirrorIntervention(Intervention):
    """The mirrored image, with the graph that the run would have been given for it."""

    swaps_sides: bool = False

    def __post_init__(self) -> None:
        self.name = "mirror-swapped" if self.swaps_sides else "mirror"
        text = '"left" and "right" are exchanged in questions and answers' if self.swaps_sides else "the text is not"
        self.description = f"the image is mirrored, and {text}"

    def create_loaders(self, members: list[RunInputs]) -> list[BatchLoader]:
        if not any(member.reads_boxes or member.reads_edges or _has_stored_mirrors(member) for member in members):
            raise InapplicableProbeError("the model reads no boxes or labeled edges")
        if has_box_choices(members[0].loader.questions):
            raise InapplicableProbeError("the choices are boxes")
        return list(map(self._create_loader, members))

    def _create_loader(self, member: RunInputs) -> BatchLoader:
        record = member.run.record
        questions = swap_question_sides(member.loader.questions) if self.swaps_sides else member.loader.questions
        if record.semantic_source == "stored" or (
            record.config.graph == "spatial" and record.config.graph_options.get("stored")
        ):
            raise InapplicableProbeError("stored adjacency matrices have unnamed labels, and cannot be rebuilt")
        if _has_stored_mirrors(member):
            questions = replace(questions, images=questions.images.map_strings(to_mirrored_id))
            regions = member.select_regions(questions)
        elif member.regions.kind == "grid" or member.run.model.reads_grid:
            raise InapplicableProbeError("grid features need a store from `relvqa extract --mirror`")
        elif not member.regions.has_boxes:
            raise InapplicableProbeError("the regions have no boxes")
        else:
            regions = mirror_regions(member.regions)
        if not _has_fixed_predicates(member):
            return member.create_loader(questions, regions, member.open_graph(regions, member.semantics))
        loader = member.create_loader(questions, regions, member.open_graph(regions, member.opened_semantics))
        return relabel_edges(loader, swap_left_right)


def _has_fixed_predicates(member: RunInputs) -> bool:
    """Whether the semantic edges are read from scene graphs, which cannot be rebuilt for another image."""
    return member.run.record.semantic_source in ("scenes", "file")


def _has_stored_mirrors(member: RunInputs) -> bool:
    """Whether regions extracted from the mirrored photos are stored, and the run can build its graph on them."""
    index = member.loader.stored_regions.index
    is_stored = all(to_mirrored_id(image_id) in index for image_id in member.loader.questions.images.table)
    return is_stored and not _has_fixed_predicates(member)


@dataclass
class LabelRemoval(Intervention):
    """Removes the edges whose label is `label`."""

    label: str

    def __post_init__(self) -> None:
        self.name = LABEL_PREFIX + self.label
        self.description = f'the edges labeled "{self.label}" are removed'

    def create_loaders(self, members: list[RunInputs]) -> list[BatchLoader]:
        if any(member.graph.learned for member in members):
            raise InapplicableProbeError("a learned builder makes the edges inside the model")
        labels = [label for member in members if member.reads_edges for label in member.graph.labels[1:]]
        if not labels:
            raise InapplicableProbeError("the model reads no labeled edges")
        if self.label not in labels:
            raise InapplicableProbeError(f"the model's edge labels are {format_list(labels)}")
        return [
            relabel_edges(member.loader, lambda label: None if label == self.label else label) for member in members
        ]

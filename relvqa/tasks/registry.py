"""The tasks by name, and the choice of a task for a model and a dataset."""

from relvqa.data.dataset import DatasetSplits
from relvqa.models import VQAModel
from relvqa.tasks.base import Task
from relvqa.tasks.choice import Choice
from relvqa.tasks.matching import Matching
from relvqa.tasks.open import Open
from relvqa.tasks.pointing import Pointing
from relvqa.utils.errors import InputError

# In order of precedence: a model gets the first of its tasks that is applicable to the questions.
TASKS: dict[str, Task] = {task.name: task for task in (Matching(), Pointing(), Choice(), Open())}


def list_tasks(model: type[VQAModel]) -> list[Task]:
    return [task for name, task in TASKS.items() if name in model.tasks]


def reads_captions(model: type[VQAModel]) -> bool:
    return any(task.reads_captions for task in list_tasks(model))


def choose_task(model: type[VQAModel], dataset: DatasetSplits) -> Task:
    questions = dataset.get_split("train")
    if dataset.benchmark.has_captions and not reads_captions(model):
        raise InputError(f"{questions.source}: holds captions, which need a matching model: pass --model mdan")
    candidates = list_tasks(model)
    if not candidates:
        raise InputError(f"{model.__name__}.tasks must name some of {', '.join(TASKS)}; got {model.tasks}")
    # If none is applicable, `validate_questions` of the last one raises the error.
    return next((task for task in candidates if task.is_applicable(questions)), candidates[-1])

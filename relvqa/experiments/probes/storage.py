"""`probes.json` in a run directory: the latest result for each split, with digests of what it was computed from."""

from pathlib import Path
from typing import Any

from relvqa.data.dataset import DatasetSplits
from relvqa.evaluation.base import InferenceSession
from relvqa.runs.split_digests import hash_split
from relvqa.utils.files import hash_values, read_json, write_json

_FILE_NAME = "probes.json"


def save_probes(
    run_path: Path, split: str, session: InferenceSession, dataset: DatasetSplits, result: dict[str, Any]
) -> None:
    entry = {"made_from": _hash_inputs(session, dataset), "result": result}
    write_json(run_path / _FILE_NAME, _read_entries(run_path) | {split: entry})


def read_current_probes(
    run_path: Path, split: str, session: InferenceSession, dataset: DatasetSplits
) -> dict[str, Any] | None:
    """Return the saved result for `split`, or None if there is none for the weights and data of `session`."""
    entry = _read_entries(run_path).get(split)
    return entry.get("result") if entry and entry.get("made_from") == _hash_inputs(session, dataset) else None


def _read_entries(run_path: Path) -> dict[str, dict[str, Any]]:
    path = run_path / _FILE_NAME
    return read_json(path, dict[str, dict[str, Any]]) if path.exists() else {}


def _hash_inputs(session: InferenceSession, dataset: DatasetSplits) -> dict[str, str]:
    predictor = session.predictor
    weights = (weight.float().cpu().numpy() for weight in predictor.state_dict().values())
    return {
        "weights": hash_values(*weights, getattr(predictor, "weights", None)),  # an ensemble also weights its members
        "data": hash_values([hash_split(loader, dataset) for loader in session.loaders]),
    }

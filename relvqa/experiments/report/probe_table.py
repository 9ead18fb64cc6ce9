"""The page's table of saved probes, as JSON values. `page/probes.js` reads it."""

from collections.abc import Sequence
from typing import Any

from relvqa.experiments.probes.result import NOTE

_MAX_TYPES_PER_TAG = 200


def build_probe_table(results: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """A row for each probe and a column for each probed run, or None if no run is probed.

    A cell has `effects` with an item for each of `subsets`, or else the `reason` why it has none.

    Args:
        results: Each run's result of `relvqa probe` on the same split, or None.
    """
    probed = {index: result for index, result in enumerate(results) if result is not None}
    if not probed:
        return None
    first = next(iter(probed.values()))
    types = [
        (tag, name)
        for tag, scores in first["by_type"].items()
        for name in sorted(scores, key=lambda name: -scores[name]["questions"])[:_MAX_TYPES_PER_TAG]
        if all(name in result["by_type"].get(tag, ()) for result in probed.values())  # the runs' tags may differ
    ]

    def list_subsets(values: dict[str, Any], *keys: str) -> list[dict[str, Any]]:
        subsets = [values, *(values["by_type"][tag][name] for tag, name in types)]
        return [{key: subset[key] for key in keys} for subset in subsets]

    def build_cell(result: dict[str, Any], name: str) -> dict[str, Any]:
        if name in result["probes"]:
            return {"effects": list_subsets(result["probes"][name], "accuracy", "difference", "p", "changed")}
        return {"reason": result["skipped"].get(name, "not run")}

    descriptions = {name: effect["description"] for run in probed.values() for name, effect in run["probes"].items()}
    names = dict.fromkeys(name for run in probed.values() for name in [*run["probes"], *run["skipped"]])
    return {
        "note": NOTE,
        "runs": list(probed),
        "subsets": ["all questions", *(f"{tag.replace('_', ' ')}: {name or '(none)'}" for tag, name in types)],
        "unmodified": [list_subsets(result, "accuracy", "questions") for result in probed.values()],
        "rows": [
            {
                "name": name,
                "description": descriptions.get(name, ""),
                "cells": [build_cell(result, name) for result in probed.values()],
            }
            for name in names
        ],
    }

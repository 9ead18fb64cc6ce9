"""Random data of VQA v2's shape, in ReGAT's download layout, for timing.

python benchmarks/synthetic.py DIRECTORY --images 82783 --questions 443757 --regions 36
"""

import argparse
import json
import pickle
from itertools import cycle
from pathlib import Path

import h5py
import numpy as np

WORDS, ANSWERS, CHANNELS, SIZE = 20_000, 3129, 2048, (640, 480)


def region_counts(images: int, regions: int | None, random: np.random.Generator) -> np.ndarray:
    """A fixed number, or with None the adaptive features' 10 to 100, 32 on average."""
    return np.full(images, regions) if regions else random.gamma(5, 6.4, images).round().clip(10, 100).astype(int)


def question_lengths(questions: int, random: np.random.Generator) -> np.ndarray:
    return (3 + random.poisson(3.5, questions)).clip(max=14)


def random_boxes(count: int, random: np.random.Generator) -> np.ndarray:
    corners = np.sort(random.random((count, 2, 2)), axis=1).reshape(count, 4)
    return (corners * np.tile(SIZE, 2)).astype(np.float32)


def write_regions(path: Path, ids: range, regions: int | None, random: np.random.Generator, semantic: bool) -> None:
    counts = region_counts(len(ids), regions, random)
    stops, pattern = counts.cumsum(), random.standard_normal((4096, CHANNELS), np.float32).clip(min=0)
    with h5py.File(path, "w") as file:
        features = file.create_dataset("image_features", (stops[-1], CHANNELS), np.float32)
        for start in range(0, stops[-1], len(pattern)):
            features[start : start + len(pattern)] = pattern[: stops[-1] - start]
        file["image_bb"] = boxes = random_boxes(stops[-1], random)
        file["spatial_features"] = np.pad(boxes / np.tile(SIZE, 2), ((0, 0), (0, 2))).astype(np.float32)
        file["pos_boxes"] = np.stack([stops - counts, stops], axis=1)
        if semantic:  # one pair in ten is related
            shape = len(ids), counts.max(), counts.max()
            file["semantic_adj_matrix"] = random.integers(1, 15, shape, np.uint8) * (random.random(shape) < 0.1)
    path.with_name(f"{path.stem}_imgid2idx.pkl").write_bytes(pickle.dumps({id_: row for row, id_ in enumerate(ids)}))


def write_questions(directory: Path, split: str, ids: range, count: int, random: np.random.Generator) -> None:
    questions, annotations, words = [], [], cycle(range(WORDS))
    for number, length in enumerate(question_lengths(count, random)):
        record = {"question_id": ids[0] * 100 + number, "image_id": ids[number % len(ids)]}
        questions.append(record | {"question": " ".join(f"w{next(words)}" for _ in range(length))})
        votes = [number % ANSWERS] * 7 + random.integers(ANSWERS, size=3).tolist()
        answers = [{"answer": f"a{a}", "answer_confidence": "yes", "answer_id": i} for i, a in enumerate(votes, 1)]
        annotations.append(record | {"answers": answers, "answer_type": "other", "question_type": f"t{number % 65}"})
    (directory / f"v2_OpenEnded_mscoco_{split}2014_questions.json").write_text(json.dumps({"questions": questions}))
    (directory / f"v2_mscoco_{split}2014_annotations.json").write_text(json.dumps({"annotations": annotations}))


def write_vqa(
    directory: Path, images: int, questions: int, regions: int | None, val_images: int = 128, semantic: bool = True
) -> Path:
    """Validation has five questions for each image."""
    directory.mkdir(parents=True)
    random = np.random.default_rng(0)
    splits = ("train", range(images), questions), ("val", range(images, images + val_images), 5 * val_images)
    for split, ids, count in splits:
        write_regions(directory / f"{split}.hdf5", ids, regions, random, semantic)
        write_questions(directory, split, ids, count, random)
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("--images", "--questions"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--regions", type=int, help="for each image; adaptive if omitted")
    write_vqa(**vars(parser.parse_args()), semantic=False)

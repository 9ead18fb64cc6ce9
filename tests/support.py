"""Small data sets in each format, written the way their publishers write them."""

import base64
import gzip
import json
import pickle
import re
import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import safetensors.torch
import torch

import relvqa
from relvqa.cli.main import run
from relvqa.data.batching.batch import Batch
from relvqa.data.store import Image
from relvqa.graphs.spatial import compute_spatial_labels
from relvqa.utils.blocks import group_by_size
from relvqa.utils.packing import Segments, Sequences

ROOT = Path(__file__).parent.parent
TINY = {
    "size": "small",
    "epochs": 2,
    "batch_size": 32,
    "device": "cpu",
    "precision": "32",
    "options": {"channels": 16, "word_channels": 8},
}
TINY_FLAGS = [
    "--size",
    "small",
    "--epochs",
    "2",
    "--batch-size",
    "32",
    "--device",
    "cpu",
    "--precision",
    "32",
    "--options.channels",
    "16",
]


def run_command(capsys, *arguments):
    """Run the command in this process, and return its JSON."""
    capsys.readouterr()
    run([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def run_examples(page):
    """The Python and console blocks of a page of the manual, after writing the files that it shows.

    Each command must write the outputs that it names.
    """
    namespace, block = {}, re.compile(r"(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
    for file, language, text in block.findall((ROOT / "docs" / f"{page}.md").read_text()):
        if file:
            Path(file).parent.mkdir(exist_ok=True)
            Path(file).write_text(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "console":
            for line in text.splitlines():
                arguments = shlex.split(line)[1:]
                run(arguments)
                for flag, value in pairwise(arguments):
                    assert (
                        flag not in ("--out", "--picture", "--results", "--predictions") or Path(value).stat().st_size
                    )


def read_report_content(path="report.html"):
    packed = re.search('id="content"[^>]*>([^<]*)<', Path(path).read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def load_weights(run_directory):
    return safetensors.torch.load_file(Path(run_directory) / "weights.safetensors")


def have_same_weights(a, b):
    a, b = load_weights(a), load_weights(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def dump_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def random_boxes(count, generator=None):
    corner = torch.rand(count, 2, generator=generator) * 300
    return torch.cat([corner, corner + 5 + torch.rand(count, 2, generator=generator) * 170], dim=1)


def random_images(count=12, width=6, regions=None, seed=0, first_id=1):
    generator = torch.Generator().manual_seed(seed)
    images = []
    for id_ in range(first_id, first_id + count):
        size = regions or int(torch.randint(1, 6, (), generator=generator))
        features = torch.rand(size, width, generator=generator).numpy()
        images.append(Image(id_, features, random_boxes(size, generator).numpy(), (640, 480)))
    return images


def write_ban(path, images, fixed=False, index_directory=None, matrices=None, **storage):
    path.parent.mkdir(parents=True, exist_ok=True)
    join = np.stack if fixed else np.concatenate
    boxes = join([image.boxes for image in images])
    scaled = join([image.boxes / np.tile(image.size, 2) for image in images])
    with h5py.File(path, "w") as file:
        file.create_dataset("image_features", data=join([image.features for image in images]), **storage)
        file["image_bb"] = boxes
        file["spatial_features"] = np.concatenate([scaled, scaled[..., 2:] - scaled[..., :2]], -1).astype("f4")
        if not fixed:
            stops = np.cumsum([len(image.features) for image in images])
            file["pos_boxes"] = np.stack([np.r_[0, stops[:-1]], stops], 1).astype("i4")
        file.update(matrices or {})
    index = (index_directory or path.parent) / f"{path.stem}_imgid2idx.pkl"
    index.parent.mkdir(exist_ok=True)
    index.write_bytes(pickle.dumps({image.id: row for row, image in enumerate(images)}))
    return index


def vqa_records(image_ids, seed=0):
    """Questions and annotations, three for each image."""
    random = np.random.default_rng(seed)
    kinds = [
        ("Is it on the left?", "is it", "yes/no", ["yes", "no"]),
        ("How many dogs?", "how many", "number", ["1", "2", "3"]),
        ("What color is it?", "what color", "other", ["red", "blue"]),
    ]
    questions, annotations = [], []
    for image in image_ids:
        for number, (text, kind, answer_type, choices) in enumerate(kinds):
            ids = {"question_id": image * 1000 + number, "image_id": image}
            votes = [str(random.choice(choices))] * 8 + random.choice(choices, 2).tolist()
            questions.append(ids | {"question": text})
            answers = [{"answer": answer, "answer_id": i} for i, answer in enumerate(votes, 1)]
            annotations.append(ids | {"answers": answers, "question_type": kind, "answer_type": answer_type})
    return questions, annotations


def write_vqa(directory, train=range(1, 9), val=range(9, 13), test=()):
    for split, ids in (("train2014", train), ("val2014", val), ("test2015", test)):
        questions, annotations = vqa_records(ids)
        if questions:
            dump_json(directory / f"Questions/v2_OpenEnded_mscoco_{split}_questions.json", {"questions": questions})
        if questions and split != "test2015":
            dump_json(directory / f"Answers/v2_mscoco_{split}_annotations.json", {"annotations": annotations})
    return directory


def write_vqacp(directory, image_ids, test_seed=0):
    """Every third question is a test question, whose answers `test_seed` decides."""
    for split, seed in (("train", 0), ("test", test_seed)):
        for name, records in zip(("questions", "annotations"), vqa_records(image_ids, seed), strict=True):
            split_records = [r for r in records if ((r["question_id"] + r["image_id"]) % 3 == 0) == (split == "test")]
            dump_json(directory / f"vqacp_v2_{split}_{name}.json", split_records)
    return directory


def random_samples(counts, lengths, channels=12, words=20):
    return [
        {"x": torch.randn(count, channels), "box": random_boxes(count), "tokens": torch.randint(words, (length,))}
        for count, length in zip(counts, lengths, strict=True)
    ]


def collate_samples(samples, width=1, groups=None):
    """A `Batch` with the spatial graph. `width` forces extra padding."""
    counts, lengths = (np.array([len(sample[key]) for sample in samples]) for key in ("x", "tokens"))
    groups = groups or group_by_size(counts)
    x, box, tokens = (torch.cat([sample[key] for sample in samples]) for key in ("x", "box", "tokens"))
    regions, size = Segments.from_counts(counts, groups, width), torch.tensor([[640.0, 480.0]]).repeat(len(samples), 1)
    pairs = regions.list_pairs()
    types = compute_spatial_labels(box, regions.spread(size), *pairs)
    sequences = Sequences.from_segments(Segments.from_counts(lengths, groups, width), static=width > 1)
    return Batch(x, None, box, size, regions, tokens, sequences, pairs, types, None, None)


def build_model(name, **options):
    torch.manual_seed(0)
    return relvqa.create_model(name, size="small", words=20, answers=7, region_channels=12, **options).eval()


def are_different(a, b):
    return not torch.allclose(a, b, atol=1e-5)


def randomize_features(batch):
    return replace(batch, features=torch.randn_like(batch.features))

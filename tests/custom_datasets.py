"""Small custom datasets, with random answers unless a test sets them."""

import csv
from pathlib import Path

import numpy as np
from support import random_images

from relvqa.data.store import write_store

COLORS = ["red", "green", "blue", "black"]


def make_rows(images, text="What colour is it?"):
    answers = np.random.default_rng(0).choice(COLORS, 1000)
    return [(image, text, answers[image % 1000]) for image in images]


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("image_id", "question", "answer"), *rows])


def write_dataset(directory, train, val, images=None):
    """`train` and `val` are rows. Without `images`, the ids from 0 to 39 get random regions."""
    write_rows(f"{directory}/train.csv", train)
    write_rows(f"{directory}/val.csv", val)
    Path(directory, "dataset.yaml").write_text("train: train.csv\nval: val.csv\n")
    write_store(f"{directory}/regions.h5", images or random_images(40, regions=3, first_id=0))
    return str(directory)


def write_overfitting_dataset(directory):
    """Val contradicts a pattern of the training split, so validation accuracy falls during training."""
    train = [(image, "What is it?", "red") for image in range(30)]
    train += [(image, "And this one?", "blue" if image < 20 else "red") for image in range(30)]
    return write_dataset(directory, train, [(image, "And this one?", "red") for image in range(30, 40)])

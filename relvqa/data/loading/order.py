"""The assignment of questions to batches."""

from collections.abc import Iterator

import numpy as np

from relvqa.utils.ragged import compute_offsets

_MAX_EVALUATION_PAIRS = 2**19  # bounds the memory of a batch of large images


def plan_training_batches(
    questions: int, batch_size: int, seed: int, epoch: int, pairs: np.ndarray | None = None
) -> list[np.ndarray]:
    """Shuffle `questions` indices into batches, seeded by `seed` and `epoch`. `pairs` [P, 2] stay adjacent."""
    generator = np.random.default_rng([seed, epoch])
    if pairs is None or len(pairs) == 0:
        order = generator.permutation(questions)
    else:
        # An even batch size never splits a pair. The other questions are paired at random.
        pairs = pairs[(np.bincount(pairs.ravel())[pairs] == 1).all(1)]
        singles = generator.permutation(np.setdiff1d(np.arange(questions), pairs))
        paired_count = len(singles) // 2 * 2
        all_pairs = np.concatenate([pairs, singles[:paired_count].reshape(-1, 2)])
        order = np.concatenate([generator.permutation(all_pairs).ravel(), singles[paired_count:]])
    return np.split(order, range(batch_size, questions, batch_size))


def plan_evaluation_batches(images: np.ndarray, counts: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Batch the questions by region count and image, to minimize padding. `counts` is indexed by `images`."""
    order = np.lexsort((images, counts[images]))
    for rows in np.split(order, range(batch_size, len(order), batch_size)):
        chunk_index = compute_offsets(np.square(counts[images[rows]]))[:-1] // _MAX_EVALUATION_PAIRS
        yield from np.split(rows, np.flatnonzero(np.diff(chunk_index)) + 1)

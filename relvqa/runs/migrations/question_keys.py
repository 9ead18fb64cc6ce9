"""Format 2's text hashes. A `seen.npz` cannot be rehashed, and a run of any format may inherit one through `--init`."""

import numpy as np

from relvqa.data.leakage import hash_choice_sets, hash_strings
from relvqa.data.questions.questions import Questions


def list_former_text_hashes(questions: Questions) -> list[np.ndarray]:
    """Return the hashes without and with the choices. Format 2 kept inner punctuation, and the choices' spelling."""
    texts = ("".join(text.casefold().split()).rstrip("?.!\u3002\uff1f\u061f") for text in questions.texts.table)
    hashes = hash_strings(texts)[questions.texts.codes]
    return [hashes] if questions.choices is None else [hashes, hashes + hash_choice_sets(questions.choices, str)]

"""Arguments that Python callers pass to a loaded run."""

import numpy as np
import pytest

import relvqa
from relvqa.utils.errors import InputError

QUESTION = "What is the man riding?"


@pytest.fixture(scope="module")
def model(graph_runs):
    return relvqa.load(graph_runs["spatial"], "cpu")


def test_numpy_values_are_ids_and_choices(model):
    choices = model.answers[:2]
    assert model.ask(np.int64(3), QUESTION, choices=np.array(choices)) == model.ask(3, QUESTION, choices=choices)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": np.zeros((4, 4, 3))}, "a PIL image or a PyG Data, got ndarray"),
        ({"question": [QUESTION]}, "use relvqa.predict"),
        ({"choices": "yes"}, "expected a list of answers"),
    ],
)
def test_an_argument_of_another_type_is_refused(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.ask(**{"image": 3, "question": QUESTION} | arguments)


def test_predict_refuses_choices_that_are_all_unknown(model):
    known = (3, QUESTION, ["okapi", model.answers[0]])
    assert relvqa.predict(model, [known]).answers == [model.answers[0]]
    with pytest.raises(InputError, match="entry 1: the run knows none of the choices"):
        relvqa.predict(model, [known, (3, QUESTION, ["okapi", "quagga"])])

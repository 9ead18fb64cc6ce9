"""GloVe is taken from the data directory when the recipe calls for it, and a result without it has a caveat."""

import gzip
from pathlib import Path

import pytest
from support import load_weights, random_images, run_command, write_ban, write_vqa

import relvqa
from relvqa.runs.directory import RunDirectory
from relvqa.utils.errors import InputError

PAPER = {"data": "data", "options": {"channels": 16}, "epochs": 1, "lr": 1e-9, "device": "cpu", "precision": "32"}


@pytest.fixture(autouse=True)
def _data():
    write_vqa(Path("data"))
    write_ban(Path("data/train.hdf5"), random_images())


def write_glove(name, width, value=0.5):
    path = Path("data/glove", name)
    path.parent.mkdir(exist_ok=True)
    text = "".join(f"{word}{f' {value}' * width}\n" for word in ("dogs", "color")).encode()
    path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


def read_word_vector(result):
    row = RunDirectory(result["run"]).read_vocabulary().words.index("dogs")
    return load_weights(result["run"])["model.encoder.embedding.tables.0.weight"][row].tolist()


def has_glove_caveat(result):
    return any("departs" in caveat and "GloVe" in caveat for caveat in result["caveats"])


def test_the_file_of_the_models_width_is_used_and_named(capsys):
    write_glove("glove.6B.50d.txt", 50, 0.1)
    write_glove("glove.42B.300d.txt", 300, 0.2)
    write_glove("glove.6B.300d.txt.gz", 300, 0.3)
    result = relvqa.train(**PAPER)
    assert read_word_vector(result) == pytest.approx([0.3] * 300) and not has_glove_caveat(result)
    assert "glove.6B.300d.txt.gz, 300 wide" in capsys.readouterr().err.replace("\n", "")
    narrow = relvqa.train(**PAPER | {"options": {"channels": 16, "word_channels": 50}})
    assert read_word_vector(narrow) == pytest.approx([0.1] * 50)


def test_the_nearest_width_serves_unless_the_user_chose_one():
    write_glove("glove.6B.50d.txt", 50)
    write_glove("glove.6B.100d.txt", 100)
    assert read_word_vector(relvqa.train(**PAPER)) == pytest.approx([0.5] * 100)
    result = relvqa.train(**PAPER | {"options": {"channels": 16, "word_channels": 8}})
    assert len(read_word_vector(result)) == 8 and has_glove_caveat(result)


@pytest.mark.parametrize(
    ("settings", "labeled"),
    [({"glove": "none"}, True), ({"recipe": {"glove": False}}, True), ({"size": "small"}, False)],
)
def test_without_the_vectors_a_papers_recipe_is_labeled(settings, labeled):
    write_glove("glove.6B.300d.txt", 300)
    result = relvqa.train(**PAPER, **settings)
    assert len(set(read_word_vector(result))) > 1
    assert has_glove_caveat(result) == has_glove_caveat(relvqa.evaluate(result["run"])) == labeled


@pytest.mark.parametrize("settings", [{}, PAPER], ids=["bare", "repeated"])
def test_a_resumed_run_does_not_begin_to_use_them(settings):
    relvqa.train(**PAPER, out="run")
    Path("run/result.json").unlink()
    write_glove("glove.6B.300d.txt", 300)
    result = relvqa.train(**settings, out="run", resume=True)
    assert has_glove_caveat(result) and len(set(read_word_vector(result))) > 1


def test_a_finished_run_is_current_only_with_the_same_vectors():
    relvqa.train(**PAPER, out="without")
    write_glove("glove.6B.300d.txt", 300)
    with pytest.raises(InputError, match="out of date: --glove was unset"):
        relvqa.train(**PAPER, out="without", resume=True)
    assert has_glove_caveat(relvqa.train(**PAPER, out="without", resume=True, glove="none"))

    first = relvqa.train(**PAPER, out="with")
    assert relvqa.train(**PAPER, out="with", resume=True) == first
    write_glove("glove.6B.300d.txt", 300, 0.7)
    with pytest.raises(InputError, match="out of date: the word vectors differ"):
        relvqa.train(**PAPER, out="with", resume=True)


def test_check_lists_them_as_word_vectors(capsys):
    write_glove("glove.6B.300d.txt", 300)
    report = run_command(capsys, "check", "data")
    assert [Path(path).name for path in report["word_vectors"]] == ["glove.6B.300d.txt"]
    assert "passed_over" not in report

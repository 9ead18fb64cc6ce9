import json
import shutil

import pytest
import safetensors.torch
from support import load_weights, run_command

import relvqa
from relvqa.utils.errors import InputError

QUESTION = 3, "What is the man riding?"


def test_the_three_graphs_get_the_papers_weights_and_load_like_a_run(graph_runs, capsys):
    members = [graph_runs[name] for name in ("implicit", "semantic", "spatial")]
    result = run_command(capsys, "ensemble", *members, "--out", "all")
    assert result["weights"] == [0.3, 0.4, 0.3]
    member_scores = [relvqa.load(member).ask(*QUESTION, top=99) for member in members]
    expected = {
        answer: sum(w * scores[answer] for w, scores in zip([0.3, 0.4, 0.3], member_scores, strict=True))
        for answer in member_scores[0]
    }
    assert relvqa.load("all").ask(*QUESTION, top=99) == pytest.approx(expected, abs=1e-6)
    assert run_command(capsys, "evaluate", "all")["accuracy"] == result["scores"]["val"]["accuracy"]


def test_answers_are_aligned_by_name(graph_runs, tmp_path, capsys):
    copy = shutil.copytree(graph_runs["spatial"], tmp_path / "reversed")
    vocabulary, state = json.loads((copy / "vocabulary.json").read_text()), load_weights(copy)
    vocabulary["answers"].reverse()
    renamed, vocabulary["answers"][0] = vocabulary["answers"][0], "unicorn"
    (copy / "vocabulary.json").write_text(json.dumps(vocabulary))
    by_answer = "model.classifier.3", "model.matcher.answers"
    state = {name: value.flip(0) if name.startswith(by_answer) else value for name, value in state.items()}
    safetensors.torch.save_file(state, copy / "weights.safetensors")

    run_command(capsys, "ensemble", graph_runs["spatial"], copy, "--weights", 3, 1, "--out", "both")
    single_scores = relvqa.load(graph_runs["spatial"]).ask(*QUESTION, top=99)
    expected = single_scores | {renamed: single_scores[renamed] * 0.75, "unicorn": single_scores[renamed] * 0.25}
    assert relvqa.load("both").ask(*QUESTION, top=99) == pytest.approx(expected, abs=1e-6)


def test_fitted_weights_are_no_worse_on_val_than_any_member(graph_runs, capsys):
    fitted = run_command(capsys, "ensemble", *graph_runs.values(), "--fit")["scores"]["val"]["accuracy"]
    assert fitted >= max(relvqa.evaluate(run)["accuracy"] for run in graph_runs.values())


@pytest.mark.parametrize("member_weights", [[1], [0, 0], [2, -1]])
def test_bad_weights_are_refused(graph_runs, capsys, member_weights):
    with pytest.raises(InputError, match="--weights needs 2 numbers"):
        run_command(capsys, "ensemble", graph_runs["spatial"], graph_runs["implicit"], "--weights", *member_weights)

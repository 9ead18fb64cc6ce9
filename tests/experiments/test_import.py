"""`relvqa import`, against MCAN's equations written out on padded float64 tensors under OpenVQA's names."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import TINY, dump_json, random_images, run_command, write_ban, write_vqa
from torch import nn
from torch_geometric.loader import DataLoader

import relvqa
from relvqa.data.benchmarks import vqa
from relvqa.experiments.ensemble import create_ensemble
from relvqa.experiments.importing.run import import_checkpoint
from relvqa.runs.directory import RunDirectory
from relvqa.utils.errors import InputError

WIDTH, HEADS, LAYERS = 16, 8, 2
IRREGULAR_QUESTION = "What's the man\u2019s T-shirt/hat (1.5), is it red? " + "dogs " * 8
IRREGULAR_WORDS = ["whats", "the", "man\u2019s", "t", "shirt", "hat", "15", "is", "it", "red", *["dogs"] * 8]
VQA_WORDS = ["is", "it", "on", "the", "left", "how", "many", "dogs", "what", "color"]
WORDS = list(dict.fromkeys(["PAD", "UNK", "CLS", *VQA_WORDS, *IRREGULAR_WORDS, "genome"]))
ANSWERS = ["yes", "2", "red"]  # by first use; "blue" is too rare
IMAGES = random_images(14)


def create_random_state():
    state = {"embedding.weight": torch.randn(len(WORDS), 5)}
    state |= {f"lstm.{name}": 3 * weight for name, weight in nn.LSTM(5, WIDTH).state_dict().items()}

    def add_linear(name, inputs=WIDTH, outputs=WIDTH):
        state[f"{name}.weight"] = torch.randn(outputs, inputs) / inputs**0.5
        state[f"{name}.bias"] = torch.randn(outputs) / 4

    def add_norm(name, width=WIDTH):
        state[f"{name}.a_2"] = torch.rand(width) + 0.5
        state[f"{name}.b_2"] = torch.randn(width) / 4

    def add_mlp(name, hidden, outputs):
        add_linear(f"{name}.mlp.fc.linear", outputs=hidden)
        add_linear(f"{name}.mlp.linear", hidden, outputs)

    for stack, attentions in (("enc_list", ["mhatt"]), ("dec_list", ["mhatt1", "mhatt2"])):
        for unit in (f"backbone.{stack}.{depth}" for depth in range(LAYERS)):
            for attention in attentions:
                for part in ("q", "k", "v", "merge"):
                    add_linear(f"{unit}.{attention}.linear_{part}")
            for index in range(len(attentions) + 1):
                add_norm(f"{unit}.norm{index + 1}")
            add_mlp(f"{unit}.ffn", 3 * WIDTH, WIDTH)
    for pool in ("attflat_img", "attflat_lang"):
        add_mlp(pool, 7, 1)
        add_linear(f"{pool}.linear_merge", outputs=2 * WIDTH)
    add_linear("adapter.frcn_linear", inputs=6)
    add_norm("proj_norm", 2 * WIDTH)
    add_linear("proj", 2 * WIDTH, len(ANSWERS))
    return state


def compute_expected_logits(state, words, features):
    state = {name: tensor.double() for name, tensor in state.items()}

    def apply_linear(name, x):
        return x @ state[f"{name}.weight"].T + state[f"{name}.bias"]

    def apply_norm(name, x):
        centered = x - x.mean(-1, keepdim=True)
        deviation = (centered.square().sum(-1, keepdim=True) / (x.shape[-1] - 1)).sqrt()
        return state[f"{name}.a_2"] * centered / (deviation + 1e-6) + state[f"{name}.b_2"]

    def apply_mlp(name, x):
        return apply_linear(f"{name}.mlp.linear", apply_linear(f"{name}.mlp.fc.linear", x).relu())

    def apply_attention(name, x, y, padding):
        parts = zip("qkv", (x, y, y), strict=True)
        query, key, value = (
            apply_linear(f"{name}.linear_{part}", rows).view(len(rows), HEADS, -1) for part, rows in parts
        )
        scores = torch.einsum("ihd,jhd->hij", query, key) / (WIDTH / HEADS) ** 0.5 - 1e9 * padding
        return apply_linear(f"{name}.linear_merge", torch.einsum("hij,jhd->ihd", scores.softmax(2), value).flatten(1))

    def apply_pooling(name, x, padding):
        return apply_linear(f"{name}.linear_merge", (apply_mlp(name, x)[:, 0] - 1e9 * padding).softmax(0) @ x)

    tokens = torch.tensor(([WORDS.index(word if word in WORDS else "UNK") for word in words] + [0] * 14)[:14])
    padding = (tokens == 0).double()
    lstm = nn.LSTM(5, WIDTH).double()
    lstm.load_state_dict({name: state[f"lstm.{name}"] for name in lstm.state_dict()})
    y = lstm(state["embedding.weight"][tokens])[0]
    x = apply_linear("adapter.frcn_linear", torch.from_numpy(features).double())
    for unit in (f"backbone.enc_list.{depth}" for depth in range(LAYERS)):
        y = apply_norm(f"{unit}.norm1", y + apply_attention(f"{unit}.mhatt", y, y, padding))
        y = apply_norm(f"{unit}.norm2", y + apply_mlp(f"{unit}.ffn", y))
    for unit in (f"backbone.dec_list.{depth}" for depth in range(LAYERS)):
        x = apply_norm(f"{unit}.norm1", x + apply_attention(f"{unit}.mhatt1", x, x, 0))
        x = apply_norm(f"{unit}.norm2", x + apply_attention(f"{unit}.mhatt2", x, y, padding))
        x = apply_norm(f"{unit}.norm3", x + apply_mlp(f"{unit}.ffn", x))
    return apply_linear(
        "proj", apply_norm("proj_norm", apply_pooling("attflat_lang", y, padding) + apply_pooling("attflat_img", x, 0))
    ).detach()


@pytest.fixture
def state():
    """The weights in `mcan.pkl`, for the data in `data`."""
    write_vqa(Path("data"), test=[13, 14])
    write_ban(Path("data/all.hdf5"), IMAGES)
    for path in Path("data/Answers").iterdir():
        content = json.loads(path.read_text())
        for row, annotation in enumerate(content["annotations"]):
            annotation["multiple_choice_answer"] = "blue" if row == 8 else ["yes", "two", "Red."][row % 3]
        dump_json(path, content)
    test_file = Path("data/Questions/v2_OpenEnded_mscoco_test2015_questions.json")
    content = json.loads(test_file.read_text())
    content["questions"][0]["question"] = IRREGULAR_QUESTION
    dump_json(test_file, content)
    dump_json(Path("data/VG_questions.json"), {"questions": [{"question_id": "x", "question": "Is it Genome?"}]})
    torch.manual_seed(0)
    state = create_random_state()
    save_checkpoint(state)
    return state


def save_checkpoint(state, **settings):
    optimizer = {"state": {0: {"step": 1, "exp_avg": torch.ones(2)}}, "param_groups": [{"betas": (0.9, 0.98)}]}
    torch.save({"state_dict": state, "optimizer": optimizer, "lr_base": 1e-4, "epoch": 13}, "mcan.pkl", **settings)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_imported_run_reproduces_the_checkpoints_logits(state, prefix, capsys):
    save_checkpoint(
        {prefix + name: tensor for name, tensor in state.items()}, _use_new_zipfile_serialization=not prefix
    )
    assert run_command(capsys, "import", "mcan.pkl", "--data", "data", "--out", "run")["run"] == "run"
    run = relvqa.load("run", "cpu")
    assert run.answers == ANSWERS
    batch = next(iter(DataLoader(relvqa.VQADataset("data", "test", like=run), 2)))
    expected = [
        compute_expected_logits(state, words, IMAGES[12].features)
        for words in (IRREGULAR_WORDS, ["how", "many", "dogs"])
    ]
    torch.testing.assert_close(run(batch).logits.double(), torch.stack(expected), atol=1e-4, rtol=0)

    scores = compute_expected_logits(state, ["is", "it", "teal"], IMAGES[0].features).sigmoid().tolist()
    assert run.ask(1, "Is it teal?") == pytest.approx(dict(zip(ANSWERS, scores, strict=True)), abs=1e-4)


def test_imported_run_supports_evaluate_ask_ensemble_and_init(state):
    import_checkpoint("mcan.pkl", "data", "run", train_on="train")
    result = relvqa.evaluate("run")
    assert result["questions"] == 12 and "said to be train." in result["caveats"][0]
    relvqa.load("run", "cpu").ask(9, IRREGULAR_QUESTION, picture="answer.png")
    assert Path("answer.png").stat().st_size

    relvqa.train(data="data", out="other", **TINY)
    assert create_ensemble(["run", "other"], weights=[1, 0])["scores"]["val"]["accuracy"] == result["accuracy"]
    child = relvqa.train(data="data", init="run", epochs=1, device="cpu")
    assert any("imported" in caveat for caveat in child["caveats"])


@pytest.mark.parametrize("with_features", [IMAGES, IMAGES[12:]], ids=["all", "only test's"])
def test_val_counts_as_training_data_by_default(state, with_features):
    write_ban(Path("data/all.hdf5"), with_features)
    import_checkpoint("mcan.pkl", "data", "run")
    assert relvqa.evaluate("run", "test", results="answers.json")["questions"] == 6
    write_ban(Path("data/all.hdf5"), IMAGES)
    with pytest.raises(InputError, match="12 of these 12 val questions"):
        relvqa.evaluate("run")


def test_the_answers_come_from_openvqas_dictionary_if_it_is_there(state):
    dump_json(Path("data/answer_dict.json"), [{"no": 2, "net": 0, "3": 1}, {"0": "net", "1": "3", "2": "no"}])
    import_checkpoint("mcan.pkl", "data", "run")
    assert RunDirectory("run").read_vocabulary().answers == ["net", "3", "no"]
    with pytest.raises(InputError, match=r"has 3 answers, and there are 1 in .*one\.json"):
        import_checkpoint("mcan.pkl", "data", "other", answers=dump_json(Path("one.json"), ["yes"]))


def test_visual_genome_questions_are_optional_only_with_the_full_vqa(state, monkeypatch):
    Path("data/VG_questions.json").unlink()
    with pytest.raises(InputError, match=rf"has {len(WORDS)} words.* {len(WORDS) - 1}; it lacks VG_questions"):
        import_checkpoint("mcan.pkl", "data", "run")
    monkeypatch.setattr(vqa, "_V2_COUNTS", {"train": 24, "val": 12, "test": 6})
    import_checkpoint("mcan.pkl", "data", "run")
    score = compute_expected_logits(state, ["red", "hat"], IMAGES[0].features).sigmoid()[0]
    assert relvqa.load("run", "cpu").ask(1, "red hat")["yes"] == pytest.approx(float(score), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("adapter.frcn_linear.weight", None, "is not a checkpoint of OpenVQA's MCAN"),
        ("proj_norm.b_2", None, "lacks weights that MCAN needs: proj_norm.b_2"),
        ("extra.weight", torch.ones(1), "unexpected weights: extra.weight"),
        ("adapter.bbox_linear.weight", torch.ones(4, 5), "USE_BBOX_FEAT"),
        ("adapter.frcn_linear.weight", torch.ones(WIDTH, 2048), "features are 6 wide"),
        ("attflat_img.mlp.linear.weight", torch.ones(2, 7), "has shape [2, 7], expected [1, 7]"),
        ("proj.bias", torch.full((3,), torch.nan), "not finite"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(state, name, tensor, message):
    save_checkpoint({key: value for key, value in (state | {name: tensor}).items() if value is not None})
    with pytest.raises(InputError, match=re.escape(message)):
        import_checkpoint("mcan.pkl", "data", "run")
    assert not Path("run").exists()


class CodeOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_code_in_a_checkpoint_is_run(state):
    torch.save({"state_dict": state, "epoch": CodeOnUnpickle()}, "mcan.pkl")
    with pytest.raises(InputError, match="could run code"):
        import_checkpoint("mcan.pkl", "data", "run")
    assert not Path("ran").exists()

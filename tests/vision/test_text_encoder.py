"""`--text-encoder`, with a tiny random BERT."""

import json
import pickle
import shutil
import string

import pytest
import torch
from support import TINY, have_same_weights, load_weights, run_command
from torch_geometric.loader import DataLoader

import relvqa
from relvqa.data.questions.words import WORD_PATTERN, tokenize_text
from relvqa.training.trainer import Trainer
from relvqa.utils.errors import InputError
from relvqa.vision.language import LanguageModel

SHORT_RUN = {"size": "small", "max_steps": 2, "batch_size": 16, "device": "cpu", "precision": "32"}


def write_encoder(directory, seed=0):
    import transformers

    letters = list(string.ascii_lowercase)
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "?",
        *letters,
        *(f"##{letter}" for letter in letters),
    ]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


def test_a_word_is_the_mean_of_its_subword_tokens(encoder):
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(encoder)("Is the ox?", return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(encoder)(**tokens).last_hidden_state[0]  # [CLS] i s the o x ? [SEP]
    means = torch.stack([hidden[1:3].mean(0), hidden[3], hidden[4:6].mean(0)])
    states, lengths = LanguageModel(encoder, WORD_PATTERN, 14)(["Is the ox?", "a much longer sentence beside it"])
    assert lengths == [3, 6]
    torch.testing.assert_close(states[:3], torch.nn.functional.layer_norm(means, [32]))


def test_there_is_one_state_for_each_word_up_to_max_words(encoder):
    texts = ["", "?", "İİİ İ ox", "it’s 1.5 < 猫猫", "e\u0301 " * 9, "a b c d e f", "a b c d e g h"]  # noqa: RUF001
    states, lengths = LanguageModel(encoder, WORD_PATTERN, 5)(texts)
    assert lengths == [min(5, max(1, len(tokenize_text(text)))) for text in texts]
    assert len(states) == sum(lengths)
    torch.testing.assert_close(states[-10:-5], states[-5:])


@pytest.mark.parametrize("model", relvqa.list_models())
def test_every_model_distinguishes_out_of_vocabulary_words(model, demo, encoder):
    relvqa.train(data=demo, model=model, text_encoder=encoder, out="run", **SHORT_RUN)
    assert not [name for name in load_weights("run") if "tables" in name or "pretrained_text" in name]
    assert any("rnn" in name for name in load_weights("run")) == (model == "mlan")  # which has a GRU over the regions
    run = relvqa.load("run")
    if model == "mdan":
        assert run.search("zebra") != run.search("kiwi")
    else:
        image = run.training_dataset.get_split("val").images.table[0]
        assert run.ask(image, "is the zebra red") != run.ask(image, "is the kiwi red")


@pytest.mark.parametrize("model", ["where-to-look", "visual7w", "butd"])
def test_multiple_choice(model, demo, encoder, tmp_path):
    data = shutil.copytree(demo, tmp_path / "data")
    for split in ("train", "val"):
        rows = [json.loads(line) for line in (data / f"{split}.jsonl").read_text().splitlines()]
        lines = [json.dumps(row | {"choices": [row["answer"], "not this one"]}) for row in rows]
        (data / f"{split}.jsonl").write_text("\n".join(lines))
    result = relvqa.train(data=data, model=model, text_encoder=encoder, out="run", **SHORT_RUN)
    assert relvqa.evaluate("run")["accuracy"] == result["scores"]["val"]["accuracy"]
    run = relvqa.load("run")
    val = relvqa.VQADataset(data, "val", like=run)
    batch, _ = run.create_loader(run.training_dataset, run.training_dataset.get_split("val")).load_batch(
        torch.arange(8).numpy()
    )
    torch.testing.assert_close(run(next(iter(DataLoader(val, 8)))).logits, run(batch).logits)


def test_a_frozen_encoder_reads_each_sentence_once(demo, encoder, monkeypatch, tmp_path):
    monkeypatch.setenv("RELVQA_CACHE", str(tmp_path / "cache"))
    encoded_texts = []
    forward = LanguageModel.forward
    monkeypatch.setattr(
        LanguageModel, "forward", lambda self, texts: encoded_texts.extend(texts) or forward(self, texts)
    )
    relvqa.train(data=demo, text_encoder=encoder, out="first", **TINY)
    assert len(encoded_texts) == len(set(encoded_texts))
    training_texts = set(relvqa.load("first").training_dataset.get_split("train").texts.table)
    encoded_texts.clear()
    relvqa.train(data=demo, text_encoder=encoder, out="second", **TINY)
    assert not training_texts.intersection(encoded_texts)
    assert have_same_weights("first", "second")


@pytest.mark.parametrize("learning_rate", [None, 1e-4])
def test_resuming_is_exact(learning_rate, demo, encoder, monkeypatch, tmp_path):
    settings = TINY | {"data": demo, "text_encoder": encoder, "text_encoder_lr": learning_rate}
    relvqa.train(out="whole", **settings)
    save = Trainer._save_checkpoint

    def save_and_interrupt(trainer):
        save(trainer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_save_checkpoint", save_and_interrupt)
        relvqa.train(out="run", **settings)
    monkeypatch.setenv("RELVQA_CACHE", str(tmp_path / "empty"))
    relvqa.train(out="run", resume=True)
    assert have_same_weights("whole", "run")


def test_a_fine_tuned_encoder_uses_its_learning_rate_and_initializes_a_child(demo, encoder):
    recipe = {"optimizer": "muon", "weight_decay": 0.0}
    relvqa.train(data=demo, text_encoder=encoder, text_encoder_lr=1e-5, recipe=recipe, out="run", **SHORT_RUN)
    start = LanguageModel(encoder, WORD_PATTERN, 14).state_dict()
    fine_tuned = relvqa.load("run").model.pretrained_text.tuned.state_dict()
    assert (
        0 < max((fine_tuned[name] - start[name]).abs().max() for name in start) < 3e-5
    )  # Adam moves by about the learning rate

    relvqa.train(data=demo, init="run", text_encoder_lr=1e-20, out="child", **SHORT_RUN)
    torch.testing.assert_close(
        relvqa.load("child").model.pretrained_text.tuned.state_dict(), fine_tuned, atol=1e-9, rtol=0
    )


def test_a_changed_encoder_is_refused_and_a_moved_one_is_loaded_by_path(demo, encoder, tmp_path, capsys):
    directory = shutil.copytree(encoder, tmp_path / "encoder")
    settings = SHORT_RUN | {"data": demo, "text_encoder": directory, "out": "run"}
    score = relvqa.train(**settings)["scores"]["val"]["accuracy"]
    write_encoder(directory, seed=1)
    with pytest.raises(InputError, match="other weights"):
        relvqa.load("run")
    with pytest.raises(InputError, match="other weights"):
        relvqa.train(data=demo, init="run", **SHORT_RUN)
    with pytest.raises(InputError, match="out of date: the text encoder's weights differ"):
        relvqa.train(resume=True, **settings)
    assert run_command(capsys, "evaluate", "run", "--text-encoder", encoder)["accuracy"] == score


def test_an_ensemble_may_mix_runs_with_and_without_an_encoder(demo, encoder, graph_runs, capsys):
    score = relvqa.train(data=demo, text_encoder=encoder, out="run", **TINY)["scores"]["val"]["accuracy"]
    result = run_command(capsys, "ensemble", "run", graph_runs["spatial"], "--weights", 1, 0)
    assert result["scores"]["val"]["accuracy"] == score


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_a_created_model_takes_pyg_batches_and_is_pickled(fine_tuned, demo, encoder):
    train = relvqa.VQADataset(demo)
    model = relvqa.create_model("butd", dataset=train, size="small", text_encoder=encoder, tune_text_encoder=fine_tuned)
    val = relvqa.VQADataset(demo, "val", like=train)
    batch = next(iter(DataLoader(val, 8)))
    logits = model.eval()(batch).logits
    assert bool(list(model.pretrained_text.parameters())) == fine_tuned
    torch.testing.assert_close(model(val[3]).logits[0], logits[3])
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(batch).logits, logits)


def test_compiled_steps_give_the_same_weights(demo, encoder, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: compile_(step, backend="eager", dynamic=False, fullgraph=True)
    )
    settings = SHORT_RUN | {"data": demo, "model": "san", "text_encoder": encoder, "recipe": {"optimizer": "sgd"}}
    relvqa.train(out="plain", **settings)
    relvqa.train(out="compiled", compile=True, **settings)
    torch.testing.assert_close(load_weights("compiled"), load_weights("plain"))


def test_a_comparison_of_rows_with_and_without_an_encoder(demo, encoder, capsys):
    variants = json.dumps({"encoded": {"model": "butd", "text-encoder": encoder}})
    flags = "--data", demo, "--size", "small", "--max-steps", 1, "--seeds", 0, "--out", "table"
    report = run_command(capsys, "compare", "--models", "butd", "--variants", variants, *flags)
    assert [row["model"] for row in report["rows"]] == ["butd", "encoded"]
    assert relvqa.load("table/encoded/seed-0").record.text_encoder.name == encoder


def test_embedding_tokens_without_sentences_is_refused(demo, encoder):
    model = relvqa.create_model("san", dataset=relvqa.VQADataset(demo), size="small", text_encoder=encoder)
    with pytest.raises(InputError, match="needs whole sentences"):
        model.embedding(torch.tensor([1, 2]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"glove": "vectors.txt"}, "--glove"),
        ({"options": {"second_embedding": "frozen"}}, "second_embedding"),
        ({"text_encoder": None, "text_encoder_lr": 1e-5}, "--text-encoder-lr"),
    ],
)
def test_options_without_effect_are_refused(settings, message, demo, encoder):
    with pytest.raises(InputError, match=message):
        relvqa.train(**SHORT_RUN | {"data": demo, "text_encoder": encoder} | settings)


def test_a_figure_is_drawn_from_the_encoders_states(demo, encoder):
    relvqa.train(data=demo, model="dfaf", text_encoder=encoder, out="run", **SHORT_RUN)
    run = relvqa.load("run")
    assert run.ask(61, "is the zebra red", picture="why.png") == run.ask(61, "is the zebra red")

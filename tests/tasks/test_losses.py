import math
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from support import TINY, collate_samples, random_samples
from torch.nn.functional import binary_cross_entropy_with_logits as bce

import relvqa
from relvqa.data.batching.batch import Labels
from relvqa.data.questions.vocabulary import EncodedQuestions
from relvqa.models import Output, Recipe
from relvqa.tasks.debias import OBJECTIVES, RMLVQA
from relvqa.tasks.losses import ModelWithLoss, Objective
from relvqa.tasks.statistics import TypeStatistics
from relvqa.utils.errors import InputError

MODEL_STUB = SimpleNamespace(question_channels=5, joint_channels=6)
# Four answers; 4 stands for one outside the vocabulary, which is all that the last question has.
VOTES = torch.tensor([[0] * 5 + [1] * 3 + [3, 4], [2] * 8 + [1] * 2, [4] * 10])
VOTE_SCORES = torch.tensor([[1.0] * 5 + [0.9] * 3 + [0.3] * 2, [1.0] * 8 + [0.6] * 2, [1.0] * 10])
LABELS = Labels(VOTES, torch.full((3,), 10), torch.tensor([0, 1, 0]), torch.ones(3), vote_scores=VOTE_SCORES)
TARGETS = torch.tensor([[1, 0.9, 0, 0.3], [0, 0.6, 1, 0], [0, 0, 0, 0]])
SCORES = torch.tensor([[0.7, 0, 0.1, 0], [0.1, 0.1, 0.5, 0.3]])
STATISTICS = TypeStatistics(np.array([100, 100]), csr_array(SCORES.numpy()), csr_array([[800, 200, 49, 0]] * 2))


def create_output():
    return Output(*(torch.randn(3, width, requires_grad=True) for width in (4, 5, 6)))


def create_objective(name, **options):
    module = OBJECTIVES[name](Recipe(), MODEL_STUB, 4, 2, **options)
    module.learn_priors(STATISTICS)
    return module


def test_the_plain_losses_match_their_equations():
    out = create_output()
    log_p, fractions = (out.logits.log_softmax(1), torch.tensor([[5 / 9, 3 / 9, 0, 1 / 9], [0, 0.2, 0.8, 0], [0] * 4]))
    expected = {
        "bce": -(TARGETS * out.logits.sigmoid().log() + (1 - TARGETS) * (-out.logits).sigmoid().log()).sum(1),
        "softmax": -(TARGETS * log_p).sum(1),
        "ce": -torch.stack([log_p[0, 0], log_p[1, 2], torch.tensor(0.0)]),
        "kl": torch.nn.functional.kl_div(log_p, fractions, reduction="none").sum(1),
    }
    for loss, value in expected.items():
        torch.testing.assert_close(Objective(Recipe(loss=loss), MODEL_STUB, 4, 2)(out, LABELS), value)
    assert Objective(Recipe(soft_targets=False), MODEL_STUB, 4, 2).compute_targets(LABELS).equal(TARGETS.floor())


def test_rubi_trains_its_mask_by_both_terms_and_the_model_by_the_first():
    rubi, out = create_objective("rubi"), create_output()
    masked, question_loss = (term.sum() for term in rubi.compute_losses(out, LABELS))
    assert torch.autograd.grad(question_loss, [out.logits, out.question], allow_unused=True, retain_graph=True) == (
        None,
        None,
    )
    assert all(grad.any() for grad in torch.autograd.grad(masked, [out.logits, *rubi.mask.parameters()]))


@pytest.mark.parametrize(("name", "entropy_weight"), [("lm", 0), ("lmh", 0.36)])
def test_the_learned_mixin_matches_its_equation(name, entropy_weight):
    mixin, out = create_objective(name), create_output()
    prior, eps = SCORES[LABELS.question_type], 1 / (1 + math.e)
    shift = mixin.gate(out.joint).exp().log1p() * ((prior + eps) / (1 - prior + eps)).log()
    entropy = torch.distributions.Bernoulli(logits=shift).entropy().mean(1)
    expected = bce(out.logits + shift, TARGETS, reduction="none").sum(1) + entropy_weight * entropy
    torch.testing.assert_close(mixin(out, LABELS), expected)
    mixin.gate.bias.data.fill_(-100)  # g = 0
    plain = bce(out.logits, TARGETS, reduction="none").sum(1)
    torch.testing.assert_close(mixin(out, LABELS), plain + entropy_weight * math.log(2))


def test_rmlvqa_gives_rarer_answers_wider_angular_margins():
    rmlvqa, out = create_objective("rmlvqa", noise=0.0), create_output()
    cos = rmlvqa.compute_cosines(out.joint)
    torch.testing.assert_close(rmlvqa.compute_cosines(out.joint * 7), cos)
    margin = 1 - torch.tensor([0.8, 0.2, 0, 0])
    expected = torch.where(cos.acos() + margin < math.pi, (cos.acos() + margin).cos(), cos - margin * margin.sin())
    torch.testing.assert_close(rmlvqa.compute_margin_logits(out, LABELS), 16 * expected)
    rmlvqa.centers.data[1] = rmlvqa.centers.data[0]
    logits = rmlvqa.compute_margin_logits(out, LABELS)
    assert (logits[:, 1] < logits[:, 0]).all()


def test_rmlvqa_contrast_matches_its_equation():
    out, plain = create_output(), create_objective("rmlvqa", noise=0.0, contrastive=False)
    full = RMLVQA(Recipe(), MODEL_STUB, 4, 2, noise=0.0)
    full.load_state_dict(plain.state_dict())
    full.learn_priors(STATISTICS)
    similarity = torch.cosine_similarity(out.joint[:, None], out.joint, dim=2)
    positive_mask = TARGETS.argmax(1)[:, None] == TARGETS.argmax(1)
    expected = -(similarity[positive_mask].exp() / similarity[~positive_mask].exp().sum()).log().mean()
    torch.testing.assert_close(full(out, LABELS) - plain(out, LABELS), expected.expand(3), atol=1e-4, rtol=0)
    same = replace(LABELS, votes=VOTES[:1].repeat(3, 1))
    torch.testing.assert_close(full(out, same), plain(out, same))


def test_rmlvqa_has_no_prior_for_a_type_with_many_answers_or_few_votes():
    rmlvqa = RMLVQA(Recipe(), MODEL_STUB, 32, 3)
    votes = csr_array([[50] * 32, [50] * 16 + [0] * 16, [49] * 32])  # 5 bits, 4 bits, too few
    rmlvqa.learn_priors(replace(STATISTICS, votes=votes))
    assert rmlvqa.get_prior(torch.arange(3)).sum(1).tolist() == [0, 1, 0]


@pytest.mark.parametrize(("epochs", "options", "first"), [(30, {}, 15), (15, {}, 8), (8, {"stage_epochs": 6}, 6)])
def test_rmlvqa_learns_its_margins_in_the_second_half_of_any_run(epochs, options, first):
    rmlvqa, out = create_objective("rmlvqa", noise=0.0, **options), create_output()
    prior = torch.tensor([0.8, 0.2, 0, 0]).expand(3, 4)
    learned = torch.nn.functional.pad((out.logits[:, :2] / 0.2).softmax(1), (0, 2))
    mixed = torch.where(TARGETS > 0, 0.9 * prior + 0.1 * learned, prior)
    for epoch in range(epochs):
        rmlvqa.start_epoch(epoch, epochs)
        torch.testing.assert_close(rmlvqa.compute_margins(out, LABELS), 1 - (prior if epoch < first else mixed))


@pytest.mark.parametrize("options", [{"second_head": False, "mix": 0.2}, {"learned_margins": False, "stage_epochs": 2}])
def test_rmlvqa_refuses_an_option_that_would_do_nothing(options):
    with pytest.raises(InputError, match="does nothing"):
        create_objective("rmlvqa", **options)


def test_rubi_starts_at_the_prior_with_no_logit_that_its_mask_would_raise():
    model = relvqa.create_model("butd", size="small", words=20, answers=4, region_channels=12)
    rubi = OBJECTIVES["rubi"](Recipe(), model, 4, 2)
    rubi.start_at_prior(model, SCORES[1])
    assert model.get_output_bias().min() == 0
    for bias in (model.get_output_bias(), rubi.question_head.bias):
        torch.testing.assert_close(bias.softmax(0), SCORES[1])


def create_train_loader(votes, types):
    voters = np.full(len(votes), votes.shape[1])
    return SimpleNamespace(
        encoded=EncodedQuestions(tokens=None, lengths=None, votes=votes, voters=voters), question_types=types
    )


def test_type_statistics_count_each_types_answers():
    statistics = TypeStatistics.from_loader(create_train_loader(VOTES.numpy(), LABELS.question_type.numpy()), 4)
    assert statistics.votes.toarray().tolist() == [[5, 3, 0, 1], [0, 2, 8, 0]]
    np.testing.assert_allclose(statistics.scores.toarray(), [TARGETS[0] / 2, TARGETS[1]], rtol=1e-6)
    torch.testing.assert_close(statistics.compute_mean_targets(), TARGETS.mean(0))


@pytest.mark.parametrize("debias", ["none", "lmh", "rmlvqa"])
def test_prior_memory_is_linear_in_the_question_count(debias):
    questions, answers = 20_000, 1000
    train = create_train_loader(np.arange(questions)[:, None] % answers, np.arange(questions))
    module = OBJECTIVES[debias](Recipe(), MODEL_STUB, answers, questions)
    tracemalloc.start()
    module.learn_priors(TypeStatistics.from_loader(train, answers))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak + sum(buffer.nbytes for buffer in module.buffers()) < 300 * questions


@pytest.mark.parametrize("debias", list(OBJECTIVES)[1:])
def test_every_debiasing_loss_works_with_every_model(debias, demo):
    batch = collate_samples(random_samples([3, 1, 4], [2, 5, 1]))
    for name in set(relvqa.list_models()) - {"mdan"}:
        model = relvqa.create_model(name, size="small", words=20, answers=4, region_channels=12)
        network = ModelWithLoss(model, OBJECTIVES[debias](Recipe(), model, 4, 2))
        network(batch, LABELS).backward()
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters()), name
    result = relvqa.train(data=demo, debias=debias, **TINY)
    assert relvqa.evaluate(relvqa.load(result["run"], "cpu", "32"))["accuracy"] == result["scores"]["val"]["accuracy"]

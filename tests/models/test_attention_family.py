"""The defining property of each classic attention model, mostly against its literal equation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import are_different, build_model, collate_samples, random_samples, randomize_features
from torch.testing import assert_close

from relvqa.models.regions import sort_by_position
from relvqa.nn import (
    AlternatingCoAttention,
    AttentionLSTM,
    DenseCoAttention,
    ParallelCoAttention,
    RecurrentStack,
    Segments,
    WordConvolutions,
)
from relvqa.nn.fusion import CompactBilinear, FactorizedBilinear
from relvqa.nn.fusion.bilinear import power_normalize
from relvqa.nn.kernels import contraction
from relvqa.utils.packing import Sequences

COUNTS, LENGTHS = [3, 1, 5], [2, 4, 1]


def create_batch(regions=4, words=5):
    return collate_samples(random_samples([regions], [words]))


def create_packed_inputs(channels=6):
    """Regions and words of three questions, in float64, and their segments."""
    groups = [np.array([2]), np.array([0, 1])]
    v, q = (torch.randn(sum(n), channels, dtype=torch.float64, requires_grad=True) for n in (COUNTS, LENGTHS))
    return v, q, Segments.from_counts(COUNTS, groups), Segments.from_counts(LENGTHS, groups)


def assert_close_with_gradients(actual, expected, inputs):
    """Forward, and backward under a random gradient."""
    assert_close(actual, expected)
    grad = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(out, list(inputs), grad, retain_graph=True) for out in (actual, expected)))


def test_mlb_one_channel_of_the_product_has_rank_one():
    attention = build_model("mlb").fusion.attention.double()
    for layer in (attention.row, attention.guide, attention.score[1]):
        torch.nn.init.zeros_(layer.bias)
    attention.score[1].weight.data[0] = torch.eye(128)[3]
    # Inputs this small leave the tanh linear.
    v, q = torch.eye(12).double().repeat(20, 1) * 1e-6, torch.randn(20, 128).double() * 1e-6
    form = attention.compute_scores(v, q, Segments.from_counts([12] * 20))[:, 0].view(20, 12)
    assert torch.linalg.matrix_rank(form, rtol=1e-6) == 1


def test_mcb_is_the_sketch_of_the_outer_product_and_has_no_weights():
    mcb = CompactBilinear(5, 4, 7).double()
    x, q = torch.randn(1, 5).double().requires_grad_(), torch.randn(1, 4).double().requires_grad_()
    (k, k2), (s, s2) = mcb.bucket.split([5, 4]), mcb.sign.split([5, 4])
    outer = torch.outer(x[0] * s, q[0] * s2)
    expected = torch.zeros(7).double().index_add(0, (k[:, None] + k2).flatten() % 7, outer.flatten())
    assert_close_with_gradients(mcb(x, mcb.compute_spectrum(q, 1))[0], expected, (x, q))
    assert not list(mcb.parameters()) and set(mcb.state_dict()) == {"bucket", "sign"}


@pytest.mark.parametrize(("order", "contracted"), [(1, False), (1, True), (2, False)])
def test_mfb_pooling_matches_its_equation(order, contracted, monkeypatch):
    if contracted:
        monkeypatch.setattr(contraction, "_MIN_SAVED_MULTIPLICATIONS", -np.inf)
        monkeypatch.setattr(contraction, "_TILE", (1, 2))
    v, _, regions, _ = create_packed_inputs()
    mfb, q = FactorizedBilinear(6, 4, 5, factors=3, order=order).double(), torch.randn(3, 4).double().requires_grad_()
    expanded = 1
    for actual, u, w in zip(mfb(v, q, regions), mfb.regions, mfb.questions, strict=True):
        expanded = expanded * (v @ u.weight.T + u.bias) * (q @ w.weight.T + w.bias)[regions.batch]
        assert_close_with_gradients(actual, sum(expanded.chunk(3, dim=1)), (v, q, u.weight, u.bias, w.weight))
    rooted = v.sign() * v.abs().sqrt()
    assert_close(power_normalize(v), rooted / rooted.norm(dim=1, keepdim=True), atol=1e-4, rtol=0)
    assert_close(
        power_normalize(v, regions), torch.cat([part / part.norm() for part in rooted.split(COUNTS)]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["mcb", "oda"])
def test_per_image_execution_gives_the_same_logits(name, monkeypatch):
    model = build_model(name, **({"relu": True} if name == "oda" else {})).double()
    batch = collate_samples(random_samples(COUNTS, LENGTHS))
    batch.features = batch.features.double()
    batched = model(batch).logits
    monkeypatch.setattr("relvqa.utils.packing._MIN_ELEMENTS_PER_CALL", 0)
    assert_close_with_gradients(model(batch).logits, batched, list(model.parameters()))


def test_root_normalize_has_the_gradient_of_its_equation():
    v, _, regions, _ = create_packed_inputs()
    for across in (None, regions):
        assert torch.autograd.gradcheck(lambda v, across=across: power_normalize(v, across), v)


def test_root_normalize_passes_no_gradient_through_an_exact_zero():
    """In bf16, factors often cancel exactly. The root's slope there would dominate every other gradient."""
    x = torch.tensor([[0.0, 1.0, -4.0]], requires_grad=True)
    power_normalize(x).sum().backward()
    assert (x.grad != 0).tolist() == [[False, True, True]]


def test_mfb_reads_words_without_the_image_and_mfh_is_its_higher_order():
    batch, mfb = create_batch(), build_model("mfb")
    assert not are_different(mfb(batch).word_attention, mfb(randomize_features(batch)).word_attention)
    assert_close(mfb(batch).joint.norm().item(), 1.0, atol=1e-3, rtol=0)
    assert_close(build_model("mfh")(batch).joint.norm().item(), 2**0.5, atol=1e-3, rtol=0)
    assert_close(build_model("mfh", fusion_options={"order": 1})(batch).logits, mfb(batch).logits)


@pytest.mark.parametrize("encoder", ["lstm", "cnn"])
def test_san_adds_each_glimpse_to_the_question(encoder):
    model = build_model("san", encoder=encoder, steps=3)
    for batch in (create_batch(), create_batch(regions=1)):
        output, x = model(batch), model.region(batch.features).tanh()
        assert_close((output.joint - output.question)[0], (output.region_attention.T @ x).sum(0))
    assert_close(output.joint, output.question + 3 * x)


def test_word_convolutions_match_torch_on_each_sentence_alone():
    _, q, _, words = create_packed_inputs()
    layer = WordConvolutions(6, [2, 3, 4]).double()
    for actual, kernel, taps in zip(layer(q, words), layer.kernels, ([0], [0, 1], [2, 0, 1]), strict=True):
        weight = kernel.weight.unflatten(1, (-1, 6))[:, taps].mT
        padded = (torch.nn.functional.pad(part.T, (len(taps) // 3, len(taps) // 2)) for part in q.split(LENGTHS))
        assert_close_with_gradients(
            actual, torch.cat([torch.conv1d(part, weight, kernel.bias).T for part in padded]), (q, kernel.weight)
        )


def test_a_bidirectional_stack_matches_torch():
    _, q, _, words = create_packed_inputs()
    stack, reference = RecurrentStack(6, 5, "lstm", 2, True).double(), torch.nn.LSTM(6, 5, 2, bidirectional=True)
    state = {
        f"{name[:-1]}{depth}{suffix}": weight
        for suffix, layers in (("", stack.forwards), ("_reverse", stack.backwards))
        for depth, layer in enumerate(layers)
        for name, weight in layer.rnn.items()
    }
    reference.double().load_state_dict(state)
    assert_close_with_gradients(
        stack(q, Sequences.from_segments(words))[-1], torch.cat([reference(part)[0] for part in q.split(LENGTHS)]), (q,)
    )


def test_hiecoatt_has_three_levels_and_phrases_of_three_words():
    model, batch = build_model("hiecoatt"), create_batch(words=7)
    output = model(batch)
    assert output.region_attention.shape == (4, 3) and output.word_attention.shape == (7, 3)
    assert are_different(output.word_attention, model(randomize_features(batch)).word_attention)
    other = replace(batch, tokens=torch.where(torch.arange(7) == 3, (batch.tokens + 1) % 20, batch.tokens))
    changed = (model.encode_levels(batch)[1] != model.encode_levels(other)[1]).any(1)
    assert changed.nonzero().flatten().tolist() == [2, 3, 4]
    assert_close(build_model("hiecoatt", uniform="image")(batch).region_attention, torch.full((4, 3), 0.25))


def test_both_forms_of_co_attention_match_their_equations():
    v, q, regions, words = create_packed_inputs()
    parallel, alternating = ParallelCoAttention(6).double(), AlternatingCoAttention(6).double()

    def compute_parallel(v, q):
        c, projected_v, projected_q = (parallel.affinity(q) @ v.T).tanh(), parallel.region(v), parallel.word(q)
        return parallel.region_score((projected_v + c.T @ projected_q).tanh()), parallel.word_score(
            (projected_q + c @ projected_v).tanh()
        )

    def compute_alternating(v, q):
        s = alternating.summary.score(q).softmax(0).T @ q  # which ignores the image
        first, second = alternating.region, alternating.word
        scores = first.score((first.row(v) + first.guide(s)).tanh())
        return scores, second.score((second.row(q) + second.guide(scores.softmax(0).T @ v)).tanh())

    for layer, literal in ((parallel, compute_parallel), (alternating, compute_alternating)):
        expected = zip(*map(literal, v.split(COUNTS), q.split(LENGTHS)), strict=True)
        for actual, parts in zip(layer(v, q, regions, words), expected, strict=True):
            assert_close_with_gradients(actual, torch.cat(parts), (v, q))


def test_rdan_reads_words_by_the_image_from_the_first_step():
    model, batch = build_model("rdan"), create_batch()
    assert not torch.equal(model(batch).word_attention[:, 0], model(randomize_features(batch)).word_attention[:, 0])


def test_mdan_embeds_each_side_independently_of_the_batch():
    model, items = build_model("mdan"), random_samples([5, 1, 40, 3], [3, 7, 1, 14])
    output = model(collate_samples(items, width=45))
    single_batches = [collate_samples([item | {"x": item["x"].flip(0)}]) for item in items]
    images = torch.cat([model.embed_images(replace(batch, tokens=None)) for batch in single_batches])
    sentences = torch.cat([model.embed_sentences(batch.tokens, batch.sequences) for batch in single_batches])
    assert_close(output.logits, images @ sentences.T)
    assert images.shape == (4, 3 * 128)
    output.logits.square().sum().backward()
    assert all(p.grad.any() or name.endswith("bias") for name, p in model.named_parameters())


@pytest.mark.parametrize("nowhere", [0, 2])
def test_dense_co_attention_matches_its_equation_and_is_symmetric(nowhere):
    v, q, regions, words = create_packed_inputs()
    layer = DenseCoAttention(6, 2, nowhere).double()

    def compute_expected(v, q):
        v2, q2 = torch.cat([v, layer.region.nowhere]), torch.cat([q, layer.word.nowhere])
        keys = zip(layer.region.key(v2).chunk(2, 1), layer.word.key(q2).chunk(2, 1), strict=True)
        s = torch.stack([a @ b.T / 3**0.5 for a, b in keys])
        word_summary, region_summary = s.softmax(2).mean(0) @ q2, s.softmax(1).mean(0).T @ v2
        return layer.region(v, word_summary[: len(v)]), layer.word(q, region_summary[: len(q)])

    actual, expected = (
        layer(v, q, regions, words),
        zip(*map(compute_expected, v.split(COUNTS), q.split(LENGTHS)), strict=True),
    )
    for output, parts in zip(actual, expected, strict=True):
        assert_close_with_gradients(output, torch.cat(parts), (v, q, layer.word.key.weight))
    layer.region, layer.word = layer.word, layer.region
    assert_close(layer(q, v, words, regions), actual[::-1])

    torch.nn.init.zeros_(layer.word.nowhere)  # now words of all ones sum the weight on the real positions
    weight_sums = layer.compute_contexts(v, torch.ones_like(q), regions, words)[0]
    assert (weight_sums < 0.999).all() if nowhere else torch.allclose(weight_sums, torch.ones_like(weight_sums))


def test_mlan_ignores_absent_concepts_and_reads_cells_in_order():
    model, batch = build_model("mlan", concepts=6), replace(create_batch(), tokens=torch.full((5,), 9))
    present = torch.tensor([[1.0, 1, 0, 1, 1, 1]])
    before = model(batch, present).logits
    model.encoder.embedding.tables[0].weight.data[2] += 1
    assert not are_different(before, model(batch, present).logits)
    model.encoder.embedding.tables[0].weight.data[3] += 1
    assert are_different(before, model(batch, present).logits)
    for context in (True, False):
        model, grid = build_model("mlan", context=context), replace(batch, box=None)
        assert are_different(model(grid).logits, model(replace(grid, features=grid.features.flip(0))).logits) == context


def test_mlan_fits_its_concepts():
    detector, features = build_model("mlan", concepts=3).detector, torch.randn(3000, 12) * 5 + 2
    detector.fit(torch.tensor([4, 5, 6]), features, (features[:, :3] > 4).float())
    assert ((detector(features) > 0.5) == (features[:, :3] > 4)).float().mean() > 0.9


def test_dual_mfa_attends_over_each_source_by_the_other():
    model, question = build_model("dual-mfa", grid_channels=5), torch.randn(1, 128)
    batch = replace(create_batch(), grid=torch.randn(9, 5), cells=Segments.from_counts([9]))
    maps = model.run_branches(batch, question)
    assert are_different(maps["grid"][1], model.run_branches(randomize_features(batch), question)["grid"][1])
    assert are_different(
        maps["detections"][1], model.run_branches(replace(batch, grid=-batch.grid), question)["detections"][1]
    )


def test_oda_differences_cancel_in_evaluation_unless_rectified():
    batch, x, guide = create_batch(), torch.randn(4, 64), torch.randn(1, 64)
    plain, rectified = build_model("oda", slots=4), build_model("oda", slots=4, relu=True)
    d = plain.compare_regions(x, plain.gather_slots(x, batch)) * guide
    assert_close(d[sort_by_position(batch), torch.arange(4)], torch.zeros(4, 64))
    moved = x + torch.randn(64)
    assert_close(plain.compare_regions(moved, plain.gather_slots(moved, batch)) * guide, d)
    assert_close(rectified.compute_scores(x, guide, batch), rectified.score(d.flatten(1).relu()))
    closed_form = plain.compute_scores(x, guide, batch).softmax(0)
    assert_close(closed_form, plain.score(d.flatten(1)).softmax(0))
    assert are_different(closed_form, rectified.compute_scores(x, guide, batch).softmax(0))


def test_the_attention_lstm_matches_its_equation():
    v, q, regions, words = create_packed_inputs()
    lstm, start = AttentionLSTM(6, 6, 4, 5).double(), torch.randn(3, 8).double()
    states, maps = lstm(q, Sequences.from_segments(words), lstm.build_memory(v, regions), start)
    expected = []
    for image, sentence, first in zip(v.split(COUNTS), q.split(LENGTHS), start, strict=True):
        h, c = first.chunk(2)
        for token in sentence:
            a = lstm.score((lstm.query(h) + lstm.key(image)).tanh()).softmax(0)[:, 0]
            assert_close(maps[len(expected), : len(image)], a)
            i, f, g, o = (lstm.input(token) + lstm.recurrent(torch.cat([h, a @ image]))).chunk(4)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            expected.append(torch.cat([h, c]))
    assert_close_with_gradients(states, torch.stack(expected), (v, q, *lstm.parameters()))


def test_visual7w_has_a_map_for_each_token_from_the_earlier_ones_only():
    model, batch = build_model("visual7w"), create_batch()
    other = replace(batch, tokens=torch.cat([batch.tokens[:2], (batch.tokens[2:] + 1) % 20]))
    maps, other_maps = model.encode_question(batch)[1], model.encode_question(other)[1]
    assert maps.shape == (5, 4) and torch.equal(maps[:3], other_maps[:3]) and are_different(maps[3], other_maps[3])


def fill_bank(model):
    model.bank.keys.normal_(), model.bank.features.normal_()
    model.bank.images.copy_(torch.arange(len(model.bank.images)))
    return model


def test_differential_contexts_are_parallel_and_orthogonal():
    model, regions = build_model("diff-dcn", correction="fixed"), Segments.from_counts([5])
    s, exemplars = torch.rand(5, 1), torch.rand(5, 1)
    parallel, orthogonal = model.compute_contexts(s, exemplars, regions)
    assert_close(parallel / s, (parallel / s)[:1].expand(5, 1))
    assert_close((orthogonal * s).sum().item(), 0.0, atol=1e-6, rtol=0)
    assert_close(model.correct_attention(s, s + s, regions), 3 * s)


@pytest.mark.parametrize(("name", "reads_exemplars"), [("diff-dan", False), ("diff-dcn", True)])
def test_only_diff_dcn_reads_exemplars_in_evaluation(name, reads_exemplars):
    model, batch = fill_bank(build_model(name)), create_batch()
    before = model(batch).logits
    assert are_different(before, fill_bank(model)(batch).logits) == reads_exemplars


def test_exemplars_are_the_nearest_and_far_ones_of_other_images():
    bank, query = fill_bank(build_model("diff-dan", bank=100)).bank, torch.randn(1, 128)
    ranked = torch.cosine_similarity(query, bank.keys).argsort(descending=True)
    actual = bank.find_exemplars(query, bank.images[ranked[:1]], 2)
    assert actual[:, 0].tolist() == ranked[[1, 2, 39, 40]].tolist()

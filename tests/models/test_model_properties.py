from dataclasses import replace

import pytest
import torch
from support import are_different, build_model, collate_samples, random_samples, randomize_features

import relvqa
from relvqa.data.questions.vocabulary import UNKNOWN, Vocabulary
from relvqa.models import MODELS
from relvqa.models.multigraph.readout import PhraseScoreHead
from relvqa.nn import BANFusion, CompleteGraph, FusionInput, GatedTanh, Segments
from relvqa.nn.fusion import Tucker
from relvqa.utils.errors import InputError


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


def create_batch(regions=4, words=5):
    return collate_samples(random_samples([regions], [words]))


def replace_edges(batch, *edges):
    edge_table = torch.tensor([(i, i, 0) for i in range(len(batch.features))] + list(edges)).T
    return replace(batch, edge_index=edge_table[:2], edge_type=edge_table[2])


def test_regat_explicit_depends_only_on_neighbors_labels_and_directions():
    model, question = build_model("regat", graph="spatial"), torch.randn(1, 128)
    batch = replace_edges(create_batch(), (0, 1, 4))
    out = model.encode_relations(batch, question)[0]
    other_regions = replace(batch, features=torch.cat([batch.features[:2], torch.randn(2, 12)]))
    assert not are_different(out, model.encode_relations(other_regions, question)[0])
    for edge in ((0, 1, 5), (1, 0, 4)):
        assert are_different(out, model.encode_relations(replace_edges(batch, edge), question)[0])


def test_regat_implicit_depends_only_on_relative_geometry():
    model, question, batch = build_model("regat", boxes=False), torch.randn(1, 128), create_batch()
    batch.box.round_()
    out = model.encode_relations(batch, question)
    assert not are_different(out, model.encode_relations(replace(batch, box=batch.box + 32), question))
    assert are_different(
        out, model.encode_relations(replace(batch, box=batch.box + 32 * torch.eye(4)[:, :1]), question)
    )


@pytest.mark.parametrize("graph", ["implicit", "spatial"])
@pytest.mark.parametrize("adaptive", [True, False])
def test_regat_relations_depend_on_the_question_exactly_when_adaptive(graph, adaptive):
    model, batch = build_model("regat", graph=graph, question_adaptive=adaptive), create_batch()
    assert are_different(*(model.encode_relations(batch, torch.randn(1, 128)) for _ in range(2))) == adaptive


OPTIONS = {
    "regat": {
        "attention": False,
        "label_bias": False,
        "directed": False,
        "residual": False,
        "steps": 2,
        "max_neighbours": 2,
        "heads": 2,
        "second_embedding": "frozen",
        "weight_norm": True,
    },
    "mcan": {"question_attention": False, "region_attention": False, "layers": 1},
    "dfaf": {"blocks": 2, "flows": "inter", "gates": False, "sequential": True, "joint": "concat"},
    "updown": {"activation": "relu", "output_embeddings": False, "l2_normalise": True},
    "pythia": {"cell": "lstm", "tune_detector": False, "weight_norm": True},
}


@pytest.mark.parametrize(("name", "option"), [(name, option) for name in OPTIONS for option in OPTIONS[name]])
def test_each_option_has_an_effect_and_leaves_no_unused_parameter(name, option):
    graph, batch = {"graph": "spatial"} if name == "regat" else {}, create_batch()
    plain, changed = build_model(name, **graph), build_model(name, **graph, **{option: OPTIONS[name][option]})
    with torch.enable_grad():
        (logits := changed(batch).logits).sum().backward()
    assert are_different(logits, plain(batch).logits) or changed.state_dict().keys() != plain.state_dict().keys()
    assert all(p.grad is not None for p in changed.parameters() if p.requires_grad)


@pytest.mark.parametrize(("name", "counts"), [("butd", False), ("multigraph", True)])
def test_duplicating_every_region(name, counts):
    (sample,) = random_samples([4], [5])
    doubled, model = sample | {key: sample[key].repeat(2, 1) for key in ("x", "box")}, build_model(name)
    assert are_different(model(collate_samples([sample])).logits, model(collate_samples([doubled])).logits) == counts


@pytest.mark.parametrize(
    ("answers", "signs"),
    [(["0", "1"], [-1, 1]), (["no", "1", "yes", "0"], [-1, 0, 1, 0]), (["0", "1", "2"], [0, 0, 0])],
)
def test_multigraph_initializes_the_relation_score_as_evidence_for_yes(answers, signs):
    head = PhraseScoreHead(2, 4, len(answers))
    head.init_boolean_answers(answers)
    assert head.answers.weight[:, 0].sign().tolist() == signs


def test_multigraph_scores_an_answer_by_its_own_word():
    vocabulary = Vocabulary([UNKNOWN, "is", "kite"], ["red Kite", "yes", "?"], "vqa", 14)
    assert vocabulary.get_answer_word_indices() == [2, 0, 0]
    model, batch = build_model("multigraph"), create_batch()
    batch.tokens.fill_(1)
    model.embedding_head.words[3] = 2
    before = model(batch).logits[0]
    model.embedding.tables[0].weight[2].neg_()
    assert (model(batch).logits[0] != before).nonzero().tolist() == [[3]]


def test_ban_maps_sum_to_one_over_the_whole_matrix():
    fusion, batch = BANFusion(12, 8, 8, glimpses=3).eval(), create_batch()
    inputs = FusionInput(batch.x, batch.box, batch.regions, torch.randn(5, 8), batch.words, None)
    logits, maps = fusion.compute_attention(batch.x, inputs, CompleteGraph(batch.words, batch.regions))
    literal = torch.einsum("gd,td,id->tig", fusion.projection, fusion.word(inputs.states), fusion.region(batch.x))
    torch.testing.assert_close(logits, literal.flatten(0, 1))
    torch.testing.assert_close(maps, literal.flatten(0, 1).softmax(0))


@pytest.mark.parametrize("counter", [True, False])
def test_boxes_reach_ban_only_through_the_counter(counter):
    model, batch = build_model("ban", fusion_options={"counter": counter}), create_batch()
    assert are_different(model(batch).logits, model(replace(batch, box=batch.box[:1].repeat(4, 1))).logits) == counter


def test_each_output_of_mutan_is_a_bilinear_form_of_bounded_rank():
    tucker = Tucker(6, 6, hidden=6, out_channels=2, rank=3).double()
    for name, parameter in tucker.named_parameters():
        parameter.mul_("bias" not in name)
    eye = torch.eye(6).double()
    forms = tucker(eye.repeat_interleave(6, 0), eye.repeat(6, 1)).T.view(2, 6, 6)
    assert torch.linalg.matrix_rank(forms).tolist() == [3, 3]


def test_the_gated_tanh_is_bounded():
    a, b = torch.randn(2, 100, 4) * 2
    out = GatedTanh()(torch.cat([a, b], dim=1))
    assert out.abs().max() < 1 and torch.allclose(out, a.tanh() * b.sigmoid())


def test_the_papers_schedules():
    pythia, regat, mcan = (MODELS[name].recipe for name in ("pythia", "regat", "mcan"))
    assert [pythia.compute_lr(step, 1, 12000) for step in (0, 1000, 5001)] == pytest.approx([0.002, 0.01, 0.001])
    rates = [regat.compute_lr(epoch, 1, 20) for epoch in (0, 1, 2, 3, 14, 15, 17)]
    assert rates == pytest.approx([5e-4, 1e-3, 1.5e-3, 2e-3, 2e-3, 5e-4, 1.25e-4])
    assert [mcan.compute_lr(epoch, 1, 13) for epoch in (0, 9, 10, 12)] == pytest.approx([2.5e-5, 1e-4, 2e-5, 4e-6])


def test_pythia_attends_to_the_grid_and_the_regions_independently():
    model = build_model("pythia", grid_channels=3)
    batch = replace(create_batch(), grid=torch.randn(49, 3), cells=Segments.from_counts([49]))
    a, b = model(batch), model(replace(batch, grid=torch.randn(49, 3)))
    assert are_different(a.logits, b.logits) and not are_different(a.region_attention, b.region_attention)


@pytest.mark.parametrize("gates", [True, False])
def test_dfaf_intra_flow_depends_on_the_question_only_through_its_gates(gates):
    model, batch, regions = build_model("dfaf", flows="intra", gates=gates), create_batch(), torch.randn(4, 96)
    assert are_different(*(model.run_blocks(batch, regions, torch.randn(5, 96))[0] for _ in range(2))) == gates


def test_dfaf_gates_both_queries_and_keys():
    flow, x, other = build_model("dfaf", heads=1).region_intra[0], torch.randn(4, 96), torch.randn(1, 96)
    gate, nodes = 1 + flow.gate(other).sigmoid(), Segments.from_counts([4])
    alpha = ((gate * flow.query(x)) @ (gate * flow.key(x)).T / 96**0.5).softmax(1)
    torch.testing.assert_close(flow(x, other, nodes, CompleteGraph(nodes, nodes)), flow.out(x + alpha @ flow.value(x)))


def test_words_depend_on_the_image_in_dfaf_but_not_in_mcan():
    dfaf, mcan, batch = build_model("dfaf"), build_model("mcan"), create_batch()
    words = torch.randn(5, 96)
    assert are_different(*(dfaf.run_blocks(batch, torch.randn(4, 96), words)[1] for _ in range(2)))
    assert not are_different(mcan(batch).question, mcan(randomize_features(batch)).question)


@pytest.mark.parametrize("layers", [1, 2])
def test_mcan_cascades_agree_only_at_one_layer(layers):
    batch = create_batch()
    a, b = (build_model("mcan", layers=layers, cascade=name)(batch).logits for name in ("encoder-decoder", "stacking"))
    assert are_different(a, b) == (layers > 1)


@pytest.mark.parametrize(("name", "expected"), [("mcan", 51_640_891), ("mcan-large", 195_551_291)])
def test_mcan_has_the_papers_size(name, expected):
    with torch.device("meta"):
        model = relvqa.create_model(name)
    assert sum(p.numel() for key, p in model.named_parameters() if "embedding" not in key) == expected


@pytest.mark.parametrize(
    ("name", "graph", "uses_labels"),
    [(n, g, g != "none") for n in ("mcan", "dfaf", "multigraph") for g in ("none", "spatial")],
)
def test_labels_matter_exactly_when_there_is_a_graph(name, graph, uses_labels):
    model, batch = build_model(name, graph=graph), create_batch()
    a, b = (model(replace_edges(batch, (0, 1, label), (2, 3, label))).logits for label in (4, 9))
    assert are_different(a, b) == uses_labels


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("regta", {}, "unknown model 'regta'; choose from regat"),
        ("regat", {"head": 2}, "no option 'head'; it has channels"),
        ("regat", {"heads": "many"}, "heads: 'many' is not valid"),
        ("regat", {"heads": 5}, "5 heads do not divide"),
        ("regat", {"dropout": 1.5}, "dropout must be"),
        ("regat", {"channels": 0}, "channels must be"),
        ("regat", {"fusion": "sum"}, "unknown fusion"),
        ("mcan", {"fusion": "ban"}, "no fusion to choose"),
        ("butd", {"graph": "spatial"}, "reads no graph"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        build_model(name, **options)

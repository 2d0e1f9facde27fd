"""What a fit finds out about a model, and what it does where the usual guess would be wrong."""

import copy

import numpy as np
import pytest
import torch
from captum import attr
from PIL import Image
from torch import nn

from netinterp_captum import (
    SVD,
    Images,
    LayerConceptGraph,
    Tabular,
    Text,
    class_importance,
    compare,
    unit_features,
)
from netinterp_captum.viz.examples import unit_prototypes
from tests.conformance.architectures import Architecture, tokenizer
from tests.zoo import Net

TEXTS = Architecture("classes", "bert").examples()


def text_fit(kind, name, layer=None, **options):
    architecture = Architecture(kind, name)
    modality = Text(tokenizer(kind == "next_token"))
    return LayerConceptGraph(architecture.model(), layer, modality=modality, **options).fit(
        architecture.examples()
    )


def mlp(run, width=4, **modules):
    torch.manual_seed(0)
    return Net(run, first=nn.Linear(width, 24), head=nn.Linear(24, 3), **modules)


def test_overrides_win_and_are_saved(tmp_path):
    concepts = text_fit("classes", "bert", facts={"task": "labels", "blank_token": 7, "padding_side": "left"})
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", concepts.forward_func, modality=concepts.modality)
    assert loaded.facts == concepts.facts and (loaded.facts.task, loaded.facts.max_length) == ("labels", 64)
    result = compare(loaded, ["a b"], 0, methods="omission")[0]
    blanked = concepts.forward_func(torch.tensor([[0, 7, 6, 2]])).logits[0, 0].item()
    assert result.output - result.scores["omission"][0] == pytest.approx(blanked, abs=1e-5)


@pytest.mark.parametrize(
    ("facts", "message"), [({"tasks": "labels"}, "key of facts"), ({"task": "tagging"}, "tags")]
)
def test_a_wrong_override_is_named_at_once(facts, message):
    with pytest.raises(ValueError, match=message):
        LayerConceptGraph(nn.Linear(2, 2), facts=facts)


def test_a_head_that_reads_the_last_position_gets_no_padding():
    inner = Architecture("embedding", "bert").model()

    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = inner, nn.Linear(32, 2)

        def forward(self, input_ids, attention_mask):
            return self.head(self.inner(input_ids, attention_mask).last_hidden_state[:, -1])

    concepts = LayerConceptGraph(Last(), modality=Text(tokenizer(False))).fit(TEXTS)
    alone = torch.cat([concepts.attribute([text], target=i % 2) for i, text in enumerate(TEXTS[:5])])
    torch.testing.assert_close(
        concepts.attribute(TEXTS[:5], target=[0, 1, 0, 1, 0]), alone, atol=1e-5, rtol=1e-4
    )
    assert concepts.facts.padding_side is None and concepts.facts.max_length == 64


def test_the_blank_is_no_token_by_which_the_model_finds_the_end():
    model = Architecture("classes", "gpt2").model()
    model.config.pad_token_id = 3  # The unknown token, which would be the blank.
    concepts = LayerConceptGraph(model, modality=Text(tokenizer(True))).fit(TEXTS)
    result = compare(concepts, TEXTS[:1], methods=("integrated_gradients", {"n_steps": 200}))[0]
    change = result.output - result.deletion["integrated_gradients"][-1]
    assert concepts.facts.blank_token != 3 and result.scores["integrated_gradients"].sum() == pytest.approx(
        change, abs=0.01
    )


def test_a_text_is_cut_to_the_positions_that_the_model_really_has():
    concepts = text_fit("classes", "roberta")
    with pytest.warns(UserWarning, match="longer than 62 tokens"):
        assert concepts.codes(["a " * 100], per="position").shape[1] == 62


def test_the_next_token_follows_the_text_and_not_its_padding():
    concepts = text_fit("next_token", "gpt2")
    padded = {"input_ids": [0, 5, 6, 1, 1], "attention_mask": [1, 1, 1, 0, 0]}
    plain, with_padding = (compare(concepts, [example], methods="omission")[0] for example in ("a b", padded))
    assert (with_padding.target, with_padding.output) == (plain.target, pytest.approx(plain.output, abs=1e-5))


def test_a_decoder_that_starts_otherwise_is_refused(monkeypatch):
    architecture = Architecture("sequence_to_sequence", "bart")
    model = architecture.model()
    monkeypatch.setattr(
        type(model), "prepare_decoder_input_ids_from_labels", lambda _, labels: labels * 0 + 9
    )
    with pytest.raises(ValueError, match="decoder starts in another way"):
        LayerConceptGraph(model, modality=Text(tokenizer(False))).fit(architecture.examples())


def test_a_concept_holds_its_inputs_in_the_models_order():
    words = copy.deepcopy(tokenizer(False))
    words.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    concepts = LayerConceptGraph(Architecture("classes", "bert").model(), modality=Text(words)).fit(TEXTS)
    ((ids, mask, types),) = concepts.concept(0).data_iter
    assert torch.equal(mask.bool(), ids != 1) and not types.any()


def test_labels_are_no_rivals():
    model, inputs = mlp(lambda m, x: m.head(m.first(3 * x)).sigmoid()), torch.randn(300, 4)
    concepts, on = LayerConceptGraph(model, "first").fit(inputs), model(inputs) > 0.5
    assert (concepts.facts.task, concepts.facts.threshold) == ("labels", 0.5)
    assert [result.direction for result in compare(concepts, inputs[:20], 1, methods="random")] == (
        2 * on[:20, 1] - 1
    ).tolist()
    expected = concepts.attribute(inputs[on[:, 1]], target=1).mean(0)
    np.testing.assert_allclose(class_importance(concepts, inputs)[1], expected, atol=1e-5)


def test_an_amount_flips_halfway_to_the_blank():
    model, inputs = mlp(lambda m, x: m.head(m.first(x)) + 100, 8), torch.randn(300, 8)
    concepts = LayerConceptGraph(model, "first", facts={"task": "regression"}).fit(inputs)
    for row, result in zip(inputs, compare(concepts, inputs[:8], methods="omission"), strict=False):
        terms = (model.head.weight @ model.first.weight * row).detach()
        explained = terms[terms.sum(1).abs().argmax()]
        needed = (
            (explained * explained.sum().sign()).sort(descending=True).values.cumsum(0)
            < explained.sum().abs() / 2
        ).sum() + 1
        assert (result.direction, result.switching_points["omission"]) == (explained.sum().sign(), needed / 8)


def test_an_output_that_is_squeezed_keeps_its_batch_axis():
    plain, inputs = mlp(lambda m, x: m.head(m.first(x).relu())), torch.randn(300, 4)
    squeezed = mlp(lambda m, x: m.head(m.first(x).relu()).squeeze())
    one, other = (
        LayerConceptGraph(model, "first").fit(inputs).explain(inputs[:1])[0] for model in (plain, squeezed)
    )
    assert one.target == other.target and np.allclose(one.shares, other.shares)


HIDDEN = {
    "category": lambda m, x: m.head(m.first(torch.cat([x[:, :3], m.table(x[:, 3].long())], 1))),
    "frozen": lambda m, x: m.head(m.first(x.detach())),
    "half frozen": lambda m, x: m.head(m.first(x + x.detach())),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_omission_stands_in_for_a_gradient_that_misses_the_input(name):
    model = mlp(HIDDEN[name], table=nn.Embedding(4, 1))
    inputs = torch.cat([torch.randn(300, 3), torch.arange(300)[:, None] % 4], 1)
    concepts = LayerConceptGraph(model, "first", modality=Tabular(list("abcd"))).fit(inputs)
    result = compare(concepts, inputs[2:3], 1, methods=["omission", "concepts", "balanced", attr.DeepLift])[0]
    assert not concepts.facts.input_gradient and concepts.facts.layer_gradient
    assert list(result.flags) == result.methods[1:] and result.scores["concepts"][3] != 0
    for scores in (result.scores["balanced"], result.scores["DeepLift"], result.by_unit().sum(axis=1)):
        np.testing.assert_allclose(scores, result.scores["omission"], atol=1e-5)
    with pytest.raises(ValueError, match="gradient at the input misses"):
        unit_features(concepts, inputs[:1], 0, to="output")


def test_a_gradient_that_misses_a_branch_after_the_layer_is_refused():
    model, inputs = mlp(lambda m, x: m.head((h := m.first(x)) + h.detach().flip(1))), torch.randn(300, 4)
    concepts = LayerConceptGraph(model, "first").fit(inputs)
    for call in (lambda: concepts.attribute(inputs[:1], target=0), lambda: concepts.explain(inputs[:1])):
        with pytest.raises(ValueError, match='Use method="ablation"'):
            call()
    forced = LayerConceptGraph(model, "first", facts={"layer_gradient": True}).fit(inputs)
    assert forced.attribute(inputs[:1], target=0).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kinks_and_rounding_raise_no_false_alarm(dtype):
    for seed in range(10):
        torch.manual_seed(seed)
        layers = [layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())]
        concepts = LayerConceptGraph(nn.Sequential(*layers).to(dtype), "2", discovery=SVD(2)).fit(
            torch.randn(20, 16)
        )
        assert concepts.facts.input_gradient and concepts.facts.layer_gradient


def test_ids_in_two_tables_get_the_gradient_of_both():
    model = mlp(
        lambda m, x: m.head(m.first(m.one(x) * m.two(x).sum(-1, True))).mean(1),
        one=nn.Embedding(9, 4),
        two=nn.Embedding(9, 2),
    )
    ids = torch.randint(1, 9, (100, 5))
    result = compare(LayerConceptGraph(model, "first").fit(ids), ids[:1], 2, methods="integrated_gradients")[
        0
    ]
    change = (model(ids[:1]) - model(0 * ids[:1]))[0, 2].item()
    assert result.scores["integrated_gradients"].sum() == pytest.approx(change, abs=1e-4) and not result.flags


def test_examples_that_depend_on_each_other_are_refused():
    model = mlp(lambda m, x, links: m.head(m.first(x + x[links[0]].mean(0))))
    with pytest.raises(ValueError, match="none may depend on another"):
        LayerConceptGraph(model, "first").fit(
            torch.randn(50, 4), additional_forward_args=torch.randint(50, (2, 9))
        )


ORDERS = {
    (4, 8, 0, 0): lambda x: x,
    (4, 8, 2, 0): lambda x: torch.cat([0 * x[:, :2], x], 1),
    (4, 8, 0, 3): lambda x: torch.cat([x, 0 * x[:, :3]], 1),
    None: lambda x: x.unflatten(1, (4, 8)).transpose(1, 2).flatten(1, 2),
}


@pytest.mark.parametrize("grid", ORDERS, ids=str)
def test_patches_are_found_by_where_the_layer_changes(grid):
    run = lambda m, x: m.head(m.first(ORDERS[grid](m.patches(x).flatten(2).mT))).mean(1)  # noqa: E731
    model, pictures = mlp(run, patches=nn.Conv2d(1, 4, 4, 4)), torch.randn(20, 1, 16, 32)
    concepts = LayerConceptGraph(model, "first", modality=Images(lambda x: x)).fit(pictures)
    best = concepts.units[0].prototypes[0]
    row, column = divmod(best.position - (grid or [0] * 3)[2], 8)
    assert concepts.facts.patch_grid == grid
    ((_, shown),) = unit_prototypes(concepts.units[0], [best])
    assert shown.peak == (grid and (column / 8, row / 4, (column + 1) / 8, (row + 1) / 4))
    assert best.excerpt.box == (grid and (4 * column, 4 * row, 4 * column + 4, 4 * row + 4))


def test_a_captum_method_made_of_others_and_a_fit_under_autocast():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12 * 16, 2))
    pictures, method = torch.randn(40, 1, 6, 6), attr.GuidedGradCam(model, model[0])
    with torch.autocast("cpu", torch.bfloat16):
        concepts = LayerConceptGraph(model, "1", pool="mean").fit(pictures)
        assert concepts.transform(pictures).dtype == concepts.codes(pictures).dtype == torch.float32
    expected = method.attribute(pictures[:1].requires_grad_(), target=1).detach().flatten()
    np.testing.assert_allclose(
        compare(concepts, pictures[:1], 1, methods=method)[0].scores["GuidedGradCam"], expected, atol=1e-6
    )


REAL = {
    "dslim/bert-base-NER": ("AutoModelForTokenClassification", "tags"),
    "distilbert/distilbert-base-cased-distilled-squad": ("AutoModelForQuestionAnswering", "spans"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", "similarity"),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", "sequence_to_sequence"),
}


@pytest.mark.parametrize("name", REAL)
def test_real_weights_from_strings(name, pretrained):
    kind, task = REAL[name]
    scenes = [
        (who, where) for who in ("Maria", "Tom", "Aisha") for where in ("Berlin", "Kenya", "Oslo", "Peru")
    ]
    examples = [(f"Where does {who} live?", f"These days {who} lives in {where}.") for who, where in scenes]
    if task not in ("spans", "similarity"):
        examples = [" ".join(pair[::-1]) if "t5" in name else pair[1] for pair in examples]
    concepts = LayerConceptGraph(
        pretrained(kind, name), modality=Text(pretrained("AutoTokenizer", name))
    ).fit(examples)
    result = compare(concepts, examples[:1], methods=["balanced", "omission"], curve_steps=1)[0]
    assert (
        concepts.facts.task == task
        and concepts.facts.input_gradient
        and concepts.explain(examples[:1])[0].adds_up
    )
    assert {"Berlin", "Maria"} & {result.features[i] for i in result.rankings["balanced"][:3]}
    assert task != "spans" or result.target.startswith("the answer 'Berlin' over ")


def test_real_weights_without_a_head(pretrained):
    name = "facebook/dinov2-small"
    model, modality = pretrained("AutoModel", name), Images(pretrained("AutoImageProcessor", name), regions=2)
    pictures = [Image.effect_mandelbrot((240, 240), (-2, -1, i / 3, 1), 40) for i in range(3)]
    concepts = LayerConceptGraph(model, modality=modality).fit(pictures)
    (ledger,) = concepts.explain(pictures[:1])
    assert (concepts.facts.task, concepts.facts.patch_grid) == ("embedding", (16, 16, 1, 0))
    assert ledger.adds_up and ledger.output == pytest.approx(1, abs=1e-4)


def test_a_model_that_samples_gets_a_warning():
    model = mlp(lambda m, x: m.head(m.first(x) + torch.randn(len(x), 24)))
    with pytest.warns(UserWarning, match="two outputs for one example"):
        assert not LayerConceptGraph(model, "first").fit(torch.randn(200, 4)).facts.repeatable


@pytest.mark.parametrize("name", ["mask", "padding_mask"])
@pytest.mark.parametrize("marks_padding", [True, False])
def test_a_mask_is_passed_the_way_round_that_hides_padding(name, marks_padding):
    torch.manual_seed(0)
    table, first, head = nn.Embedding(40, 8), nn.Linear(8, 24), nn.Linear(24, 2)

    def run(ids, mask):
        hidden = first(table(ids))
        weights = hidden[..., :1].masked_fill(mask.bool()[..., None] == marks_padding, -1e9).softmax(1)
        return head((weights * hidden).sum(1))

    forward = run if name == "mask" else lambda ids, padding_mask: run(ids, padding_mask)
    concepts, ids = (
        LayerConceptGraph(forward, first, modality=Text(tokenizer(False))).fit(TEXTS),
        torch.tensor([[0, 5, 6, 2]]),
    )
    expected = run(ids, (ids == 1) == marks_padding)[0, 0].item()
    assert concepts.facts.padding_side == "right" and concepts.explain(["a b"], 0)[0].output == pytest.approx(
        expected
    )
    assert not concepts.codes(["a b", "a b c d"], per="position")[0, 4:].any()


def test_of_several_outputs_the_explained_one_is_named_and_can_be_chosen(caplog):
    model, inputs = mlp(lambda m, x: {"hidden": (h := m.first(x)), "out": m.head(h)}), torch.randn(200, 4)
    for facts, name in ((None, "out"), ({"output": "hidden"}, "hidden")):
        (ledger,) = LayerConceptGraph(model, "first", facts=facts).fit(inputs).explain(inputs[:1], 2)
        assert ledger.output == pytest.approx(model(inputs[:1])[name][0, 2].item())
    assert "Explaining 'out'" in caplog.text
    for facts, message in (({"output": "policy"}, "names none"), ({"task": "tags"}, "does not suit")):
        with pytest.raises(ValueError, match=message):
            LayerConceptGraph(model, "first", facts=facts).fit(inputs)

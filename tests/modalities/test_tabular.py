import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from netinterp_captum import SVD, GraphCommunities, LayerConceptGraph, Tabular, compare

NAMES = ["age", "income", "height"]


@pytest.fixture
def table():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 12))
    model[0].weight.data = torch.eye(3).repeat_interleave(4, 0) + 0.05 * torch.randn(12, 3)
    rows = torch.randn(500, 3)
    concepts = LayerConceptGraph(
        model, "0", modality=Tabular(NAMES, baseline=[1, 2, 3]), discovery=GraphCommunities.paper()
    )
    return concepts, rows, pd.DataFrame(rows.numpy(), columns=NAMES)


def test_columns_are_picked_by_name_and_name_the_units(table):
    concepts, rows, frame = table
    concepts.fit(frame[NAMES[::-1]].assign(note="x"))
    torch.testing.assert_close(concepts.transform(frame), concepts.transform(rows))
    assert [unit.top_words[0] for unit in concepts.units] == [f"high {name}" for name in NAMES]
    assert concepts.units[0].prototypes[0].excerpt.text.startswith("age=")


def test_removal_puts_in_the_baseline(table):
    concepts, rows, _ = table
    modality, batch = concepts.modality, concepts.fit(rows).encode(rows[:1])
    removed = modality.remove(batch, modality.features(rows[0]), torch.tensor([[True, False, False]]))
    assert removed.args[0].tolist() == [[float(rows[0, 0]), 2, 3]]


def test_bad_tables(table):
    concepts, rows, frame = table
    for data, message in [
        (frame[NAMES[1:]], "lacks the columns"),
        (frame.assign(age="old"), "hold text"),
        (rows[:, :2], "3 feature names"),
    ]:
        with pytest.raises(ValueError, match=message):
            concepts.fit(data)


def test_pandas_rows_and_baselines_go_by_name(table):
    concepts, rows, frame = table
    backwards, batch = frame[NAMES[::-1]], concepts.fit(rows).encode(rows[:1])
    torch.testing.assert_close(concepts.transform([backwards.iloc[0]]), concepts.transform(rows[:1]))
    torch.testing.assert_close(Tabular(NAMES, baseline=backwards.mean()).blank(batch)[0], rows.mean(0))


def fitted(frame, modality, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(frame.shape[1], 12), nn.Linear(12, 2)).to(dtype)
    return model, LayerConceptGraph(model, "0", modality=modality, discovery=SVD(2)).fit(frame)


@pytest.fixture
def mixed():
    """An amount, codes whose middle one is rare, a rare flag, and a category that no majority has."""
    colours = pd.get_dummies(pd.Series(["blue"] * 30 + ["green"] * 41 + ["red"] * 30))
    codes, flags = [1] * 49 + [2] * 2 + [3] * 50, [0] * 100 + [1]
    return pd.concat(
        [pd.DataFrame({"year": range(1950, 2051), "code": codes, "flag": flags}), colours], axis=1
    )


def test_a_removed_column_takes_a_typical_value_and_the_row_stays_valid(mixed, tmp_path):
    model, concepts = fitted(mixed, Tabular(list(mixed)))
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model, modality=Tabular(list(mixed)))
    year, code, _, blue, green, _ = (model[1].weight @ model[0].weight)[0].tolist()
    expected = [(1950 - 2000) * year, (1 - 3) * code, 0, blue - green, 0, 0]
    for fit in (concepts, loaded):
        (result,) = compare(fit, mixed[:1], 0, methods=["omission", "integrated_gradients"])
        for scores in result.scores.values():
            assert list(scores) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="Name them in that order"):
        LayerConceptGraph.load(tmp_path / "fit", model, modality=Tabular(list(mixed)[::-1]))


def test_standardised_one_hot_columns(mixed):
    standardised = ((mixed - mixed.mean()) / mixed.std()).astype(float)
    _, concepts = fitted(standardised, Tabular(list(mixed)))
    blank = concepts.fitted.modality.blank(concepts.encode(standardised[:1]))
    assert blank[0, 3:].tolist() == pytest.approx(standardised.iloc[40, 3:].tolist())


def test_a_table_without_a_modality_goes_by_name(mixed):
    _, concepts = fitted(mixed, None)
    expected = torch.tensor(mixed.to_numpy(float)).float()
    assert torch.equal(concepts.encode(mixed[mixed.columns[::-1]]).args[0], expected)
    assert torch.equal(concepts.encode([mixed.iloc[0][::-1]]).args[0], expected[:1])
    with pytest.raises(ValueError, match=r"lacks the columns \['year'\]"):
        concepts.encode(mixed.rename(columns={"year": "age"}))
    with pytest.raises(ValueError, match="several columns named"):
        concepts.encode(mixed.rename(columns={"year": "code"}))


PRECISE = pd.DataFrame({"time": 1_700_000_000 + np.arange(50), "amount": 1 + 1e-10 * np.arange(50)})


@pytest.mark.parametrize("has_modality", [False, True])
@pytest.mark.parametrize("form", [lambda x: x, pd.DataFrame.to_numpy, lambda x: x.to_numpy().tolist()])
def test_a_float64_model_gets_unrounded_rows(form, has_modality):
    model, _ = fitted(PRECISE, None, torch.float64)
    modality = Tabular(list(PRECISE)) if has_modality else None
    for forward, layer in [(model, "0"), (lambda rows: model(rows.double()), model[0])]:
        concepts = LayerConceptGraph(forward, layer, modality=modality, discovery=SVD(1)).fit(form(PRECISE))
        assert concepts.encode(form(PRECISE)).args[0].tolist() == PRECISE.to_numpy().tolist()


def test_large_integers_stay_whole_and_a_float32_function_gets_float32():
    times = PRECISE[["time"]].assign(later=PRECISE.time + 1).to_numpy()
    _, concepts = fitted(times, Tabular(["time", "later"]), torch.float64)
    assert concepts.encode(times).args[0].tolist() == times.tolist()
    model, _ = fitted(PRECISE, None)
    concepts = LayerConceptGraph(lambda rows: model(rows), model[0], discovery=SVD(1)).fit(PRECISE)
    assert concepts.encode(PRECISE).args[0].dtype == torch.float32


def test_a_latent_that_fires_on_other_rows_than_its_unit_does_not_take_its_name(table):
    concepts, _, frame = table
    concepts = LayerConceptGraph(concepts.forward_func, "0", discovery=GraphCommunities(n_latents=0)).fit(
        frame
    )
    latent = concepts.latents[concepts.units[0].latents[0]]
    own_name = latent.name
    opposite = {"high": "low", "low": "high"}[own_name.split()[0]] + " " + own_name.split()[1]
    concepts = LayerConceptGraph(concepts.forward_func, "0", discovery=GraphCommunities(n_latents=0)).fit(
        frame
    )
    concepts.rename({0: opposite})
    (why,) = concepts.explain([latent.prototypes[0].example], 0)
    assert concepts.latents[latent.index].name.split()[:2] == own_name.split()[:2]
    assert f"latent {latent.index}: {own_name.split()[0]}" in repr(why)
    assert concepts.rename({0: "mine"}).latents[latent.index].name == "mine"

"""``load`` takes the fitted model in any precision, and refuses other weights and other ways of reading."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from torch import nn

import netinterp_captum as nc
from tests.released.problems import PROBLEMS, WORDS

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")
load = nc.LayerConceptGraph.load
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
RELEASED = Path(__file__).parents[1] / "released"
with_and_without_examples = pytest.mark.parametrize("examples", [True, False])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))


def in_dtype(model, *dtypes):
    model = copy.deepcopy(model)
    for dtype in dtypes:
        model.to(dtype)
    return model


def with_a_tuned_head(model, step=0.01):
    tuned = copy.deepcopy(model)
    head = list(tuned.parameters())[-2]
    head.data += step * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    return tuned


@with_and_without_examples
@pytest.mark.parametrize("fitted_in", DTYPES)
def test_precision_makes_no_other_model_and_training_does(model, fitted_in, examples, tmp_path):
    concepts = nc.LayerConceptGraph(in_dtype(model, fitted_in), "1").fit(torch.randn(100, 4))
    path = tmp_path / "fit"
    concepts.save(path, examples=examples)
    for dtypes in [*([dtype] for dtype in DTYPES), [torch.bfloat16, torch.float32]]:
        assert load(path, in_dtype(model, *dtypes)).recovery == concepts.recovery
        with pytest.raises(ValueError, match=r"other weights.*strict=False"):
            load(path, in_dtype(with_a_tuned_head(model), *dtypes))


def test_strict_false_takes_other_weights_and_forgets_the_recovery(model, tmp_path):
    path = tmp_path / "fits"
    nc.fit_layers(model, ["0", "1"], torch.randn(100, 4)).save(path)
    tuned = with_a_tuned_head(model, 1e-6)
    with pytest.raises(ValueError, match=r"fit 0.*other weights"):
        nc.load_layers(path, tuned)
    assert all("recover" in repr(fit) for fit in nc.load_layers(path, model, strict=False))
    fits = nc.load_layers(path, tuned, strict=False)
    assert all(fit.recovery is None and "recover" not in repr(fit) for fit in fits)
    fits.save(path)
    with pytest.raises(ValueError, match="other weights"):
        nc.load_layers(path, tuned)


def test_training_between_fit_and_save_is_noticed(model, tmp_path):
    original, concepts = copy.deepcopy(model), nc.LayerConceptGraph(model, "1").fit(torch.randn(100, 4))
    model.load_state_dict(with_a_tuned_head(model).state_dict())
    path = tmp_path / "fit"
    concepts.save(path)
    assert load(path, original).recovery == concepts.recovery
    with pytest.raises(ValueError, match="other weights"):
        load(path, model)


@with_and_without_examples
def test_a_model_behind_a_function_is_known_by_its_values(model, examples, tmp_path):
    concepts = nc.LayerConceptGraph(lambda x: model(x), model[1]).fit(torch.randn(100, 4))
    path = tmp_path / "fit"
    concepts.save(path, examples=examples)
    half, tuned = in_dtype(model, torch.bfloat16), with_a_tuned_head(model)
    assert load(path, lambda x: half(x.bfloat16()), layer=half[1]).recovery == concepts.recovery
    with pytest.raises(ValueError, match="computes other values"):
        load(path, lambda x: tuned(x), layer=tuned[1])


def test_the_same_weights_in_another_architecture_are_refused(model, tmp_path):
    nc.LayerConceptGraph(model, "1").fit(torch.randn(100, 4)).save(tmp_path / "fit", examples=False)
    with pytest.raises(ValueError, match="computes other values"):
        load(tmp_path / "fit", nn.Sequential(model[0], nn.Tanh(), model[2]))


def other_modalities(name, modality):
    if name == "text":
        tokenizer = copy.deepcopy(modality.tokenizer)
        tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer.model)(
            {word: index if index < 4 else 19 - index for word, index in tokenizer.get_vocab().items()},
            "[UNK]",
        )
        return [nc.Text(tokenizer)]
    if name == "bag_of_words":
        vectorizers = CountVectorizer(vocabulary=WORDS[3::-1]), TfidfVectorizer(vocabulary=WORDS[:4])
        return [nc.BagOfWords(vectorizer.fit(WORDS)) for vectorizer in vectorizers]
    if name == "images":
        return [nc.Images(lambda picture: torch.tensor(np.array(picture))[None] / 255, mode="L")]
    return [nc.Tabular(["other", "columns", "altogether"])]


@with_and_without_examples
@pytest.mark.parametrize("name", ["text", "bag_of_words", "images", "tabular"])
def test_a_missing_or_different_modality_is_refused(name, examples, tmp_path):
    problem, path = PROBLEMS[name](), tmp_path / "fit"
    problem.fit().save(path, examples=examples)
    with pytest.raises(ValueError, match=f"modality={type(problem.modality).__name__}"):
        load(path, problem.model)
    for other in other_modalities(name, problem.modality):
        with pytest.raises(ValueError, match="reads examples differently"):
            load(path, problem.model, modality=other)
        assert load(path, problem.model, modality=other, strict=False).recovery is None


def test_a_modality_of_ones_own_is_checked_on_the_prototypes(model, tmp_path):
    class Scaled(nc.Modality):
        def __init__(self, factor):
            self.factor = factor

        def encode(self, examples):
            return self.factor * torch.stack(list(examples))

    nc.LayerConceptGraph(model, "1", modality=Scaled(1)).fit(torch.randn(100, 4)).save(tmp_path / "fit")
    assert load(tmp_path / "fit", model, modality=Scaled(1)).recovery
    with pytest.raises(ValueError, match="no longer get their scores"):
        load(tmp_path / "fit", model, modality=Scaled(1.2))


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", ["default", "text", "bag_of_words", "images"])
def test_files_of_earlier_formats_are_checked_too(version, name):
    problem, path = PROBLEMS[name](), RELEASED / f"version{version}" / f"{name}.safetensors"
    for dtype in DTYPES:
        assert load(path, in_dtype(problem.model, dtype), modality=problem.modality).units
    retrained = copy.deepcopy(problem.model)
    next(retrained.parameters()).data *= 1.7
    for other in (with_a_tuned_head(problem.model), retrained.bfloat16()):
        with pytest.raises(ValueError, match="other weights"):
            load(path, other, modality=problem.modality)
    for other in other_modalities(name, problem.modality) if problem.modality else ():
        with pytest.raises(ValueError, match="reads examples differently"):
            load(path, problem.model, modality=other)

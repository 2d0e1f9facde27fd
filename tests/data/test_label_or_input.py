"""The last item of a data set's tuples reaches the model, is its label, or is refused."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from netinterp_captum import Modality, Text
from netinterp_captum.data.examples import Examples
from netinterp_captum.data.feed import Feed
from netinterp_captum.model.model import Model
from tests.words import random_texts, word_tokenizer

generator = torch.Generator().manual_seed(0)
LENGTHS = torch.randint(3, 9, (40,), generator=generator)
MASK = (torch.arange(8) < LENGTHS[:, None]).long()
IDS = torch.randint(2, 12, (40, 8), generator=generator) * MASK
TYPES = (torch.arange(8) > 1) * MASK
VALUES, OTHER_VALUES = torch.randn(2, 40, 8, generator=generator)
CLASSES = torch.arange(40) % 3
NAMES, OTHER_LABELS = ["abc"[i] for i in CLASSES], [0, 1] * 20


def encoder(ids, attention_mask=None, token_type_ids=None, labels=None): ...
def one_input(values, return_features=False): ...
def two_inputs(values, others): ...
def optional_input(values, others=None): ...
def optional_lengths(ids, lengths=None): ...
def with_loss(values, targets=None): ...


def n_inputs(function, tensors, labels=None, extra=None):
    examples = Examples.of(DataLoader(TensorDataset(*tensors), 4), labels)
    return len(Feed(examples, Modality().bind(Model(function)), extra=extra).first().inputs)


@pytest.mark.parametrize(
    ("function", "tensors", "labels", "expected"),
    [
        (encoder, (IDS, MASK), OTHER_LABELS, 2),
        (encoder, (IDS, MASK), None, 2),
        (encoder, (IDS.flip(1), MASK.flip(1).bool()), None, 2),
        (encoder, (IDS, MASK.float()), None, 2),
        (encoder, (IDS, MASK, TYPES), OTHER_LABELS, 3),
        (encoder, (IDS, MASK, 0 * TYPES), None, 3),
        (encoder, (IDS, MASK, CLASSES), None, 2),
        (encoder, (IDS, MASK, CLASSES), OTHER_LABELS, 2),
        (encoder, (IDS, MASK, IDS % 2), None, 2),
        (encoder, (IDS, IDS), OTHER_LABELS, 1),
        (one_input, (VALUES, OTHER_VALUES), None, 1),
        (with_loss, (VALUES, OTHER_VALUES), None, 1),
        (two_inputs, (VALUES, OTHER_VALUES), None, 2),
        (two_inputs, (IDS, LENGTHS), NAMES, 2),
        (optional_input, (VALUES, CLASSES), NAMES, 1),
        (optional_lengths, (IDS, CLASSES), None, 1),
    ],
)
def test_the_signature_and_the_values_settle_it(function, tensors, labels, expected):
    assert n_inputs(function, tensors, labels) == expected


@pytest.mark.parametrize("modality", [Modality(), Text(word_tokenizer())])
def test_a_mask_in_a_python_list(modality):
    loader = DataLoader(list(zip(IDS.tolist(), MASK.tolist(), strict=True)), 4)
    ids, mask = Feed(Examples.of(loader), modality.bind(Model(encoder))).whole().inputs.values()
    assert torch.equal(ids, IDS) and torch.equal(mask, MASK)


def test_additional_arguments_fill_their_parameters():
    assert n_inputs(two_inputs, (VALUES, CLASSES), extra=OTHER_VALUES) == 1


@pytest.mark.parametrize(
    ("function", "tensors", "labels"),
    [
        (optional_input, (VALUES, OTHER_VALUES), None),
        (optional_input, (VALUES, OTHER_VALUES[:, :2]), NAMES),
        (optional_input, (VALUES, CLASSES), OTHER_LABELS),
        (optional_lengths, (IDS, LENGTHS), None),
    ],
)
def test_a_doubt_is_refused(function, tensors, labels):
    with pytest.raises(ValueError, match="last_is_label=True or False"):
        n_inputs(function, tensors, labels)


def test_second_texts():
    texts, others, modality = random_texts(40), random_texts(40, shortest=3, seed=1), Text(word_tokenizer())

    def first_example(seconds, labels=None):
        return Feed(Examples.of(zip(texts, seconds, strict=True), labels), modality).examples[0]

    assert first_example(others) == first_example(others, NAMES) == (texts[0], others[0])
    assert first_example(NAMES) == first_example(NAMES, CLASSES) == texts[0]
    for seconds, labels in [(["a b c d"] * 40, None), (NAMES, OTHER_LABELS)]:
        with pytest.raises(ValueError, match="is a label or an input"):
            first_example(seconds, labels)


def test_a_flag_of_each_example_reaches_the_model():
    records = [{"values": row, "flag": index % 2 == 1} for index, row in enumerate(VALUES)]
    feed = Feed(Examples.of(records), Modality())
    flags = {int(index): batch.kwargs["flag"] for indices, batch, _ in feed.batches() for index in indices}
    assert flags == {index: record["flag"] for index, record in enumerate(records)}
    with pytest.raises(ValueError, match="in some examples and not in others"):
        feed.whole()


def test_a_field_that_the_model_takes_is_not_left_out():
    modality = Modality().bind(Model(optional_input))
    assert list(modality.encode([{"values": VALUES[0], "source": "web"}])) == ["values"]
    with pytest.raises(ValueError, match=r"takes the fields \['others'\]"):
        modality.encode([{"values": VALUES[0], "others": "web"}])
    with pytest.raises(ValueError, match="different fields"):
        modality.encode([{"values": VALUES[0]}, {"values": VALUES[1], "others": VALUES[2]}])

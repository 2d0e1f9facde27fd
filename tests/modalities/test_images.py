"""Pictures on planted and on real models."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from torch import nn

from netinterp_captum import SVD, Images, LayerConceptGraph
from tests.conftest import unavailable


def preprocess(image):
    return torch.from_numpy(np.array(ImageOps.fit(image, (32, 32)))).permute(2, 0, 1) / 128 - 0.5


def spotted(n):
    """Wide pictures, each with one bright spot inside its central square; and the spots' centres."""
    rng = np.random.default_rng(0)
    centres = rng.integers(0, 8, (n, 2)) * 16 + [8 + 64, 8]
    pictures = [
        Image.fromarray(rng.integers(0, 120, (8, 16, 3), np.uint8)).resize((256, 128)) for _ in range(n)
    ]
    for picture, (x, y) in zip(pictures, centres, strict=True):
        ImageDraw.Draw(picture).ellipse((x - 8, y - 8, x + 8, y + 8), "white")
    return pictures, centres


@pytest.mark.parametrize("as_paths", [False, True])
def test_prototypes_are_located_in_the_original_image(tmp_path, as_paths):
    pictures, centres = spotted(30)
    pictures.append(pictures[0].resize((512, 256)))
    if as_paths:
        for index, picture in enumerate(pictures):
            picture.save(tmp_path / f"{index}.png")
        pictures = [tmp_path / f"{index}.png" for index in range(31)]
    model = nn.Sequential(nn.Conv2d(3, 6, 4, stride=4))
    nn.init.uniform_(model[0].weight, 0.5, 1)
    concepts = LayerConceptGraph(model, "0", modality=Images(preprocess), discovery=SVD(1)).fit(pictures[:30])
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model, modality=Images(preprocess))
    for prototype, saved in zip(concepts.units[0].prototypes, loaded.units[0].prototypes, strict=True):
        assert np.mean(saved.example.crop(saved.excerpt.box)) > 150
        x, y = centres[prototype.index]
        assert prototype.excerpt.box == pytest.approx((x - 8, y - 8, x + 8, y + 8), abs=2)
        assert prototype.position == (y // 16, (x - 64) // 16) and prototype.profile.shape == (8, 8)
        assert min(concepts.modality.picture(prototype.example).getpixel(((x - 64) // 4, y // 4))) > 200

    twice = concepts.fit([pictures[0], pictures[30], pictures[1], pictures[2]]).units[0].prototypes
    assert len(twice) == 3


@pytest.mark.parametrize(
    ("name", "layer", "hidden"),
    [("microsoft/resnet-50", "resnet.encoder.stages.3", 4), ("google/vit-base-patch16-224", None, 1)],
)
def test_hugging_face_models(pretrained, name, layer, hidden):
    depth = {"num_hidden_layers": 2} if "vit" in name else {}
    model, processor = (
        pretrained("AutoModelForImageClassification", name, **depth),
        pretrained("AutoImageProcessor", name),
    )
    layer = layer or next(module for module in model.modules() if type(module).__name__ == "ViTLayer")
    pictures = spotted(2)[0]
    concepts = LayerConceptGraph(model, layer, modality=Images(processor), discovery=SVD(2)).fit(pictures)
    with torch.no_grad():
        states = model(
            **processor(pictures[0], return_tensors="pt"), output_hidden_states=True
        ).hidden_states[hidden][0]
    rows = states[1:] if "vit" in name else states.flatten(1).T
    assert concepts.fitted.n_rows == 2 * len(rows)
    torch.testing.assert_close(
        concepts.transform(pictures[0])[0], concepts.units.transform(rows).amax(0), rtol=1e-3, atol=1e-3
    )
    left, top, right, bottom = concepts.units[0].prototypes[0].excerpt.box
    assert -2 < left < right < 258 and -2 < top < bottom < 130
    assert concepts.attribute(pictures[:1], target=0).abs().sum() > 0


TIMM_SCRIPT = """
import torch
# Beside a build of PyTorch that it was not compiled for, torchvision imports only if these are declared.
for operator in ("nms", "qnms"):
    if torch.__version__.endswith("+cpu"):
        torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")
import timm
from PIL import Image
from netinterp_captum import SVD, Images, LayerConceptGraph

model = timm.create_model("resnet18.a1_in1k", pretrained=True)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pictures = [Image.effect_mandelbrot((300, 240), (-2, -1, i, 1), 50) for i in range(3)]
concepts = LayerConceptGraph(model, "layer4.1.act2", modality=Images(transform), discovery=SVD(3)).fit(pictures)
shares = concepts.attribute(pictures, target=5, per="neuron")
assert model.training
with torch.no_grad():
    logits = model.eval()(torch.stack([transform(picture.convert("RGB")) for picture in pictures]))
torch.testing.assert_close(shares.sum((1, 2, 3)), logits[:, 5] - model.fc.bias[5], rtol=1e-3, atol=1e-3)
"""


def test_timm_resnet():
    """`make test` keeps timm in a folder of its own, since its torchvision would change how transformers loads."""
    folder = os.path.join(sys.prefix, "timm")
    if not (os.path.isdir(folder) or importlib.util.find_spec("timm")):
        unavailable("timm is not installed")
    subprocess.run([sys.executable, "-c", TIMM_SCRIPT], env=os.environ | {"PYTHONPATH": folder}, check=True)


def test_sixteen_bit_pictures_and_byte_tensors():
    levels = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    forms = [
        Image.fromarray(levels),
        Image.fromarray(levels.astype(np.uint16) * 257),
        torch.from_numpy(levels)[None],
        torch.from_numpy(levels).int()[None] * 257,
        levels.astype(np.uint16) * 257,
    ]
    first, *others = Images(preprocess).encode(forms)
    assert all(torch.equal(first, other) for other in others)


class MaskedMean(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cells, self.head = nn.Conv2d(3, 6, 4, stride=4), nn.Linear(6, 2)

    def forward(self, pixel_values, pixel_mask=None, age=None):
        weights = 1 if pixel_mask is None else pixel_mask[:, None, ::4, ::4]
        logits = self.head((self.cells(pixel_values).relu() * weights).mean((2, 3)))
        return logits if age is None else logits * age[:, None]


def test_a_processors_mask_reaches_the_model_and_its_padding_is_left_out():
    sizes = {"size": {"max_height": 32, "max_width": 32}, "pad_size": {"height": 32, "width": 32}}
    model, processor, pictures = MaskedMean(), transformers.DetrImageProcessor(**sizes), spotted(12)[0]
    concepts = LayerConceptGraph(model, "cells", modality=Images(processor), discovery=SVD(2)).fit(pictures)
    expected = model(**processor(pictures[0], return_tensors="pt"))[0, 1].item()
    assert concepts.explain(pictures[:1], target=1)[0].output == pytest.approx(expected, abs=1e-5)
    assert concepts.fitted.n_rows == 12 * 4 * 8

    def without_mask(processor):
        function, modality = lambda pixels: model(pixels), Images(processor)
        return LayerConceptGraph(function, model.cells, modality=modality, discovery=SVD(2)).fit(pictures)

    for function in (lambda x, pixel_mask: model(x, pixel_mask), lambda **inputs: model(**inputs)):
        wrapped = LayerConceptGraph(function, model.cells, modality=Images(processor), discovery=SVD(2))
        assert wrapped.fit(pictures).explain(pictures[:1], target=1)[0].output == pytest.approx(
            expected, abs=1e-5
        )
    with pytest.raises(ValueError, match="pixel_mask"):
        without_mask(processor)
    assert without_mask(transformers.DetrImageProcessor(size=sizes["size"])).fitted.n_rows == 12 * 4 * 8


def test_a_saved_prototype_keeps_its_padding_mask(tmp_path):
    sizes = {"size": {"max_height": 32, "max_width": 32}, "pad_size": {"height": 32, "width": 32}}
    model, modality, pictures = MaskedMean(), Images(transformers.DetrImageProcessor(**sizes)), spotted(12)[0]
    LayerConceptGraph(model, "cells", modality=modality, discovery=SVD(2)).fit(pictures).save(
        tmp_path / "fit"
    )
    best = LayerConceptGraph.load(tmp_path / "fit", model, modality=modality).units[0].prototypes[0]
    torch.testing.assert_close(modality.encode([best.example]), modality.encode([pictures[best.index]]))


def test_a_records_inputs_reach_the_model_and_its_notes_do_not():
    model, mask = MaskedMean(), (torch.arange(32) < 16).expand(32, 32).long()
    records = [
        {"id": number, "image": picture, "pixel_mask": mask, "age": number + 2.0, "note": "taken at noon"}
        for number, picture in enumerate(spotted(12)[0])
    ]
    concepts = LayerConceptGraph(model, "cells", modality=Images(preprocess), discovery=SVD(2)).fit(records)
    expected = model(preprocess(records[3]["image"])[None], mask[None], torch.tensor([5.0]))[0, 1].item()
    assert concepts.explain([records[3]], target=1)[0].output == pytest.approx(expected, abs=1e-5)
    for field, message in [
        ({"depth": torch.ones(32, 32)}, "depth"),
        ({"before": records[1]["image"]}, "second picture"),
        ({"pixel_values": torch.zeros(3, 32, 32)}, "not what preprocess makes"),
    ]:
        with pytest.raises(ValueError, match=message):
            concepts.transform([records[0] | field])


def test_a_float64_model_gets_float64_pixels():
    pixels = 1 + 1e-10 * np.random.default_rng(0).random((12, 3, 32, 32))
    concepts = LayerConceptGraph(
        MaskedMean().double(), "cells", modality=Images(preprocess), discovery=SVD(2)
    )
    concepts.fit(spotted(12)[0])
    np.testing.assert_array_equal(concepts.encode(pixels).args[0], pixels)


def test_what_preprocess_returns_is_taken_whole_or_refused():
    picture = spotted(1)[0][0]
    pixels = preprocess(picture)
    assert torch.equal(Images(lambda _: {"pixel_values": pixels}).encode([picture])[0], pixels)
    assert torch.equal(
        Images(preprocess).encode([{"pixel_values": pixels.tolist(), "image": picture}])[0], pixels
    )
    for result in ({"flattened_patches": pixels}, {"pixel_values": pixels.expand(1, 5, 3, 32, 32)}):
        with pytest.raises(ValueError, match="Modality of your own"):
            Images(lambda _, result=result: result).encode([picture])


class Patches(nn.Module):
    """A class token, and then patches of 7 by 7 pixels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.tokens = nn.Conv2d(1, 6, 7, stride=7), nn.Linear(6, 6)

    def forward(self, pictures):
        patches = self.patches(pictures).flatten(2).mT
        return self.tokens(torch.cat([0 * patches[:, :1], patches], 1)).mean(1)


@pytest.mark.parametrize("as_function", [False, True])
def test_boxes_lie_on_their_patches_where_the_patch_does_not_divide_the_picture(as_function):
    model, sizes = Patches(), [(48, 69), (69, 48), (34, 90)]
    pictures = [torch.randn(1, *size) for size in sizes for _ in range(4)]
    function = (lambda pixels: model(pixels)) if as_function else model
    concepts = LayerConceptGraph(function, model.tokens, modality=Images(preprocess), discovery=SVD(2))
    modality = concepts.fit(pictures).fitted.modality
    for picture in pictures[::4]:
        rows, columns = model.patches(picture).shape[1:]
        for row, column in [(0, 1), (1, 0), (rows - 1, columns - 1)]:
            box = modality.show(picture, 1 + row * columns + column, (1 + rows * columns,)).box
            # A function hides its convolution, so its grid is stretched over the unread edge.
            expected = (7 * column, 7 * row, 7 * column + 7, 7 * row + 7)
            assert box == pytest.approx(expected, abs=6.01 if as_function else 1e-6)


@pytest.mark.parametrize("size", [(1, 1), (600, 1), (1, 600)])
def test_a_picture_one_pixel_across_is_shown_as_the_model_sees_it(size):
    shown = Images(preprocess).picture(Image.new("RGB", size, "red"))
    assert shown.getcolors() == [(32 * 32, (255, 0, 0))]


@pytest.mark.parametrize("item", [lambda scores: {"boxes": scores.diag(), "scores": scores}, torch.clone])
def test_an_output_with_one_item_for_each_picture_needs_a_target_function(item):
    network, pictures = MaskedMean(), torch.randn(12, 3, 16, 16)
    concepts = LayerConceptGraph(
        lambda pixels: [item(scores) for scores in network(pixels)],
        network.cells,
        modality=Images(preprocess),
    ).fit(pictures)

    def second_score(items, _):
        return torch.stack([(x["scores"] if isinstance(x, dict) else x)[1] for x in items])

    outputs = [ledger.output for ledger in concepts.explain(pictures[:3], second_score)]
    assert outputs == pytest.approx(network(pictures[:3])[:, 1].tolist(), abs=1e-5)
    with pytest.raises(TypeError, match="one item for each example"):
        concepts.explain(pictures[:3])


def test_pictures_of_both_orientations_are_attributed_alone_and_encoded_as_the_processor_pads_them():
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
    pictures = [picture.rotate(90 * (i % 2), expand=True) for i, picture in enumerate(spotted(12)[0])]
    concepts = LayerConceptGraph(MaskedMean(), "cells", modality=Images(processor), discovery=SVD(2))
    concepts.fit(pictures)
    for method in ("code", "gradient"):
        alone = [concepts.attribute([pictures[i]], target=i % 2, method=method) for i in range(3)]
        together = concepts.attribute(pictures[:3], target=[0, 1, 0], method=method)
        torch.testing.assert_close(together, torch.cat(alone))
    expected = dict(processor(pictures[:3], return_tensors="pt"))
    torch.testing.assert_close(dict(concepts.encode(pictures[:3]).kwargs), expected)
    with pytest.raises(ValueError, match="no pixel_mask"):
        Images(preprocess).encode_padded([torch.ones(3, 8, 4), torch.ones(3, 4, 8)])

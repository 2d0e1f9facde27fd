"""Checking that a file is loaded with the model and the modality that it was fitted with."""

import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.failures import Attempt
from ..data.batch import Batch
from ..fitting.fit import Fit, checksums
from ..modalities import BagOfWords, Images, Modality, Tabular, Text
from ..modalities.trimming import result_or_none
from ..model.layer import Layer
from ..model.tap import Tap
from ..units.excerpts import Prototype
from .stored import Evidence, StoredFit
from .weights import HALVES, Fingerprint

N_PROTOTYPES, N_VALUES = 8, 1024
# Files hold what the modality makes of this sentence and of _test_picture, so neither may change.
TEST_SENTENCE = "The QUICK brown café isn't open, 42 times!"


def _sample(values: Tensor) -> Tensor:
    flat = values.detach().cpu().reshape(-1)
    return flat[:: (len(flat) // N_VALUES) | 1].to(torch.float32, copy=True)


def _is_close(saved: Any, current: Any, tolerance: float) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(current, Tensor)):
        return type(saved) is type(current) and bool(saved == current)
    return saved.shape == current.shape and bool((saved - current).norm() <= tolerance * saved.norm())


def _test_picture() -> Image.Image:
    """It is smooth, so that two libraries resize it alike, and shows a crop, a flip or swapped channels."""
    y, x = np.mgrid[0:1:384j, 0:1:512j]
    return Image.fromarray((255 * np.dstack([x, y, 0.5 + 0.5 * np.cos(9 * x * y)])).astype(np.uint8))


def _crc(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _signature(modality: Modality) -> dict[str, Any]:
    """What the user's tokenizer, vectorizer, preprocessing or column names are like, apart from any example."""
    if isinstance(modality, Tabular):
        return {"column names": list(map(str, modality.feature_names))}
    if isinstance(modality, Text):
        ids = modality.tokenizer(TEST_SENTENCE, verbose=False)["input_ids"]
        return {"vocabulary": _crc(sorted(modality.tokenizer.get_vocab().items())), "tokens": list(ids)}
    if isinstance(modality, BagOfWords):
        names = result_or_none(lambda: list(map(str, modality.vectorizer.get_feature_names_out()))) or []
        row = modality.encode([" ".join([*names, *names[::2], *map(str.upper, names[::3]), TEST_SENTENCE])])[
            0
        ]
        return {"vocabulary": _crc(names), "word weights": _sample(row[row != 0])}
    if isinstance(modality, Images):
        result = modality.preprocess(_test_picture().convert(modality.mode))
        pixels = torch.as_tensor(result["pixel_values"][0] if isinstance(result, Mapping) else result)
        return {"picture size": list(pixels.shape[-2:]), "pixel values": _sample(pixels)}
    return {}


def _reads_at_random(modality: Modality) -> bool:
    """Releases that wrote formats 1 to 3 accepted a preprocessing with random steps."""
    if not isinstance(modality, Images):
        return False
    first, *others = (result_or_none(_signature, modality) or {} for _ in range(16))
    return not all(_is_close(first[name], other.get(name), 1e-5) for name in first for other in others)


def made_up_like(batch: Batch, layer: Layer) -> Batch | None:
    """Inputs of the same shapes that hold none of the user's data, if the model runs on them."""
    generator = torch.Generator().manual_seed(0)

    def made_up(tensor: Tensor) -> Tensor:
        shape = (2, *tensor.shape[1:]) if tensor.shape[:1] == (len(batch),) else tensor.shape
        if tensor.is_floating_point():
            return torch.rand(shape, generator=generator).to(tensor)
        return tensor.new_ones(shape)  # Ones are valid as ids, as a mask and as lengths.

    def without_objects(value: Any) -> Any:
        return value if isinstance(value, Tensor | bool | int | float) else None

    inputs = {key: without_objects(value) for key, value in batch.inputs.items()}
    stand_in = Batch(inputs, tuple(map(without_objects, batch.extra)), torch.arange(2)).map(made_up)
    return stand_in if result_or_none(Tap.calibrate, layer, stand_in) else None


def _response(tap: Tap, batch: Batch) -> dict[str, Any]:
    """A sample of the layer's activations and of the output, and the precision of the arithmetic."""
    with Attempt():
        activations, output = tap.read(batch)[0], tap.model.output_or_none(batch)
        epsilon = torch.finfo(activations.dtype).eps if activations.is_floating_point() else 0
        return {
            "layer": _sample(activations),
            "output": None if output is None else _sample(output),
            "rounding": max(epsilon, tap.model.rounding),
        }
    return {}


def _fingerprint(layer: Layer, part: str) -> Fingerprint:
    root = layer.model.root
    return Fingerprint.of(layer.module if part == "layer" or root is None else root)


def _keeps_its_score(fit: Fit, unit: int, prototype: Prototype, tolerance: float) -> bool:
    scores = result_or_none(lambda: fit.scores(fit.feed([prototype.example] * 2), "example"))
    if scores is None:
        return False
    return math.isclose(scores[0, unit], prototype.score, rel_tol=tolerance, abs_tol=tolerance)


def _best_prototypes(fit: Fit) -> list[tuple[int, Prototype]]:
    """Every unit's best prototype, then every unit's second best, each after its unit's index."""
    ranked = [
        (rank, unit.index, prototype)
        for unit in fit.units
        for rank, prototype in enumerate(unit.prototypes)
        if prototype.example is not None
    ]
    return [(unit, prototype) for _, unit, prototype in sorted(ranked, key=lambda entry: entry[:2])]


def gather_evidence(fit: Fit, batch: Batch | None) -> Evidence:
    """Of a model whose weights have changed since the fit, only the fit's checksums are evidence."""
    signature = {} if _reads_at_random(fit.modality) else result_or_none(_signature, fit.modality) or {}
    if checksums(fit.tap.layer) != fit.checksums:
        return Evidence(signature=signature)
    response = {} if batch is None else _response(fit.tap, batch)
    repeated = _response(fit.tap, batch) if batch is not None and response else {}
    is_repeatable = all(_is_close(value, repeated.get(name), 1e-4) for name, value in response.items())
    tolerance = _score_tolerance(response.get("rounding", fit.tap.model.rounding)) / 2
    return Evidence(
        signature=signature,
        weights={part: _fingerprint(fit.tap.layer, part) for part in fit.checksums},
        batch=batch if response else None,
        response=response if is_repeatable else {},
        prototypes=[
            [unit, prototype.index]
            for unit, prototype in _best_prototypes(fit)[:N_PROTOTYPES]
            if is_repeatable and all(_keeps_its_score(fit, unit, prototype, tolerance) for _ in range(2))
        ],
    )


def _score_tolerance(rounding: float) -> float:
    return max(0.01, 8 * rounding)


def _was_saved_exactly(example: Any, modality: Modality) -> bool:
    """Formats 1 to 3 lost the depth of pictures, and their releases read chats and records in other ways."""
    if isinstance(modality, Images):
        is_file = isinstance(example, str | os.PathLike) and os.path.isfile(example)
        return modality.mode in ("L", "RGB") and (is_file or getattr(example, "mode", None) in ("L", "RGB"))
    if isinstance(modality, Text):
        return isinstance(example, str) and result_or_none(_is_short, modality, example) is True
    return type(modality) is not Modality


def _is_short(modality: Text, text: str) -> bool:
    """Whether nothing is truncated, at either end."""
    longer, as_it_is = modality.lengths([f"{text} x", text])
    return longer > as_it_is


def _witnesses(fit: Fit, stored: StoredFit, is_model_known: bool) -> list[tuple[int, Prototype]]:
    """The prototypes that must still get their scores."""
    candidates = _best_prototypes(fit)
    if stored.evidence.prototypes is not None:
        return [(unit, best) for unit, best in candidates if [unit, best.index] in stored.evidence.prototypes]
    if fit.trial_batch is None or fit.trial_batch.extra or not fit.tap.model.facts.repeatable:
        return []
    if _reads_at_random(fit.modality):
        return []
    tests_the_model = not is_model_known and type(fit.modality) is Modality
    return [
        (unit, best)
        for unit, best in candidates[: 8 * N_PROTOTYPES]
        if (tests_the_model or _was_saved_exactly(best.example, fit.modality))
        and not (best.index in stored.thumbnails and isinstance(best.example, Image.Image))
    ][:N_PROTOTYPES]


@dataclass(frozen=True)
class Verdict:
    """``difference`` completes "The file was fitted ...", and is None if nothing differs.

    ``is_certain`` is False if the layers after the fitted one could not be compared.
    """

    difference: str | None = None
    is_certain: bool = field(default=True, kw_only=True)


def _same_weights(stored: StoredFit, current: Fingerprint, part: str) -> bool | None:
    """None if the file has only a checksum of weights that may since have been rounded."""
    if part in stored.evidence.weights:
        return stored.evidence.weights[part].matches(current)
    if stored.checksums[part] in current.checksums.values():
        return True
    may_be_rounded = set(current.precisions) - {stored.dtype}
    return None if may_be_rounded else False


def verify(fit: Fit, stored: StoredFit) -> Verdict:
    """``fit`` is the stored one on the model and the modality that the user has passed."""
    other_weights = Verdict(
        "to other weights than this model has. Load the original weights, in any precision, or fit anew"
    )
    evidence, current = stored.evidence, checksums(fit.tap.layer)
    part = "model" if "model" in current and "model" in stored.checksums else "layer"
    is_identical = current[part] == stored.checksums[part]
    weights = None if is_identical else _fingerprint(fit.tap.layer, part)
    is_same = weights is None or _same_weights(stored, weights, part)
    if is_same is False:
        return other_weights
    is_model_known = bool(is_same) and part == "model"

    batch = stored.trial_batch or evidence.batch
    response = {} if batch is None else _response(fit.tap, batch)
    rounding = max(fit.tap.model.rounding, *(x.get("rounding", 0) for x in (response, evidence.response)))
    if weights is not None:  # Either side may compute in float32 with weights that were rounded.
        saved_precisions = evidence.weights[part].precisions if evidence.weights else [stored.dtype]
        halves = {*weights.precisions, *saved_precisions} & set(HALVES)
        rounding = max([rounding, *(torch.finfo(getattr(torch, str(name))).eps for name in halves)])
        if not evidence.weights and weights.checksums["bfloat16"] == stored.checksums[part]:
            rounding = torch.finfo(torch.bfloat16).eps
    # Known weights leave only gross differences to find, such as another activation function.
    slack = 5 if is_model_known else 1
    for name in ("layer",) if is_model_known else ("layer", "output"):
        saved, now = evidence.response.get(name), response.get(name)
        is_comparable = name == "layer" or (
            now is not None and saved is not None and now.shape == saved.shape
        )
        if saved is not None and is_comparable and not _is_close(saved, now, slack * max(2e-3, 8 * rounding)):
            return Verdict(
                "to a model that computes other values than this one. Load that model, or fit anew"
            )

    signature = result_or_none(_signature, fit.modality) or {}
    for name, saved in evidence.signature.items():
        if not _is_close(saved, signature.get(name), 0.01):
            return Verdict(
                f"with a {stored.modality} that reads examples differently from this one: they differ in their "
                f"{name}. Pass the tokenizer, vectorizer, preprocessing or columns that the fit used"
            )

    witnesses = _witnesses(fit, stored, is_model_known)
    tolerance = _score_tolerance(rounding) * (slack if rounding > 1e-5 else 1)
    if is_model_known and evidence.prototypes is None:  # Such a file does not say whether autocast was on.
        tolerance = max(tolerance, 0.05)
    n_lost = sum(not _keeps_its_score(fit, unit, prototype, tolerance) for unit, prototype in witnesses)
    if n_lost > len(witnesses) / 4:
        return Verdict(
            f"in another way: {n_lost} of {len(witnesses)} prototypes no longer get their scores, so "
            f"{'' if is_model_known else 'the model has other weights or '}the modality reads examples "
            "differently. Pass the model, and the tokenizer, preprocessing, columns or encoder, that the fit used"
        )
    if is_same is None and not witnesses:
        return other_weights
    return Verdict(is_certain=is_same is not None)

"""Checking that a file is loaded with the model and the modality that it was fitted with.

:func:`reference_values` goes into the file as its ``evidence``, and :func:`verify` compares with it. Formats 1 to 3
have none of it, and are checked by a plain checksum and by their prototypes' scores.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.failures import Attempt
from ..base.hashing import checksum
from ..data.batch import Batch
from ..explain.embeddings import compared_texts
from ..fitting.fit import Fit, checksums
from ..modalities import BagOfWords, Images, Modality, Tabular, Text
from ..model.hook_point import HookPoint
from ..model.layer import Layer
from ..units.excerpts import Prototype
from .migrations import Record
from .trimming import result_or_none

N_PROTOTYPES, N_VALUES, N_WEIGHTS = 8, 1024, 64
HALVES = ("float16", "bfloat16")
# Files hold what the modality makes of this sentence and of _test_picture, so neither may change.
TEST_SENTENCE = "The QUICK brown café isn't open, 42 times!"
OTHER_WEIGHTS = (
    "to other weights than this model has. Load the original weights, in any precision, or fit anew"
)


class Mismatch(Exception):
    """The model or the modality is not the fit's. The message completes "The file was fitted ..."."""

    def refusal(self, file: str) -> ValueError:
        return ValueError(f"{file} was fitted {self}. To use its units all the same, pass strict=False.")


def reference_values(fit: Fit, batch: Batch | None) -> Record:
    """What a later ``load`` must find again. ``batch`` has the fit's two examples, or made-up ones."""
    signature = {} if _reads_at_random(fit.modality) else _signature(fit.modality)
    if (
        checksums(fit.hook_point.layer) != fit.checksums
    ):  # The model has been trained since, and says nothing of the fit.
        return {"signature": signature, "weights": {}, "batch": None, "response": {}, "prototypes": None}
    response, repeated = _response(fit.hook_point, batch), _response(fit.hook_point, batch)
    is_repeatable = all(_is_close(value, repeated.get(name), 1e-4) for name, value in response.items())
    tolerance = _score_tolerance(response.get("rounding", fit.hook_point.model.rounding)) / 2
    return {
        "signature": signature,
        "weights": {part: _weights(fit.hook_point.layer, part) for part in fit.checksums},
        "batch": {"inputs": batch.inputs, "extra": batch.extra} if batch and response else None,
        "response": response if is_repeatable else {},
        "prototypes": [
            [unit, prototype.index]
            for unit, prototype in _best_prototypes(fit)[:N_PROTOTYPES]
            if is_repeatable and all(_keeps_its_score(fit, unit, prototype, tolerance) for _ in range(2))
        ],
    }


def made_up_batch(like: Batch, layer: Layer) -> Batch | None:
    """Inputs of the same shapes that hold none of the user's data, if the model runs on them."""
    generator = torch.Generator().manual_seed(0)

    def made_up(tensor: Tensor) -> Tensor:
        shape = (2, *tensor.shape[1:]) if tensor.shape[:1] == (len(like),) else tensor.shape
        if tensor.is_floating_point():
            return torch.rand(shape, generator=generator).to(tensor)
        return tensor.new_ones(shape)  # Ones are valid as ids, as a mask and as lengths.

    def without_objects(value: Any) -> Any:
        return value if isinstance(value, Tensor | bool | int | float) else None

    inputs = {key: without_objects(value) for key, value in like.inputs.items()}
    batch = Batch(inputs, tuple(map(without_objects, like.extra)), torch.arange(2)).map(made_up)
    return batch if result_or_none(HookPoint.calibrate, layer, batch) else None


def verify(fit: Fit, record: Record, batch: Batch | None) -> bool:
    """Raise :class:`Mismatch` unless the fit's model and modality are those that wrote the ``record``.

    The result is False if the layers after the fitted one could not be compared.
    """
    reference, settings = record["evidence"], record["settings"]
    check_modality_class(fit.modality, settings)
    part = "model" if fit.hook_point.model.root is not None and "model" in settings["checksums"] else "layer"
    are_weights_known, weight_rounding = _check_weights(fit.hook_point.layer, part, record)
    is_model_known = are_weights_known and part == "model"

    response, saved_response = _response(fit.hook_point, batch), reference["response"]
    rounding = max(
        fit.hook_point.model.rounding,
        weight_rounding,
        response.get("rounding", 0),
        saved_response.get("rounding", 0),
    )
    # Only gross differences are left, such as another activation function.
    slack = 5 if is_model_known else 1
    _check_response(saved_response, response, slack * max(2e-3, 8 * rounding), not is_model_known)
    _check_signature(reference["signature"], fit.modality)

    tolerance = _score_tolerance(rounding) * (slack if rounding > 1e-5 else 1)
    if reference["prototypes"] is None:
        prototypes = _exactly_saved_prototypes(fit, is_model_known)
        if is_model_known:  # Such a file does not say whether autocast was on.
            tolerance = max(tolerance, 0.05)
    else:
        listed = reference["prototypes"]
        prototypes = [(unit, best) for unit, best in _best_prototypes(fit) if [unit, best.index] in listed]
    # Older files may hold pairs that an embedding model read as one text.
    prototypes = [(unit, best) for unit, best in prototypes if not compared_texts(fit.modality, best.example)]
    n_lost = sum(not _keeps_its_score(fit, unit, prototype, tolerance) for unit, prototype in prototypes)
    if n_lost > len(prototypes) / 4:
        raise Mismatch(
            f"in another way: {n_lost} of {len(prototypes)} prototypes no longer get their scores, so "
            f"{'' if is_model_known else 'the model has other weights or '}the modality reads examples "
            "differently. Pass the model, and the tokenizer, preprocessing, columns or encoder, that the fit used"
        )
    if not are_weights_known and not prototypes:
        raise Mismatch(OTHER_WEIGHTS)
    return are_weights_known


def _sample(values: Tensor) -> Tensor:
    flat = values.detach().cpu().reshape(-1)
    return flat[:: (len(flat) // N_VALUES) | 1].to(torch.float32, copy=True)


def _is_close(saved: Any, current: Any, tolerance: float) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(current, Tensor)):
        return type(saved) is type(current) and bool(saved == current)
    return saved.shape == current.shape and bool((saved - current).norm() <= tolerance * saved.norm())


def _weights(layer: Layer, part: str) -> Record:
    """Enough about the weights of the ``"layer"`` or the ``"model"`` to tell rounding from training.

    ``checksums`` has their CRC-32 when rounded to each precision, ``precisions`` the half precisions to which some
    have been rounded already, and ``sample`` a few from each tensor.
    """
    root = layer.model.root
    totals = dict.fromkeys(("float64", "float32", *HALVES), 0)
    stored_in, exact_in, sample = set(), set(HALVES), [torch.zeros(0)]
    for weight in (layer.module if part == "layer" or root is None else root).state_dict().values():
        if not isinstance(weight, Tensor) or weight.is_meta or weight.is_quantized or weight.is_sparse:
            continue
        values = weight.cpu().contiguous().view(-1)
        for name, total in totals.items():
            rounded = values.to(getattr(torch, name)) if values.is_floating_point() else values
            totals[name] = checksum(rounded, total)
            if name in exact_in and not torch.equal(rounded.to(values.dtype), values):
                exact_in.remove(name)
        stored_in.add(str(values.dtype).removeprefix("torch."))
        sample.append(values[:: 1 + len(values) // N_WEIGHTS].real.to(torch.float32, copy=True))
    precisions = [name for name in HALVES if name in stored_in | exact_in]
    return {"checksums": totals, "precisions": precisions, "sample": torch.cat(sample)}


def _are_roundings(one: Record, other: Record) -> bool:
    """Whether one of two :func:`_weights` is the other rounded, or both are roundings of the same weights."""
    precisions = ("float32", *one["precisions"], *other["precisions"])
    if any(one["checksums"][name] == other["checksums"][name] for name in precisions):
        return True
    # Neither half precision holds the other, so no checksum can agree. bfloat16 rounds by up to 2**-8.
    return (
        bool(one["precisions"] and other["precisions"] and one["precisions"] != other["precisions"])
        and one["sample"].shape == other["sample"].shape
        and torch.allclose(one["sample"], other["sample"], rtol=2**-8 + 2**-10, atol=2**-24, equal_nan=True)
    )


def _check_weights(layer: Layer, part: str, record: Record) -> tuple[bool, float]:
    """Whether the weights are surely the fit's, and by how much either side has rounded them."""
    saved_checksum, saved = record["settings"]["checksums"][part], record["evidence"]["weights"].get(part)
    if checksums(layer)[part] == saved_checksum:
        return True, 0
    current = _weights(layer, part)
    if saved is not None:
        is_known, may_be_rounded, precisions = _are_roundings(saved, current), False, saved["precisions"]
    else:  # A plain checksum cannot recognise weights that have been rounded since.
        matching = [name for name, total in current["checksums"].items() if total == saved_checksum]
        precisions = [record["settings"]["dtype"], *matching]
        is_known, may_be_rounded = bool(matching), bool(set(current["precisions"]) - {precisions[0]})
    if not is_known and not may_be_rounded:
        raise Mismatch(OTHER_WEIGHTS)
    halves = {*current["precisions"], *precisions}.intersection(HALVES)
    return is_known, max((torch.finfo(getattr(torch, name)).eps for name in halves), default=0)


def _response(hook_point: HookPoint, batch: Batch | None) -> Record:
    """A sample of the layer's activations and of the output, and the precision of the arithmetic."""
    if batch is None:
        return {}
    with Attempt():
        activations, output = hook_point.read(batch)[0], hook_point.model.output_or_none(batch)
        epsilon = torch.finfo(activations.dtype).eps if activations.is_floating_point() else 0
        return {
            "layer": _sample(activations),
            "output": None if output is None else _sample(output),
            "rounding": max(epsilon, hook_point.model.rounding),
        }
    return {}


def _check_response(saved: Record, current: Record, tolerance: float, checks_output: bool) -> None:
    names = ["layer"] if saved else []
    outputs = [response["output"] for response in (saved, current) if response.get("output") is not None]
    if checks_output and len(outputs) == 2 and outputs[0].shape == outputs[1].shape:
        names.append("output")
    if not all(_is_close(saved[name], current.get(name), tolerance) for name in names):
        raise Mismatch("to a model that computes other values than this one. Load that model, or fit anew")


def check_modality_class(modality: Modality, settings: Record) -> None:
    name = settings["modality"]
    if name != type(modality).__name__:
        wanted = "without a modality" if name == "Modality" else f"with modality={name}(...)"
        raise Mismatch(f"{wanted}. Load it in the same way")


def _test_picture() -> Image.Image:
    """It is smooth, so that two libraries resize it alike, and shows a crop, a flip or swapped channels."""
    y, x = np.mgrid[0:1:384j, 0:1:512j]
    return Image.fromarray((255 * np.dstack([x, y, 0.5 + 0.5 * np.cos(9 * x * y)])).astype(np.uint8))


def _signature(modality: Modality) -> Record:
    """What the tokenizer, vectorizer, preprocessing or column names are like. Other modalities need none."""

    def describe() -> Record:
        if isinstance(modality, Tabular):
            return {"column names": list(map(str, modality.feature_names))}
        if isinstance(modality, Text):
            vocabulary = sorted(modality.tokenizer.get_vocab().items())
            ids = modality.tokenizer(TEST_SENTENCE, verbose=False)["input_ids"]
            return {"vocabulary": checksum(ascii(vocabulary)), "tokens": list(ids)}
        if isinstance(modality, BagOfWords):
            words = result_or_none(lambda: list(map(str, modality.vectorizer.get_feature_names_out()))) or []
            (row,) = modality.encode(
                [" ".join([*words, *words[::2], *map(str.upper, words[::3]), TEST_SENTENCE])]
            )
            return {"vocabulary": checksum(ascii(words)), "word weights": _sample(row[row != 0])}
        if isinstance(modality, Images):
            result = modality.preprocess(_test_picture().convert(modality.mode))
            pixels = torch.as_tensor(result["pixel_values"][0] if isinstance(result, Mapping) else result)
            return {"picture size": list(pixels.shape[-2:]), "pixel values": _sample(pixels)}
        return {}

    return result_or_none(describe) or {}


def _check_signature(saved: Record, modality: Modality) -> None:
    current = _signature(modality)
    for name, value in saved.items():
        if not _is_close(value, current.get(name), 0.01):
            raise Mismatch(
                f"with a {type(modality).__name__} that reads examples differently from this one: they differ in "
                f"their {name}. Pass the tokenizer, vectorizer, preprocessing or columns that the fit used"
            )


def _reads_at_random(modality: Modality) -> bool:
    """Releases that wrote formats 1 to 3 accepted a preprocessing with random steps."""
    if not isinstance(modality, Images):
        return False
    first, *others = (_signature(modality) for _ in range(16))
    return not all(_is_close(first[name], other.get(name), 1e-5) for name in first for other in others)


def _score_tolerance(rounding: float) -> float:
    return max(0.01, 8 * rounding)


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


def _exactly_saved_prototypes(fit: Fit, is_model_known: bool) -> list[tuple[int, Prototype]]:
    """Those that must still get their scores, in a file that does not list them."""
    modality, batch = fit.modality, fit.trial_batch
    if (
        batch is None
        or batch.extra
        or not fit.hook_point.model.facts.repeatable
        or _reads_at_random(modality)
    ):
        return []

    def is_exact(example: Any) -> bool:
        """Formats 1 to 3 lost the depth of pictures, and their releases read chats and records in other ways."""
        if isinstance(example, Image.Image) and "is_thumbnail" in example.info:
            return False
        if isinstance(modality, Images):
            is_file = isinstance(example, str | os.PathLike) and os.path.isfile(example)
            return modality.mode in ("L", "RGB") and (
                is_file or getattr(example, "mode", None) in ("L", "RGB")
            )
        if isinstance(modality, Text):  # One more word makes it longer only if nothing is truncated.
            lengths = isinstance(example, str) and result_or_none(modality.lengths, [f"{example} x", example])
            return bool(lengths and lengths[0] > lengths[1])
        return type(modality) is not Modality or not is_model_known  # Plain tensors can test only the model.

    candidates = _best_prototypes(fit)[: 8 * N_PROTOTYPES]
    return [(unit, prototype) for unit, prototype in candidates if is_exact(prototype.example)][:N_PROTOTYPES]

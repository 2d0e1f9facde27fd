"""The explanation methods by name, and any of Captum's, as functions of a case."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from captum import attr
from torch import Tensor, nn

from . import games
from .case import Case
from .gradients import recording_gradients
from .rankings import Finding, by_balanced, by_concepts, by_omission

IG_STEPS = 32
COMPLETE = (attr.IntegratedGradients, attr.DeepLift, attr.ShapleyValueSampling, attr.KernelShap)


@dataclass(frozen=True, eq=False)
class Method:
    """``run(case, seed)`` gives a finding. An unsigned method ranks by size, whatever the decision."""

    run: Callable[[Case, int], Finding]
    signed: bool = True
    is_judged: bool = True


def _from_scores(function: Callable[..., Any], case: Case, seed: int, /, **options: Any) -> Finding:
    """For a function that gives only scores."""
    scores = np.asarray(function(case, seed, **options) if case.n_features else [], dtype=float)
    if scores.shape != (case.n_features,):
        raise ValueError(
            f"A method returned scores of shape {scores.shape} for {case.n_features} features. It must "
            "return one score for each feature."
        )
    return Finding(scores)


class _Forward(nn.Module):
    """The target as a function of the continuous input. DeepLift and its kin look for the layers inside."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.model = case, case.hook_point.model.root

    def forward(self, points: Tensor) -> Tensor:
        case = self.case
        copies = case.batch.repeat(len(points))
        values = case.continuous.call(
            lambda rows: case.target.value(case.hook_point.model(rows), rows), copies, (points,)
        )
        case.meter.forward += len(points)
        if values.requires_grad:
            case.meter.backward += len(points)
        return values


def _bound(method: Any, forward: Callable[..., Tensor]) -> Any:
    """A Captum class built on ``forward``, or a copy of an instance with ``forward`` in its model's place."""
    if isinstance(method, type):
        return method(forward)
    method = copy.copy(method)
    method.forward_func = forward
    if hasattr(method, "model"):
        method.model = forward
    # NoiseTunnel holds one further method, and GuidedGradCam two.
    for name, inner in list(vars(method).items()):
        if isinstance(inner, attr.Attribution):
            setattr(method, name, _bound(inner, forward))
    return method


def _like_input(cells: Tensor, points: Tensor, embedded: bool) -> Tensor:
    """A layer method's result on the input's cells: token by token, or stretched over the picture."""
    if cells.shape == points.shape or (embedded and cells.shape[:2] == points.shape[:2]):
        return cells
    if embedded or cells.ndim != points.ndim or cells.ndim < 3:
        raise ValueError(
            f"The method returns shape {tuple(cells.shape)}, which does not map onto an input of shape "
            f"{tuple(points.shape)}. Use a method that attributes to the input."
        )
    return attr.LayerAttribution.interpolate(cells.sum(1, keepdim=True), points.shape[2:]).expand_as(points)


def _captum_scores(method: Any, case: Case, seed: int, /, **options: Any) -> np.ndarray:
    """Methods that take a ``feature_mask`` remove whole features. The rest work on the continuous input."""
    inner = getattr(method, "attribution_method", method)
    accepted = inspect.signature(inner.attribute).parameters
    if "feature_mask" in accepted and inner is method:
        games.require_few_players(case.n_features)
        game, options = case.feature_game(), {"perturbations_per_eval": case.batch_size} | options
        with games.seeded(seed):
            built = _bound(method, lambda keep: game(keep).float())
            return np.asarray(built.attribute(torch.ones(1, case.n_features), **options)[0])
    with recording_gradients(), games.seeded(seed):
        start, end = case.ends()
        defaults = {"baselines": start, "internal_batch_size": case.batch_size}
        options = {name: value for name, value in defaults.items() if name in accepted} | options
        built = _bound(method, _Forward(case))
        if case.hook_point.model.root is None and hasattr(
            getattr(built, "attribution_method", built), "model"
        ):
            raise ValueError(
                f"{type(built).__name__} must see the model's layers. Give LayerConceptGraph the module "
                "itself, not a function that calls it."
            )
        cells = built.attribute(end.requires_grad_(), **options)
    cells = _like_input(cells, end, bool(case.continuous.tables))
    return case.per_feature(cells[0], "sum" if _is_signed(method, options) else "amax")


def _is_signed(method: Any, options: Mapping[str, Any]) -> bool:
    inner = getattr(method, "attribution_method", method)
    return not ((inner is attr.Saliency or isinstance(inner, attr.Saliency)) and options.get("abs", True))


def _captum(method: Any, case: Case, seed: int, /, **options: Any) -> Finding:
    inner = getattr(method, "attribution_method", method)
    from_blank = "baselines" in inspect.signature(inner.attribute).parameters and "baselines" not in options
    kind, inner_kind = (item if isinstance(item, type) else type(item) for item in (method, inner))
    at_layer = issubclass(inner_kind, attr.LayerAttribution)
    if issubclass(inner_kind, attr.GradientAttribution) and not case.has_gradient(at_layer):
        return by_omission(case, _is_signed(method, options))
    sides = case.sides() if from_blank and kind is not attr.FeatureAblation else [case]
    scores = [_from_scores(partial(_captum_scores, method), side, seed, **options).scores for side in sides]
    return Finding(np.concatenate(scores), is_complete=from_blank and issubclass(kind, COMPLETE))


def _lime(case: Case, seed: int, n_samples: int | None = None, n_features: int | None = None) -> np.ndarray:
    return games.lime(case.feature_game(), seed, n_samples, n_features, case.features.border)


BUILT_IN: dict[str, Callable[..., Finding]] = {
    "concepts": by_concepts,
    "balanced": by_balanced,
    "saliency": partial(_captum, attr.Saliency),
    "gradient_x_input": partial(_captum, attr.InputXGradient),
    "integrated_gradients": partial(_captum, attr.IntegratedGradients, n_steps=IG_STEPS),
    "lime": partial(_from_scores, _lime),
    "omission": partial(_from_scores, lambda case, seed: games.omission(case.feature_game())),
    "random": partial(
        _from_scores, lambda case, seed: np.random.default_rng([seed, 1]).random(case.n_features)
    ),
}
OPTIONS = {
    "concepts": ("n_units", "n_steps", "maps", "n_samples"),
    "balanced": ("n_samples",),
    "lime": ("n_samples", "n_features"),
    "omission": (),
    "random": (),
}


def as_method(method: Any, options: Mapping[str, Any]) -> Method:
    """From a built-in name, a Captum class or instance, or a ``function(predict, features)``."""
    if isinstance(method, str) and method in BUILT_IN:
        known = OPTIONS.get(method, options)  # Captum checks the options of its methods.
        for name in options:
            if name not in known:
                raise ValueError(f"{method!r} has no option {name!r}. It takes {', '.join(known) or 'none'}.")
        signed = method != "random" and (method != "saliency" or _is_signed(attr.Saliency, options))
        return Method(partial(BUILT_IN[method], **options), signed, is_judged=method != "random")
    if hasattr(method, "attribute"):
        return Method(partial(_captum, method, **options), _is_signed(method, options))
    if not callable(method):
        raise ValueError(
            f"There is no method {method!r}. Choose among {', '.join(map(repr, BUILT_IN))}, "
            "or pass a Captum class such as captum.attr.DeepLift."
        )

    def run(case: Case, seed: int) -> Any:
        with games.seeded(seed):
            return method(case.feature_game(), list(case.features.names), **options)

    return Method(partial(_from_scores, run))


def _name(method: Any) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


def named_methods(methods: Any) -> dict[str, Method]:
    def has_options(entry: Any) -> bool:
        return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Mapping)

    if isinstance(methods, str) or has_options(methods) or not isinstance(methods, Iterable):
        methods = [methods]
    chosen: dict[str, Method] = {}
    for name, entry in methods.items() if isinstance(methods, Mapping) else ((None, x) for x in methods):
        method, options = entry if has_options(entry) else (entry, {})
        name = name or _name(method)
        if name in chosen:
            raise ValueError(f"Two methods are called {name!r}. Name them, as in methods={{'name': method}}.")
        chosen[name] = as_method(method, options)
    if not chosen:
        raise ValueError(f"methods is empty. Choose among {', '.join(map(repr, BUILT_IN))}.")
    return chosen

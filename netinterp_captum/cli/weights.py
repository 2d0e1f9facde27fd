"""Whether the model that transformers built is the one that a checkpoint holds.

transformers makes up the weights that are missing, and drops those that it has no place for.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..data.batch import Batch
from ..modalities import Modality
from ..model.model import Model

# Parts that only pre-training runs, and constants that older versions of transformers saved.
LEFTOVER = re.compile(
    r"(^|\.)(pooler|embeddings_project)\."
    r"|^(cls|predictions|sop_classifier|vocab_(transform|layer_norm|projector)|lm_head\.(dense|layer_norm|decoder))\."
    r"|(^|\.)(lm_head\.bias|mask_token|masked_bias|causal_mask|(attn|attention)\.bias|inv_freq|position_ids"
    r"|token_type_ids|relative_position_index|num_batches_tracked)$"
)


def _listed(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _dropped(model: Any, unexpected: Iterable[str]) -> list[str]:
    """The unused weights that belong to the backbone, or to a head where the model was built without one."""
    backbone = {model.base_model_prefix, *dict(model.base_model.named_children())}
    has_head = model.base_model is not model
    return [
        key
        for key in unexpected
        if not LEFTOVER.search(key) and (not has_head or key.split(".")[0] in backbone)
    ]


@torch.no_grad()
def _reach_the_output(missing: list[str], model: Any, modality: Modality, sample: Any) -> bool:
    """Runs the sample with NaN in the missing weights. They are then set to 0, so that every load is the same."""
    weights = [
        weight for key, weight in model.state_dict().items() if key in missing and weight.is_floating_point()
    ]
    if not weights:
        return False
    if any("expert" in key for key in missing):  # One sample does not visit every expert.
        return True
    for weight in weights:
        weight.fill_(torch.nan)
    runner = Model(model)
    bound = modality.bind(runner.knowing(**modality.declared_facts(runner)))
    output = runner.output_or_none(Batch.of(bound.encode([sample])))
    for weight in weights:
        weight.zero_()
    return output is None or bool(output.isnan().any())


def require_whole(name: str, model: Any, report: Mapping[str, Any], modality: Modality, sample: Any) -> None:
    """``report`` is the loading information of ``from_pretrained``. A pooler that was never saved is removed."""
    kind = type(model).__name__
    remedy = (
        "Save the model again with save_pretrained or, if it is of a class of your own, load it in Python and pass "
        "it to LayerConceptGraph."
    )
    # Some versions of transformers list the shapes beside each name.
    mismatched = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    if mismatched:
        raise ValueError(
            f"The shapes of {_listed(mismatched)} in {name} differ from its config.json. {remedy}"
        )
    missing = list(report["missing_keys"])
    pooler_is_optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    if pooler_is_optional and any(key.startswith("pooler.") for key in missing):
        model.pooler = None
        missing = [key for key in missing if not key.startswith("pooler.")]
    if _reach_the_output(missing, model, modality, sample):
        raise ValueError(
            f"{name} lacks {_listed(missing)}, so that part of its {kind} would be random. {remedy}"
        )
    if dropped := _dropped(model, report["unexpected_keys"]):
        raise ValueError(
            f"{name} holds {_listed(dropped)}, which the {kind} of its config.json would leave out. {remedy}"
        )

"""SAELens: ``sae_weights.safetensors``, the ``cfg.json`` of any version, and a checkpoint's scale or whitening."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file

from ..weights import Weights
from . import config
from .config import OTHER_ARCHITECTURE, TRANSCODER, Contents, Fields, Tensors

ARCHITECTURES = ("standard", "topk", "jumprelu", "gated")
NORMALIZATIONS = {
    "none": None,
    "constant_norm_rescale": "length",
    "layer_norm": "layer_norm",
    "expected_average_only_in": None,
    "covariance_whitening": None,
}
OLD_NAMES = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
# From version 6 these are in "metadata", whose other entries SAELens never computes with.
MODEL_FIELDS = """
    hook_name hook_head_index hook_name_out hf_hook_name hf_hook_name_out model_name model_class_name
    model_from_pretrained_kwargs sae_lens_training_version
"""
# Before version 6, cfg.json holds all the settings of the run. None of these affects the trained autoencoder's use.
TRAINING_FIELDS = """
    *_coefficient *_compilation_mode *_steps *_tokens *wandb* act_store_device adam_beta? autocast* b_dec_init_method
    cached_activations_path checkpoint_path compile_* context_size dataset_* dead_feature_* decoder_*init* device
    dtype eval_batch_size_prompts expansion_factor feature_reinit_scale feature_sampling_* finetuning_method
    finetuning_scaling_factor from_pretrained_path hook_eval hook_layer hook_point_eval hook_point_layer
    init_encoder_as_decoder_transpose is_dataset_tokenized jumprelu_bandwidth jumprelu_init_threshold
    jumprelu_sparsity_loss_mode jumprelu_ste_to_input jumprelu_tanh_scale lp_norm lr lr_* model_kwargs
    mse_loss_normalization n_batches_in_buffer n_checkpoints n_eval_batches n_restart_cycles neuronpedia_id
    noise_scale normalize_sae_decoder prepend_bos resample_batches resume run_name sae_lens_version
    scale_sparsity_penalty_by_decoder_norm seed seqpos_slice store_batch_size* streaming target_l0
    tokens_per_buffer train_batch_size use_cached_activations use_ghost_grads use_sparse_activations verbose
"""
# Earlier versions trained on a model whose weights TransformerLens had processed, unless they were told otherwise.
FIRST_UNPROCESSED_VERSION = (3, 20)
RESIDUAL_HOOK = re.compile(
    r"hook_(resid_\w+|(attn|mlp)_(in|out)|(pos_)?embed)$|^blocks\.\d+\.((attn|mlp)\.)?hook_out$"
)
# TransformerLens centres no model with RMSNorm, whatever it is asked.
RMS_NORM_MODELS = re.compile(
    r"llama|gemma|mi[sx]tral|qwen|phi-?[34]|\byi-|mamba|deepseek|smollm|gpt-oss", re.I
)
MODELS_WITHOUT_VALUE_BIASES = re.compile(r"llama|gemma|mi[sx]tral|qwen3", re.I)


def _architecture(fields: Fields) -> str:
    kind, function = fields.pop("architecture", "standard"), fields.pop("activation_fn", "relu")
    arguments = dict(fields.pop("activation_fn_kwargs", {}))
    # Before version 6, top-k was an activation function of the standard architecture.
    if kind in ("standard", "topk") and function == "topk":
        kind = "topk"
    elif function != "relu" and kind in ARCHITECTURES:
        kind = f"{kind} with {function}"
    if kind == "topk":
        fields["k"] = arguments.pop("k", fields.get("k", 0))
    if arguments.pop("signed", False):
        kind = f"signed {kind}"
    fields.update({f"activation_fn_kwargs.{name}": value for name, value in arguments.items()})
    if kind not in ARCHITECTURES:
        advice = "Save it with save_inference_model." if "batchtopk" in str(kind) else OTHER_ARCHITECTURE
        advice = TRANSCODER if "transcoder" in str(kind) else advice
        raise ValueError(
            f"The architecture {kind!r} is not supported, only {', '.join(ARCHITECTURES)}. {advice}"
        )
    return kind


def _weights(kind: str, fields: Fields, tensors: Tensors) -> Weights:
    W_enc, W_dec = tensors.pop("W_enc"), tensors.pop("W_dec")
    b_enc = tensors.pop("b_gate" if kind == "gated" else "b_enc")
    rule: dict[str, Any] = {}
    if kind == "gated":
        gain = tensors.pop("r_mag").exp()
        rule = {"gain": gain, "lift": tensors.pop("b_mag") - gain * b_enc}
    elif kind == "jumprelu":
        is_log = "log_threshold" in tensors
        rule = {"threshold": tensors.pop("log_threshold").exp() if is_log else tensors.pop("threshold")}
    elif kind == "topk":
        rule = {"k": fields.pop("k")}
        if fields.pop("rescale_acts_by_decoder_norm", False):
            lengths = W_dec.norm(dim=1)
            W_enc, b_enc = W_enc * lengths, b_enc * lengths
            W_dec = W_dec / lengths.where(lengths > 0, 1.0)[:, None]
    is_finetuned = fields.get("finetuning_scaling_factor") or fields.get("finetuning_method")
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors and (is_finetuned or (tensors[name] == 1).all()):
            W_dec = W_dec * tensors.pop(name)[:, None]
    subtract_bias = bool(fields.pop("apply_b_dec_to_input", True))
    return Weights(W_enc, W_dec, b_enc, tensors.pop("b_dec"), subtract_bias, **rule)


def _scaling_factor(folder: Path, version: tuple[int, ...]) -> Any:
    """What the rows were multiplied by in training, unless the weights already allow for it."""
    scaler, store = folder / "activation_scaler.json", folder / "activations_store_state.safetensors"
    factor = config.read_fields(scaler).get("scaling_factor") if scaler.exists() else None
    if factor is None and store.exists() and version < (6,):
        # Version 5 keeps the factor here until it folds it into the weights, and never updates cfg.json.
        with safe_open(store, "pt") as state:
            name, names = "estimated_norm_scaling_factor", state.keys()
            factor = state.get_tensor(name).item() if name in names else 1.0
    if factor is None:
        raise ValueError(
            "It was trained on scaled rows (expected_average_only_in), and no file beside it gives the scale. Copy "
            'activation_scaler.json there, or write one: {"scaling_factor": x}. For a published autoencoder, x is '
            "its norm_scaling_factor in SAELens' pretrained_saes.yaml. It is 1 if the scale is already in the weights."
        )
    return factor


def _whitened(weights: Weights, folder: Path) -> Weights:
    path = folder / "activation_whitening.safetensors"
    if not path.exists():
        raise ValueError(
            f"It was trained on whitened rows (covariance_whitening). Copy {path.name} beside it."
        )
    whitening = load_file(path)
    return weights.whitened(*(whitening[name].float() for name in ("mean", "matrix", "inverse_matrix")))


def _training_version(model: Fields, fields: Fields) -> tuple[int, ...]:
    """Empty if it is not stated. Only the versions before 3 spoke of a hook point."""
    numbers = re.findall(r"\d+", str(model.get("sae_lens_training_version", "")))
    return tuple(map(int, numbers)) or ((0,) if "hook_point" in fields else ())


def _was_processed(step: str, model: Fields, version: tuple[int, ...]) -> bool:
    """Whether TransformerLens was asked to take this step on the model's weights."""
    if model.get("model_class_name", "HookedTransformer") not in ("HookedTransformer", "TransformerBridge"):
        return False
    by_default = "model_name" in model and () < version < FIRST_UNPROCESSED_VERSION
    return bool(model.get("model_from_pretrained_kwargs", {}).get(step, by_default))


def _was_centred(model: Fields, version: tuple[int, ...]) -> bool:
    return (
        _was_processed("center_writing_weights", model, version)
        and bool(RESIDUAL_HOOK.search(model.get("hook_name", "hook_resid_post")))
        and not RMS_NORM_MODELS.search(model.get("model_name", ""))
    )


def _place(model: Fields, version: tuple[int, ...]) -> str | None:
    """A place that the plain model does not have is described in words, which match no layer."""
    for name in ("hook_name", "hf_hook_name"):
        if model.get(f"{name}_out", model.get(name)) != model.get(name):
            raise ValueError(TRANSCODER)
    hook = model.get("hf_hook_name", model.get("hook_name"))
    if hook is None:
        return None
    if "hook_head_index" in model:
        return f"head {model['hook_head_index']} of {hook}"
    has_value_biases = not MODELS_WITHOUT_VALUE_BIASES.search(model.get("model_name", ""))
    if hook.endswith("hook_z") and (
        (has_value_biases and _was_processed("fold_value_biases", model, version))
        or model.get("model_from_pretrained_kwargs", {}).get("refactor_factored_attn_matrices")
    ):
        return f"{hook} after TransformerLens had changed the attention's weights"
    return hook


def read(file: Path, tensors: Tensors) -> Contents:
    written = config.read_fields(file.with_name("cfg.json"))
    fields = {OLD_NAMES.get(name, name): value for name, value in written.items()}
    model = {name: fields.pop(name) for name in MODEL_FIELDS.split() if name in fields}
    model |= {name: value for name, value in fields.pop("metadata", {}).items() if value is not None}
    version = _training_version(model, written)

    weights = _weights(_architecture(fields), fields, tensors)
    config.take_sizes(fields, weights, "d_in", "d_sae")
    # With hook_z the heads lie side by side, as they do in the input of the attention's last projection.
    reshaping = fields.pop("reshape_activations", "none")
    if reshaping not in ("none", "hook_z"):
        raise ValueError(f"reshape_activations={reshaping!r} is not supported, only none and hook_z.")

    norm = fields.pop("normalize_activations", "none")
    if isinstance(norm, bool):
        norm = "expected_average_only_in" if norm else "none"
    if norm not in NORMALIZATIONS:
        raise ValueError(
            f"normalize_activations={norm!r} is not supported, only {', '.join(NORMALIZATIONS)}."
        )
    if norm == "expected_average_only_in":
        weights = weights.scaled(_scaling_factor(file.parent, (6,) if "metadata" in written else version))
    elif norm == "covariance_whitening":
        weights = _whitened(weights, file.parent)

    normalize = NORMALIZATIONS[norm]
    if _was_centred(model, version):
        if normalize == "length":
            # A centred row of length sqrt(width) is a standardised one, but for this factor.
            width = weights.b_dec.numel()
            weights = weights.scaled((width / (width - 1)) ** 0.5)
        normalize = "layer_norm" if normalize else "center"
    unknown = config.unknown_fields(fields, TRAINING_FIELDS)
    return replace(weights, normalize=normalize), _place(model, version), unknown

"""Finding the site that a sparse autoencoder's hook name, such as ``blocks.3.hook_resid_post``, stands for."""

import re
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import nn

from ..data.batch import Batch
from .layer import Layer, Site
from .model import Model, named_layers, unwrapped
from .threads import thread_local

# TransformerLens' hooks in a block, as Hugging Face's modules. The first module that the block has is the one.
BLOCK_HOOKS = {
    "hook_resid_mid": """
        pre_feedforward_layernorm.input ln_2.input post_attention_layernorm.input final_layer_norm.input
    """,
    "hook_attn_out": "post_self_attn_layernorm attn self_attn attention self_attention.dense",
    "hook_mlp_out": "post_feedforward_layernorm post_mlp_layernorm mlp fc2",
    "attn.hook_out": "attn self_attn attention self_attention",
    "mlp.hook_out": "mlp fc2",
    "attn.hook_z": """
        attn.c_proj.input attn.out_proj.input attn.attention.out_proj.input attention.dense.input
        self_attn.o_proj.input self_attn.out_proj.input self_attn.dense.input self_attention.dense.input
    """,
    "mlp.hook_pre": "mlp.c_fc mlp.gate_proj mlp.dense_h_to_4h mlp.fc_in mlp.fc1 fc1",
    "mlp.hook_post": """
        mlp.c_proj.input mlp.down_proj.input mlp.dense_4h_to_h.input mlp.fc_out.input mlp.fc2.input fc2.input
    """,
}
# Exceptions, for the blocks that have a certain module.
EXCEPTIONS = {
    # Gemma 2 and 3 and OLMo 2 normalise what the attention adds to the stream.
    "post_feedforward_layernorm": {
        "hook_attn_out": "post_attention_layernorm",
        "hook_resid_mid": "pre_feedforward_layernorm.input mlp.input",
    },
    # BLOOM's MLP returns the whole stream.
    "mlp.gelu_impl": {"hook_mlp_out": "mlp.dense_4h_to_h"},
}
OTHER_TOWER = re.compile(r"vision|visual|audio")
TOLERANCE = 1e-4


def _of_the_text_model(names: Iterable[str]) -> list[str]:
    """A model of several modalities has like-named layers for each. A name without a prefix is the text's."""
    names = list(names)
    return [name for name in names if not OTHER_TOWER.search(name)] or names


def _module_site(layers: dict[str, nn.Module], hook_name: str) -> Site | None:
    """Each head and wrapper gives the same module another prefix, so the longest ending that matches counts."""
    parts = hook_name.split(".")
    # BERT's blocks have modules that are called "output".
    is_module = any(f".{name}".endswith(f".{hook_name}") for name in layers)
    is_side = parts[-1] in ("input", "output") and not is_module
    use_input = is_side and parts[-1] == "input"
    parts = parts[:-1] if is_side else parts
    for start, part in enumerate(parts):
        ending = ".".join(parts[start:])
        if ending in layers:
            return Site(ending, use_input=use_input)
        matches = _of_the_text_model(name for name in layers if name.endswith(f".{ending}"))
        if matches:
            is_unique = len({layers[name] for name in matches}) == 1
            return Site(matches[0], use_input=use_input) if is_unique else None
        # Without its list of blocks or its tower, a name would stand for other modules.
        if re.match(r"[^.]*\.\d|\d", ending) or OTHER_TOWER.search(part):
            break
    return None


def _blocks(layers: dict[str, nn.Module]) -> list[str]:
    """The names of the blocks: the children of the list that holds most weights."""
    lists = _of_the_text_model(
        name
        for name, module in layers.items()
        if isinstance(module, nn.ModuleList)
        or (isinstance(module, nn.Sequential) and len({type(child) for child in module}) == 1)
    )
    if not lists:
        return []
    stack = max(lists, key=lambda name: sum(weight.numel() for weight in layers[name].parameters()))
    return [f"{stack}.{name}".lstrip(".") for name, _ in layers[stack].named_children()]


def _hook_site(layers: dict[str, nn.Module], number: int, hook: str) -> Site | None:
    blocks = _blocks(layers)
    if number >= len(blocks):
        return None
    block = blocks[number]
    if hook in ("hook_resid_pre", "hook_in"):
        return Site(blocks[number - 1]) if number else Site(block, use_input=True)
    if hook in ("hook_resid_post", "hook_out"):
        return Site(block)
    choices = BLOCK_HOOKS.get(hook, "")
    for marker, hooks in EXCEPTIONS.items():
        if f"{block}.{marker}" in layers:
            choices = hooks.get(hook, choices)
    for choice in choices.split():
        name = f"{block}.{choice.removesuffix('.input')}"
        if name in layers:
            return Site(name, use_input=choice.endswith(".input"))
    return None


def site_of_hook_name(root: nn.Module, hook_name: str) -> Site | None:
    """The name is one of TransformerLens' hooks or a module's, which may end in ``.input`` or ``.output``."""
    if " " in hook_name:
        return None
    layers = named_layers(root)
    if "hook_" not in hook_name or hook_name in layers:
        return _module_site(layers, hook_name)
    in_block = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook_name)
    if in_block:
        return _hook_site(layers, int(in_block[1]), in_block[2])
    embedding = getattr(Model(root).core, "get_input_embeddings", None)
    if hook_name in ("hook_embed", "embed.hook_out") and embedding:
        name = next(name for name, module in layers.items() if module is embedding())
        # BLOOM's embedding includes a norm.
        return Site(f"{name}_layernorm" if f"{name}_layernorm" in layers else name)
    return None


def enclosing_model(layer: Layer, batch: Batch) -> nn.Module:
    """The user's model or, if that is a function, the outermost module it calls that holds the layer."""
    if layer.model.root is not None:
        return layer.model.root
    called: list[nn.Module] = []
    record = thread_local(lambda module, _: called.append(module))
    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(record):
        layer.model(batch)
    return unwrapped(next((module for module in called if layer.module in module.modules()), layer.module))


def same_activations(one: Layer, other: Layer, batch: Batch) -> bool:
    """One tensor has many names: a block's output is the next block's input, and that of its first norm."""
    tensor_of = attrgetter("module", "site.use_input", "site.output", "site.call")
    if tensor_of(one) == tensor_of(other):
        return True
    first, second = (layer.observe(batch)[0].flatten().cpu().float() for layer in (one, other))
    return first.shape == second.shape and bool(torch.dist(first, second) <= TOLERANCE * first.norm())

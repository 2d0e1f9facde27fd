"""Hugging Face models, by name or folder, and the check that what transformers builds is what was saved."""

import inspect
import json
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from .. import Token, Versus
from ..base.classes import class_index, configured_names, labels_in
from ..base.failures import is_resource_failure
from ..data.batch import Batch
from ..io.container import read_fits
from ..modalities import Images, Modality, Text
from ..model.layer import find_layer
from ..model.model import Model, named_layers
from .data import IMAGE_SUFFIX, require_image

try:
    import transformers
except ImportError as error:
    raise ImportError("This command needs transformers. Run: pip install transformers") from error

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
SAVE_AGAIN = "Save it there with save_pretrained, or download it again."
# Parts that only pre-training runs, and constants that older versions of transformers saved.
LEFTOVER = re.compile(
    r"(^|\.)(pooler|embeddings_project)\."
    r"|^(cls|predictions|sop_classifier|vocab_(transform|layer_norm|projector)|lm_head\.(dense|layer_norm|decoder))\."
    r"|(^|\.)(lm_head\.bias|mask_token|masked_bias|causal_mask|(attn|attention)\.bias|inv_freq|position_ids"
    r"|token_type_ids|relative_position_index|num_batches_tracked)$"
)


@contextmanager
def _reading(problem: str, remedy: str = SAVE_AGAIN) -> Iterator[None]:
    """The readers of damaged files raise errors of any type, down to a bare ``Exception`` from tokenizers."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError) or is_resource_failure(error):
            raise
        cause = textwrap.shorten(str(error), 300, placeholder=" ...")
        raise ValueError(f"{problem} ({type(error).__name__}: {cause}). {remedy}") from error


def _model_class(name: str, config: Any) -> Any:
    if not config.architectures:
        with _reading(f"{name} names no model class"):
            return transformers.MODEL_MAPPING[type(config)]
    kind = getattr(transformers, str(config.architectures[0]), None)
    if not hasattr(kind, "main_input_name"):
        raise ValueError(
            f"{name} holds a {config.architectures[0]}, a class that transformers does not have. Load the model in "
            'Python and pass it to LayerConceptGraph, or correct "architectures" in its config.json.'
        )
    return kind


def _saved_json(name: str, file: str) -> Any:
    """None if the model has no such file."""
    try:
        path = transformers.utils.cached_file(name, file)
    except OSError:
        return None
    with _reading(f"Cannot read the {file} of {name}"):
        return json.loads(Path(str(path)).read_text(encoding="utf-8"))


def _is_sentence_encoder(name: str) -> bool:
    """Whether sentence-transformers saved it, with a pooling that transformers knows nothing of."""
    if _saved_json(name, "modules.json") is None:
        return False
    settings = _saved_json(name, "config_sentence_transformers.json") or {}
    return bool(settings.get("model_type", "SentenceTransformer") == "SentenceTransformer")


def _sentence_encoder(name: str, device: str, precision: Mapping[str, Any]) -> Any:
    with _reading(f"Cannot read the modules.json of {name}"):
        kinds = [str(module["type"]) for module in _saved_json(name, "modules.json")]
    foreign = [kind for kind in kinds if not kind.startswith("sentence_transformers.")]
    if foreign:  # Older versions of sentence-transformers would import it from any folder.
        raise ValueError(
            f"{name} has a module with code of its own, {foreign[0]}, which this command does not run. Load the "
            "model in Python and pass it to LayerConceptGraph."
        )
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ImportError(
            f"{name} is a sentence encoder, whose pooling needs another package. Run: pip install "
            "sentence-transformers"
        ) from error
    with _reading(f"Cannot load the sentence encoder {name}"):
        model = SentenceTransformer(
            name, device=device, trust_remote_code=False, model_kwargs=dict(precision)
        )
    return model.to(*precision.values()) if precision else model


@dataclass(frozen=True)
class HubModel:
    """A model whose configuration has been read, and whose weights have not."""

    name: str
    config: Any
    kind: Any
    is_sentence_encoder: bool = False

    @classmethod
    def find(cls, name: str) -> "HubModel":
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        problem = f"{name!r} is not a Hugging Face model or a folder that holds one"
        with _reading(problem, "Check the name, and the folder's config.json."):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = _model_class(name, config)
        if kind.main_input_name not in ("input_ids", "pixel_values"):
            raise ValueError(
                f"{name} takes neither texts nor images. Use the library with a Modality of your own."
            )
        return cls(name, config, kind, kind.main_input_name == "input_ids" and _is_sentence_encoder(name))

    def as_fitted(self, path: Path) -> "HubModel":
        """The model as a saved fit has it. One that was made on a sentence encoder's bare transformer stays so."""
        if self.is_sentence_encoder and not read_fits(path)[0].record["trial"]["facts"].get("takes_mapping"):
            return replace(self, is_sentence_encoder=False)
        return self

    @property
    def takes_images(self) -> bool:
        return bool(self.kind.main_input_name == "pixel_values")

    @property
    def sample(self) -> Any:
        return Image.new("RGB", (256, 256), "grey") if self.takes_images else "A short sample text."

    def require_layer(self, name: str) -> None:
        """Check the name on an empty copy of the model, which needs no download."""
        if self.is_sentence_encoder:  # Its configuration describes only one of its modules.
            return
        with _reading(f"Cannot build the model of {self.name}"), torch.device("meta"):
            empty = self.kind(self.config)
        find_layer(empty, name)

    def layer_name(self, model: torch.nn.Module, name: str) -> str:
        """A sentence encoder's layers may also go by the names that they have in its transformer."""
        layers = named_layers(model)
        if not self.is_sentence_encoder or name in layers:
            return name
        core = find_layer(model, Model(model).core or model)[1]
        return f"{core}.{name}" if f"{core}.{name}" in layers else name

    def example(self, text: str, pair: str | None = None) -> Any:
        """The example that a command's INPUT and ``--pair`` stand for."""
        if self.takes_images and pair is not None:
            raise ValueError(f"{self.name} takes one image, and no second text. Drop --pair.")
        if self.takes_images:
            return require_image(Path(text))
        if IMAGE_SUFFIX.fullmatch(Path(text).suffix) and os.path.isfile(text):
            raise ValueError(f"{self.name} reads texts, but {text} is an image.")
        return text if pair is None else (text, pair)

    def target(self, first: str | None, second: str | None = None) -> Any:
        """The target that ``--target`` and ``--versus`` stand for."""
        if first is None:
            return None
        if self.is_sentence_encoder and second is None:
            return int(first) if first.isdecimal() else first
        if second is not None:
            return Versus(self._name_or_number(first), self._name_or_number(second))
        target = self._name_or_number(first)
        return Token(target) if self.kind.can_generate() else target

    def _name_or_number(self, text: str) -> str | int:
        if text.isdecimal() and text not in self.config.id2label.values():
            return int(text)
        if configured_names(labels_in(self.config)) and not self.kind.can_generate():
            class_index(labels_in(self.config), text)  # A misspelt name shows now, not after a fit.
        return text

    def _modality(self, max_length: int | None) -> Modality:
        if self.takes_images:
            with _reading(f"Cannot load the image processor of {self.name}"):
                processor = transformers.AutoImageProcessor.from_pretrained(
                    self.name, trust_remote_code=False
                )
            return Images(processor)
        with _reading(f"Cannot load the tokenizer of {self.name}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        # Without its files, transformers makes a tokenizer of special tokens and at most a word boundary.
        special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        ids = [index for token, index in tokenizer.get_vocab().items() if token not in special]
        if len(ids) <= 1:
            raise ValueError(f"{self.name} has no tokenizer, so every word would be unknown. {SAVE_AGAIN}")
        n_embeddings = getattr(self.config, "vocab_size", None)
        if n_embeddings and max(ids) >= n_embeddings:
            raise ValueError(
                f"The tokenizer in {self.name} has {max(ids) + 1:,} tokens but the model only {n_embeddings:,}, so "
                "it is another model's. Save the model's own tokenizer there with save_pretrained."
            )
        return Text(tokenizer, max_length=max_length)

    def load(
        self, device: str, dtype: str | None = None, max_length: int | None = None
    ) -> tuple[torch.nn.Module, Modality]:
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"--device {device} is not available ({str(error)[:80]}). Try cpu.") from error
        precision = {} if dtype is None else {DTYPE_KEYWORD: getattr(torch, dtype)}
        modality = self._modality(max_length)
        with _reading(f"Cannot load the weights of {self.name}"):
            model, report = self.kind.from_pretrained(
                self.name, output_loading_info=True, ignore_mismatched_sizes=True, **precision
            )
        _require_whole(self.name, model.to(device), report, modality, self.sample)
        if not self.is_sentence_encoder:
            return model, modality
        del (
            model
        )  # It was loaded to be checked, since sentence-transformers gives no report of missing weights.
        encoder = _sentence_encoder(self.name, device, precision)
        return encoder, Text(encoder.tokenizer, max_length=max_length)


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
    bound = modality.bind(runner.with_facts(**modality.declared_facts(runner)))
    output = runner.output_or_none(Batch.of(bound.encode([sample])))
    for weight in weights:
        weight.zero_()
    return output is None or bool(output.isnan().any())


def _require_whole(name: str, model: Any, report: Mapping[str, Any], modality: Modality, sample: Any) -> None:
    """transformers makes up the weights that are missing, and drops those that it has no place for.

    ``report`` is the loading information of ``from_pretrained``. A pooler that was never saved is removed.
    """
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
    dropped = _dropped(model, report["unexpected_keys"])
    if dropped:
        raise ValueError(
            f"{name} holds {_listed(dropped)}, which the {kind} of its config.json would leave out. {remedy}"
        )

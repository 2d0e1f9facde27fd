"""Hugging Face models, by name or folder."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ..base.failures import is_resource_failure
from ..modalities import Images, Modality, Text
from ..model.site import find_layer
from .weights import require_whole

try:
    import transformers
except ImportError as error:
    raise ImportError("This command needs transformers. Run: pip install transformers") from error

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
SAVE_AGAIN = "Save it there with save_pretrained, or download it again."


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


@dataclass(frozen=True)
class HubModel:
    """A model whose configuration has been read, and whose weights have not."""

    name: str
    config: Any
    kind: Any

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
        return cls(name, config, kind)

    @property
    def takes_images(self) -> bool:
        return bool(self.kind.main_input_name == "pixel_values")

    @property
    def sample(self) -> Any:
        return Image.new("RGB", (256, 256), "grey") if self.takes_images else "A short sample text."

    def require_layer(self, name: str) -> None:
        """Check the name on an empty copy of the model, which needs no download."""
        with _reading(f"Cannot build the model of {self.name}"), torch.device("meta"):
            empty = self.kind(self.config)
        find_layer(empty, name)

    def class_index(self, name: str) -> int:
        classes = self.config.id2label
        matches = [index for index, label in classes.items() if label == name]
        matches = matches or [
            index for index, label in classes.items() if label.casefold() == name.casefold()
        ]
        if len(matches) > 1:
            raise ValueError(f"--target {name!r} names the classes {matches}. Give the number of one.")
        if matches:
            return int(matches[0])
        if name.isdecimal():
            return int(name)
        raise ValueError(
            f"--target {name!r} is not a number or one of the classes {list(classes.values())!r:.200}."
        )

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
        require_whole(self.name, model.to(device), report, modality, self.sample)
        return model, modality

"""Hugging Face models, by name or folder."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ..capture.site import find_layer
from ..modalities import Images, Modality, Text

try:
    import transformers
except ImportError as error:
    raise ImportError("This command needs transformers. Run: pip install transformers") from error

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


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
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).split("\n")[0]
            raise ValueError(
                f"{name!r} is not a Hugging Face model or a folder that holds one: {cause}"
            ) from error
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        kind = kind or transformers.MODEL_MAPPING[type(config)]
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
        with torch.device("meta"):
            find_layer(self.kind(self.config), name)

    def class_index(self, name: str) -> int:
        classes = {label.casefold(): index for index, label in self.config.id2label.items()}
        if name.casefold() in classes:
            return int(classes[name.casefold()])
        if name.isdecimal():
            return int(name)
        raise ValueError(f"--target {name!r} is not a number or one of the classes {list(classes)!r:.200}.")

    def load(
        self, device: str, dtype: str | None = None, max_length: int | None = None
    ) -> tuple[torch.nn.Module, Modality]:
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"--device {device} is not available ({str(error)[:80]}). Try cpu.") from error
        precision = {} if dtype is None else {DTYPE_KEYWORD: getattr(torch, dtype)}
        model = self.kind.from_pretrained(self.name, **precision).to(device)
        if self.takes_images:
            return model, Images(transformers.AutoImageProcessor.from_pretrained(self.name))
        return model, Text(transformers.AutoTokenizer.from_pretrained(self.name), max_length=max_length)

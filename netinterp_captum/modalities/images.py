"""Pictures for convolutional networks and vision transformers."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..base.pictures import converted, for_model, place_name, square_around
from ..base.roles import ORDINARY, PADDING
from ..data.batch import Batch, Key
from ..data.columns import DifferentShapes
from ..model.hook_point import HookPoint
from ..model.model import Model
from ..units.excerpts import Excerpt
from .base import Features, Modality
from .image_inputs import as_arguments, as_picture, other_inputs, picture_in, split_pixels
from .patches import Grid, find_grid, patch_size, rows_and_columns

CELLS_AROUND = 1.2  # A cell responds to the pixels of its neighbours too, so a crop shows those.

Box = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Images(Modality):
    """PIL images or paths. Float tensors ``(channels, height, width)`` count as already preprocessed.

    A vision transformer's class and register tokens are left out. Features are the cells of a grid. What a
    processor or a record holds beside the picture, such as ``pixel_mask``, goes to the model by its name.

    A picture is turned upright by its EXIF orientation. PIL's ``rotate`` and ``transpose`` keep that tag, so turn
    photographs with ``ImageOps.exif_transpose`` or not at all. Transparent content is put on white or, if it is all
    white, on black. 16-bit pictures and floats from 0 to 1 become 8 bits. Any other range, such as 12 bits, is
    stretched picture by picture, with a warning; ``mode="F"`` keeps the values.

    Damaged files, files with several frames, 12-bit colours in a 16-bit file, a second picture, several crops, and a
    mask that the model cannot take are refused.

    Args:
        preprocess: A Hugging Face image processor, or a function from one PIL image to a tensor.
        mode: The PIL mode that images are converted to first.
        regions: Features are ``regions`` by ``regions`` cells.

    Example:
        >>> from PIL import Image
        >>> pictures = [Image.effect_noise((8, 8), 60) for _ in range(40)]
        >>> modality = Images(lambda picture: torch.tensor(np.array(picture)) / 255, mode="L", regions=4)
        >>> network = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 2))
        >>> concepts = LayerConceptGraph(network, "1", modality=modality).fit(pictures)
    """

    preprocess: Callable[..., Any] = field(repr=False)
    _: KW_ONLY
    mode: str = "RGB"
    regions: int = 7

    remembered = ("mode", "regions")
    # What bind() learns of the model.
    _grid: ClassVar[Grid | None] = None
    _patch: ClassVar[tuple[int, int] | None] = None

    def _source(self, example: Any) -> Image.Image | Tensor:
        picture = as_picture(picture_in(example), self._intake.dtype)
        return picture if isinstance(picture, Tensor) else for_model(picture, self.mode)

    def _inputs(self, example: Any) -> Tensor | dict[Key, Any]:
        source = self._source(example)
        processed = source if isinstance(source, Tensor) else self.preprocess(source)
        pixels, others = split_pixels(processed, self._intake.dtype)
        if isinstance(example, Mapping):
            others |= other_inputs(example, pixels, self._intake)
        return as_arguments(pixels, others, self._intake)

    def encode(self, examples: Sequence[Any]) -> Any:
        inputs = [self._inputs(example) for example in examples]
        if len(set(map(type, inputs))) > 1:
            raise ValueError("Some pictures come with inputs that others lack. Give all the same fields.")
        return super().encode(inputs)

    def encode_padded(self, examples: Sequence[Any]) -> Any:
        """With zeros below and to the right, as Hugging Face's processors pad."""
        records: list[Any] = [self._inputs(example) for example in examples]
        if not all(isinstance(record, Mapping) and "pixel_mask" in record for record in records):
            raise DifferentShapes(
                "The pictures have different shapes, and the model takes no pixel_mask that would hide padding. "
                "Pass pictures of one shape, or one at a time."
            )
        height, width = np.max([record["pixel_mask"].shape for record in records], axis=0).tolist()
        for record in records:
            size = record["pixel_mask"].shape
            for name, value in record.items():
                if value.shape[-2:] == size:
                    record[name] = functional.pad(value, (0, width - size[1], 0, height - size[0]))
        return super().encode(records)

    def layer_facts(self, hook_point: HookPoint, batch: Batch | None) -> dict[str, Any]:
        return {} if batch is None else {"patch_grid": find_grid(hook_point, batch)}

    def bind(self, model: Model) -> "Images":
        return self._with_intake(model, _grid=model.facts.patch_grid, _patch=patch_size(model))

    def _cells(self, grid: tuple[int, ...], height: int, width: int) -> Grid | None:
        """The known grid, adapted to a picture that may be of another size."""
        if self._grid is None or len(grid) not in (1, 2):
            return None
        if len(grid) == 2:
            return grid[0], grid[1], 0, 0
        rows, columns, before, after = self._grid
        count = grid[0] - before - after
        if self._patch is not None and count == (height // self._patch[0]) * (width // self._patch[1]):
            return height // self._patch[0], width // self._patch[1], before, after
        shape = rows_and_columns(count, height, width)
        if count == rows * columns and shape != (columns, rows):  # The patches need not be square.
            return self._grid
        return shape and (*shape, before, after)

    def _cell_size(self, cells: Grid, height: int, width: int) -> tuple[float, float]:
        """A cell's height and width. Patches that do not divide the picture leave its last pixels unread."""
        if self._patch is not None and cells[:2] == (height // self._patch[0], width // self._patch[1]):
            return self._patch
        return height / cells[0], width / cells[1]

    def _position_roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        """Each token before the patches is a kind of its own, and those after them are one more."""
        roles = torch.full((len(batch), *grid), ORDINARY)
        if self._grid is not None and len(grid) == 1:
            _, _, before, after = self._grid
            roles[:, :before] = torch.arange(1, before + 1)
            roles[:, grid[0] - after :] = before + 1
        pixel_mask = batch.kwargs.get("pixel_mask")
        cells = (
            None if pixel_mask is None or pixel_mask.ndim != 3 else self._cells(grid, *pixel_mask.shape[1:])
        )
        if (
            pixel_mask is not None and cells is not None
        ):  # Cells that lie wholly on what the processor padded.
            is_padding = functional.adaptive_max_pool2d(pixel_mask.cpu().float(), cells[:2]) == 0
            roles[functional.pad(is_padding.flatten(1), cells[2:]).view(-1, *grid)] = PADDING
        return roles

    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None:
        is_patch = self._position_roles(batch, grid) == ORDINARY
        return None if is_patch.all() else is_patch

    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None:
        roles = self._position_roles(batch, grid)
        return roles if (roles > ORDINARY).any() else None

    @cached_property
    def _views(self) -> dict[tuple[int, int], tuple[Box, int, int]]:
        return {}

    def _view(self, source: Image.Image | Tensor) -> tuple[Box, int, int]:
        """The part of the original that the model sees, and the height and width at which it sees it."""
        if isinstance(source, Tensor):
            return (0, 0, source.shape[2], source.shape[1]), source.shape[1], source.shape[2]
        if source.size not in self._views:
            self._views[source.size] = self._measure_view(*source.size)
        return self._views[source.size]

    def _measure_view(self, width: int, height: int) -> tuple[Box, int, int]:
        """The preprocessing is opaque, so send it grey ramps and read off where each output pixel came from."""

        def seen(levels: Any) -> np.ndarray:
            grey = Image.fromarray(np.broadcast_to(np.rint(255 * levels), (height, width)).astype(np.uint8))
            return split_pixels(self.preprocess(grey.convert(self.mode)))[0][0].double().numpy()

        black, white = seen(0.0), seen(1.0)
        edges = []
        for axis, size in ((1, width), (0, height)):
            ramp = np.expand_dims((np.arange(size) + 0.5) / size, 1 - axis)
            middle = black.shape[1 - axis] // 2
            line, low, high = (plane.take(middle, 1 - axis) for plane in (seen(ramp), black, white))
            inside = np.flatnonzero(high != low)  # Padding looks the same for every picture.
            if len(inside) < 2:
                edges.append((0.0, float(size)))
                continue
            fraction = (line - low)[inside] / (high - low)[inside]
            slope, start = np.polyfit((inside + 0.5) / len(line), fraction, 1)
            first, last = float(start * size), float((start + slope) * size)
            if abs(last - first) < 1:  # The ramp is flat within one pixel.
                first = float(min(int((first + last) / 2), size - 1))
                last = first + 1
            edges.append((first, last))
        (left, right), (top, bottom) = edges
        return (left, top, right, bottom), black.shape[0], black.shape[1]

    def picture(self, example: Any) -> Image.Image:
        """The example as the model sees it, cropped and resized, in RGB."""
        source = self._source(example)
        if isinstance(source, Tensor):
            pixels = source.detach().cpu().float()
            pixels = 255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
            channels = pixels if len(pixels) == 3 else pixels.mean(0).expand(3, -1, -1)
            return Image.fromarray(channels.permute(1, 2, 0).byte().contiguous().numpy())
        box, height, width = self._view(source)
        return converted(source.crop(box), "RGB").resize((width, height))

    def features(self, example: Any) -> Features:
        _, height, width = self._view(self._source(example))
        n_rows, n_columns = min(self.regions, height), min(self.regions, width)
        rows, columns = torch.arange(height) * n_rows // height, torch.arange(width) * n_columns // width
        names = [f"row {row}, column {column}" for row, column in np.ndindex(n_rows, n_columns)]
        return Features(names, rows[:, None] * n_columns + columns)

    def _boxes(self, source: Image.Image | Tensor, grid: tuple[int, ...]) -> np.ndarray | None:
        (left, top, right, bottom), height, width = self._view(source)
        cells = self._cells(grid, height, width)
        if cells is None:
            return None
        down, across = self._cell_size(cells, height, width)
        size = np.array([across * (right - left) / width, down * (bottom - top) / height])
        corners = (left, top) + size * np.array(list(np.ndindex(cells[:2])))[:, ::-1]
        return np.pad(np.hstack([corners, corners + size]), (cells[2:], (0, 0)), constant_values=np.nan)

    def boxes(self, example: Any, grid: tuple[int, ...]) -> np.ndarray | None:
        return self._boxes(self._source(example), grid)

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        caption = os.path.basename(example) if isinstance(example, str | os.PathLike) else ""
        if position is None:
            return Excerpt(caption, kind="picture")
        boxes = self.boxes(example, grid)
        if boxes is None or np.isnan(boxes[position]).any():
            return Excerpt(caption, kind="bare picture")
        return Excerpt(caption, box=tuple(boxes[position].tolist()), kind="picture")

    def show_area(self, example: Any, positions: Sequence[int], grid: tuple[int, ...]) -> Excerpt:
        """As :meth:`show` at the first position, with the ``area`` of all. A class token's is all that is visible."""
        source = self._source(example)
        excerpt, boxes = self.show(source, positions[0], grid), self._boxes(source, grid)
        size = source.shape[:0:-1] if isinstance(source, Tensor) else source.size
        area = visible = np.clip(self._view(source)[0], 0, (*size, *size)).tolist()
        margin = 0.0
        if boxes is not None and excerpt.box is not None:
            cells = boxes[list(positions)]
            area = [*np.nanmin(cells[:, :2], axis=0), *np.nanmax(cells[:, 2:], axis=0)]
            margin = CELLS_AROUND * (excerpt.box[2] - excerpt.box[0])
        caption = self.show(example, None, grid).text
        return replace(excerpt, text=caption, area=square_around(area, visible, margin))

    def place(self, example: Any, position: int, grid: tuple[int, ...]) -> str:
        """The ninth of the visible picture that holds the cell's centre, such as "upper left"."""
        source = self._source(example)
        boxes = self._boxes(source, grid)
        if boxes is None:
            return super().place(example, position, grid)
        if np.isnan(boxes[position]).any():
            return f"extra token {position}" if position else "class token"
        start, end = np.reshape(self._view(source)[0], (2, 2))
        return place_name(*(boxes[position].reshape(2, 2).mean(0) - start) / (end - start))

    def outline(self, example: Any, features: Features) -> Excerpt:
        return Excerpt(box=self._view(self._source(example))[0], kind="picture")

    def fingerprint(self, example: Any) -> frozenset[Any]:
        """Where a thumbnail brightens and darkens, which survives resizing and compression."""
        source = self._source(example)
        picture = self.picture(source) if isinstance(source, Tensor) else source
        levels = np.asarray(converted(picture, "L").resize((17, 17), Image.Resampling.BOX), dtype=int)
        steps = np.concatenate([np.diff(levels, axis=axis).ravel() for axis in (0, 1)])
        edges = frozenset((int(i), bool(steps[i] > 0)) for i in np.flatnonzero(abs(steps) > 2))
        return edges if min(picture.size) > 17 and edges else super().fingerprint(example)

"""What a file holds, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..capture.layout import Layout
from ..data.batch import Batch
from ..discovery.activations import Discovery
from ..units.collection import ConceptUnits
from .thumbnails import Thumbnail
from .trials import Recovery


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredFit:
    """A fit without its model. ``site`` has the arguments of ``Site`` beside the ``layer``'s name."""

    units: ConceptUnits
    discovery: Discovery
    layer: str | None
    site: dict[str, Any]
    layout: Layout
    n_calls: int
    ndim: int
    modality: str
    has_mask: bool
    pool: str | None
    trial_batch: Batch | None
    checksums: dict[str, int]
    n_examples: int
    n_rows: int
    recovery: Recovery | None = None
    reason: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    remembered: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    thumbnails: Mapping[int, Thumbnail] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class UnsavedDiscovery:
    """Stands for a discovery that is code, such as a scikit-learn estimator, of which a file has only the name."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def prepare(self, *_: Any) -> Any:
        raise RuntimeError(f"The file only names {self.description}. Set .discovery before you fit again.")

    discover = prepare

"""What a file holds, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..data.batch import Batch
from ..discovery.activations import Discovery
from ..fitting.recovery import Recovery
from ..model.layout import Layout
from ..units.collection import ConceptUnits
from .thumbnails import Thumbnail
from .weights import Fingerprint


@dataclass(frozen=True, eq=False, kw_only=True)
class Evidence:
    """What ``load`` compares the model and the modality with. Formats 1 to 3 hold none of it.

    Attributes:
        weights: Those of the ``"layer"`` and of the ``"model"``.
        batch: The trial batch or, in a file without examples, made-up inputs of its shape.
        response: What the ``"layer"`` and the ``"output"`` gave on that batch, and the ``"rounding"``.
        signature: What the modality is like.
        prototypes: The unit and the example index of some that got their scores when the file was written.
    """

    weights: Mapping[str, Fingerprint] = field(default_factory=dict)
    batch: Batch | None = None
    response: Mapping[str, Any] = field(default_factory=dict)
    signature: Mapping[str, Any] = field(default_factory=dict)
    prototypes: list[list[int]] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredFit:
    """A fit without its model. ``site`` has the arguments of ``Site`` beside the ``layer``'s name.

    ``facts`` and ``row_length`` were found on the trial batch, and serve a file that has none.
    """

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
    evidence: Evidence = Evidence()
    facts: Mapping[str, Any] = field(default_factory=dict)
    row_length: float | None = None


@dataclass(frozen=True, repr=False)
class UnsavedDiscovery:
    """Stands for a discovery that is code, such as a scikit-learn estimator, of which a file has only the name."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def prepare(self, *_: Any) -> Any:
        raise RuntimeError(f"The file only names {self.description}. Set .discovery before you fit again.")

    discover = prepare

"""Everything that a user can set for a fit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from ..base.errors import require_choice
from ..base.files import PathLike
from ..base.rows import POOLS
from ..discovery.activations import Discovery
from ..discovery.communities import GraphCommunities
from ..modalities import Modality

MEMORY_BUDGET = 2 * 2**30


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """The first four are arguments of ``LayerConceptGraph``, and the others are those of its ``fit``.

    A checkpoint from another model, layer, discovery, preprocessing or data set is refused. Data that is loaded on
    demand is recognised by its size and 64 of its examples. A memory budget of only a few hundred MiB also limits the
    size of the dictionary.

    In a distributed fit, a shard may be short or empty. Examples are numbered through the shards in the order of the
    ranks, or keep their indices with a ``DistributedSampler``. The fit makes its own gloo group, whatever your
    backend, and each rank's checkpoint gets the rank as a suffix.

    Attributes:
        show_progress: By default a stage that takes more than a moment shows a bar, in a terminal or a notebook.
            True shows every bar at once, in a log too. False shows none.
        additional_forward_args: Passed after the inputs. A tensor with one row for each example is batched too.
        last_is_label: Whether a tuple's last item is the label. In what a data set, a loader or a generator
            yields, the model's signature and the values settle that by default. If they cannot, it is an error.
        batched: Whether a generator yields batches. By default arrays of two or more axes are batches.
        memory_budget: Bytes of activations to keep, for prototypes and ``refit``. The model runs a second
            time on the examples beyond it. By default 2 GiB, falling to 512 MiB on layers of 16,384 neurons.
        checkpoint: A file to save the moments in, and to resume from. It is deleted when the fit is done.
        checkpoint_every: Seconds between saves.
        distributed: Whether every rank of ``torch.distributed`` makes this call, each with its own shard.
        timeout: Seconds to wait for a rank that does not answer.
    """

    modality: Modality = field(default_factory=Modality)
    discovery: Discovery = field(default_factory=GraphCommunities)
    mask: Callable[..., Any] | None = None
    pool: str | None = None
    batch_size: int = 32
    show_progress: bool | None = None
    additional_forward_args: Any = None
    last_is_label: bool | None = None
    batched: bool | None = None
    memory_budget: float | None = None
    checkpoint: PathLike | None = None
    checkpoint_every: float = 300
    distributed: bool = False
    timeout: float = 600

    def __post_init__(self) -> None:
        if not isinstance(self.modality, Modality):
            raise TypeError(
                f"modality must be a Modality, such as Text(tokenizer), not a {type(self.modality).__name__}."
            )
        if isinstance(self.discovery, type) or not isinstance(self.discovery, Discovery):
            raise TypeError(
                "discovery must be GraphCommunities(), SVD(n), Decomposition(estimator) or Latents.load(path), "
                f"not {self.discovery!r}."
            )
        if not (self.mask is None or callable(self.mask)):
            raise TypeError("mask must be a function of the model's inputs, as in mask=lambda ids: ids != 0.")
        require_choice("pool", self.pool, (None, *POOLS))
        if not isinstance(self.memory_budget, Real | None):
            raise TypeError(f"memory_budget is a number of bytes, such as 4e9, not {self.memory_budget!r}.")

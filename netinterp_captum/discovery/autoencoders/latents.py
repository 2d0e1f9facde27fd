"""Units as families of a sparse autoencoder's latents."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from ...base.errors import require_choice
from ...base.files import PathLike
from ...base.hashing import checksum
from ...base.processes import ALONE, Processes
from ...base.tensors import in_full_precision
from ...dictionary import Dictionary
from ...dictionary.autoencoder import NORMALIZATIONS, Autoencoder, Encoder
from ...dictionary.codes import Coder
from ...graph import DependencyGraph
from ...units.census import Census
from ...units.concept_units import ConceptUnit, ConceptUnits
from ...units.naming import placeholder_name
from ..activations import Activations
from ..arguments import require_count, require_graph_options
from ..partition import leiden_communities
from ..special_positions import find_sinks
from .families import join_pieces, latent_graph, multiscale_communities, positive_edges
from .formats.loading import read_autoencoder
from .significance import keep_significant
from .weights import Weights, checked

N_SAMPLED, N_REBUILT = 16_384, 2048
MIN_EXPLAINED = 0.25  # Of the layer's variance.


@dataclass(frozen=True, eq=False, repr=False)
class Latents:
    """A sparse autoencoder, as a ``discovery``: the lasso graph of its latents divides them into families.

    A family is a unit. Its ``.latents`` are its members, its code and score their sum, and its part of the layer
    what they decode to. ``units.census`` counts the latents that are in no family. :meth:`load` reads a file, and
    :meth:`from_weights` takes matrices; a fit of those can be saved whole.

    No family fires at an attention sink, such as GPT-2's first position, since autoencoders are seldom trained there.
    A fit keeps up to 2**26 firings, and samples the rows beyond that, with a warning. An autoencoder with more than
    1,024 active latents on the median row is refused.

    Args:
        encoder: A function or module from ``(rows, neurons)`` to ``(rows, latents)``, not negative and mostly 0.
        decoder: ``(latents, neurons)``, or an ``nn.Linear`` from latents to neurons.
        bias: ``(neurons,)``, which the decoder adds. The default is the ``nn.Linear``'s, or 0.
        normalize: What is done to each row before the encoder, and undone after the decoder: ``"center"``
            subtracts its mean, ``"length"`` scales it to ``sqrt(neurons)``, and ``"layer_norm"`` standardises it.
        n_units: How many families to aim for. By default the graph decides, and there are often hundreds.
        alpha: The error level of the lasso's penalty, and of the tests that drop families of chance.
        min_penalty: A floor on that penalty. By default 0.05, and none for latents with few firings or ties.
        min_firings: A latent that fires on fewer rows is counted as rare, and left out.
        seed: The same seed and rows give the same families.
        place: Where in the model it was trained, which :meth:`load` takes from the files: a hook of
            TransformerLens, or a module's name, which may end in ``.input``. A fit reads that layer.
        strict: Whether to refuse a layer that is not the ``place``, a layer of whose variance the autoencoder
            explains less than a quarter, and a file with unknown fields.

    Example:
        >>> from netinterp_captum import find_units
        >>> rng = np.random.default_rng(0)
        >>> rows = (rng.random((2000, 2)) < 0.1).repeat(3, axis=1) * (rng.random((2000, 6)) < 0.7)
        >>> units = find_units(rows, Latents(torch.relu, torch.eye(6)))
        >>> [unit.latents.tolist() for unit in units]
        [[0, 1, 2], [3, 4, 5]]
    """

    encoder: Encoder | Callable[[Tensor], Tensor]
    decoder: Any
    bias: Any = None
    _: KW_ONLY
    normalize: str | None = None
    n_units: int | None = None
    alpha: float = 0.05
    min_penalty: float | None = None
    min_firings: int = 5
    seed: int = 0
    place: str | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        if not callable(self.encoder):
            raise TypeError("encoder must be a function or a module. For matrices, use Latents.from_weights.")
        decoder, bias = self.decoder, self.bias
        if isinstance(decoder, nn.Linear):
            bias, decoder = decoder.bias if bias is None else bias, decoder.weight.T
        if callable(decoder):
            raise TypeError("decoder must be a matrix (latents, neurons) or an nn.Linear, as in sae.W_dec.")
        if not isinstance(self.encoder, Encoder):  # Whose decoder has been checked and copied.
            decoder = checked("decoder", decoder)
            object.__setattr__(self, "decoder", decoder)
            bias = checked("bias", 0 if bias is None else bias, (decoder.shape[1],))
            object.__setattr__(self, "bias", bias)
        require_choice("normalize", self.normalize, NORMALIZATIONS)
        require_graph_options(self.n_units, self.alpha, self.min_penalty or 0, self.seed)
        require_count("min_firings", self.min_firings)

    @classmethod
    def _of(cls, autoencoder: Autoencoder, options: dict[str, Any]) -> "Latents":
        options = {"normalize": autoencoder.normalize} | options
        return cls(autoencoder.encoder, autoencoder.decoder, autoencoder.bias, **options)

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> "Latents":
        """Read a local folder of SAELens, sparsify or Gemma Scope, or its weights file. Nothing is unpickled.

        ``options`` are the keyword arguments of :class:`Latents`.

        SAELens' files are ``cfg.json`` and ``sae_weights.safetensors``, for standard, top-k, JumpReLU and gated
        autoencoders, and for batch top-k and Matryoshka ones from ``save_inference_model``. Those of sparsify are
        ``cfg.json`` and ``sae.safetensors``, for top-k and group-max. Gemma Scope's is ``params.npz`` or
        ``params.safetensors``. The tests compare the results with those of sae-lens 6.57 and sparsify 1.3.

        The result takes the rows of the plain Hugging Face model, so the files' scaling, whitening and centring are
        applied to them. ``expected_average_only_in`` needs its scale beside the weights, as an
        ``activation_scaler.json`` such as ``{"scaling_factor": 0.28}``. Transcoders, crosscoders, skip connections,
        signed latents and unknown fields are refused.

        The layer comes from SAELens' ``hook_name``, from the name of sparsify's folder, or from Gemma Scope's path.
        For a place that no layer gives, such as a single head, pass ``place=None`` and name a layer yourself.

        SAELens corrects the ``cfg.json`` of a few published autoencoders from a list of its own. To get those
        corrections, load one with its ``from_pretrained``, and write it out with ``save_model``.

        Example:
            >>> eye, zeros = np.eye(3), np.zeros(3)
            >>> np.savez("params.npz", W_enc=eye, W_dec=eye, b_enc=zeros, b_dec=zeros, threshold=zeros + 1)
            >>> Latents.load("params.npz").encode([[0.5, 2.0, -3.0]]).tolist()
            [[0.0, 2.0, 0.0]]
        """
        strict = options.get("strict", True)
        autoencoder, place = read_autoencoder(path, strict)
        stated = autoencoder.normalize
        # Whether rows were centred also depends on the model, which the user may know better than the file.
        if strict and stated not in (None, "center") and options.get("normalize", stated) != stated:
            raise ValueError(f"{path} was trained with normalize={stated!r}. Leave normalize= out.")
        return cls._of(autoencoder, {"place": place} | options)

    @classmethod
    def from_weights(
        cls,
        W_enc: Any,
        W_dec: Any,
        b_enc: Any = 0.0,
        b_dec: Any = 0.0,
        *,
        k: int | None = None,
        threshold: Any = None,
        subtract_bias: bool = False,
        **options: Any,
    ) -> "Latents":
        """``latents = relu(row @ W_enc + b_enc)``, and ``row ≈ latents @ W_dec + b_dec``.

        Args:
            k: Only the ``k`` largest latents of a row fire.
            threshold: Only those above it fire: one number, or ``(latents,)``.
            subtract_bias: Whether ``b_dec`` is taken from the row before it is encoded.

        Example:
            >>> Latents.from_weights(np.eye(3), np.eye(3), k=1).encode([[0.5, 2.0, -3.0]]).tolist()
            [[0.0, 2.0, 0.0]]
        """
        if k is not None and threshold is not None:
            raise ValueError("Pass k or threshold, not both.")
        threshold = 0.0 if threshold is None else threshold
        weights = Weights(W_enc, W_dec, b_enc, b_dec, subtract_bias, k, threshold)
        return cls._of(weights.autoencoder(), options)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.encoder, self.decoder, self.bias, self.normalize)

    def encode(self, rows: Any) -> Tensor:
        """The latents ``(..., latents)`` of activations ``(..., neurons)``, as a dense tensor."""
        rows = torch.as_tensor(rows).float()
        flat = rows.reshape(-1, rows.shape[-1])
        with in_full_precision(flat):
            codes = self.autoencoder.encode(flat)
        latents = flat.new_zeros(len(flat), self.autoencoder.n_latents)
        latents.scatter_add_(1, codes.indices, codes.values)
        return latents.view(*rows.shape[:-1], self.autoencoder.n_latents)

    def decode(self, latents: Any, rows: Any = None) -> Tensor:
        """``(..., neurons)`` from ``(..., latents)``. With ``normalize``, pass the ``rows`` that were encoded too."""
        latents = torch.as_tensor(latents).float()
        if latents.shape[-1:] != (len(self.decoder),):
            raise ValueError(
                f"Expected (..., {len(self.decoder)}) latents, not the shape {tuple(latents.shape)}."
            )
        if self.normalize and rows is None:
            raise ValueError(
                "This autoencoder normalises each row, so decode needs the rows too: decode(latents, rows)."
            )
        part = latents @ self.decoder.to(latents)
        rows = part if rows is None else torch.as_tensor(rows).to(part)
        centre, scale = self.autoencoder.centre_and_scale(rows)
        return centre + scale * (self.bias.to(part) + part)

    def prepare(self, rows: Tensor) -> Tensor:
        return rows

    def discover(self, activations: Activations) -> ConceptUnits:
        assert activations.firings is not None
        sample, roles = activations.mixed_sample(N_SAMPLED)
        sinks, sink_roles = find_sinks(sample, roles)
        sample = sample[sinks.kinds(sample) == 0][:N_REBUILT]
        explained = self._explained_variance(sample)

        rows = activations.firings.matrix(without_roles=sink_roles)
        counts, totals = np.bincount(rows.indices, minlength=rows.shape[1]), rows.sum(axis=0, dtype=float)
        membership, graph = self._group(rows, activations.processes)
        grouped = np.flatnonzero(membership >= 0)
        census = Census(counts, totals, rows.shape[0], self.min_firings, explained, grouped)
        self._warn(census, activations)
        return units_from_families(self.autoencoder.with_sinks(sinks), membership, census, graph)

    def _group(self, rows: csr_array, processes: Processes = ALONE) -> tuple[np.ndarray, DependencyGraph]:
        """Each latent's family or -1, and the graph, from sparse ``(rows, latents)``, which are overwritten."""
        # The graph asks which latents fire, not how much: one large chance meeting would outweigh many small ones.
        rows.data[:] = (np.bincount(rows.indices) >= self.min_firings)[rows.indices]
        rows.eliminate_zeros()
        graph = latent_graph(rows, self.alpha, self.min_penalty, processes)

        def divide() -> np.ndarray:
            edges = positive_edges(graph)
            if self.n_units is None:
                membership = join_pieces(rows, multiscale_communities(edges, rows.nnz, self.seed))
            else:
                membership = leiden_communities(edges, self.n_units, self.seed)
            return keep_significant(rows, membership, self.alpha)

        return processes.from_first(divide), graph

    @torch.no_grad()
    def _explained_variance(self, rows: Tensor) -> float:
        codes = self.autoencoder.encode(rows)
        errors = rows - codes.offset - codes.scale * self.autoencoder.combine(codes.indices, codes.values)
        explained = float(1 - errors.square().sum() / (rows - rows.mean(0)).square().sum())
        if self.strict and explained < MIN_EXPLAINED:
            raise ValueError(
                f"The autoencoder explains {max(explained, 0):.0%} of this layer's variance, so it does not belong to "
                "it. Check the model, the layer, and whether its input or its output is meant. One that was trained "
                'through TransformerLens may need normalize="center". To use it here all the same, as with a few '
                "chosen latents, give Latents strict=False."
            )
        return explained

    def _warn(self, census: Census, activations: Activations) -> None:
        if activations.firings and activations.firings.halvings:
            warnings.warn(
                f"There are too many firings to hold, so the graph and the census draw on {census.n_rows:,} of the "
                f"{activations.n_rows:,} rows, chosen at random. Fewer examples would give as much, sooner.",
                stacklevel=3,
            )
        if not len(census.grouped):
            warnings.warn(
                f"The graph has no family that chance would not explain, so there are no units. Over {census.n_rows:,} "
                f"rows there are {census}. Pass more examples: a latent needs about 20 firings.",
                stacklevel=3,
            )

    @cached_property
    def _checksum(self) -> int:
        encoder = self.encoder
        state = encoder.state_dict() if isinstance(encoder, nn.Module) else {}
        total = checksum(repr((encoder.k, encoder.grouped))) if isinstance(encoder, Encoder) else 0
        for part in (self.decoder, self.bias, *state.values()):
            if isinstance(part, Tensor):
                total = checksum(part.float(), total)
        return total

    def encodes_as(self, other: Any) -> bool:
        """Whether ``other`` is the same autoencoder, whatever its settings for families."""
        if not isinstance(other, Latents) or self._checksum != other._checksum:
            return False
        are_only_weights = isinstance(self.encoder, Encoder) and isinstance(other.encoder, Encoder)
        return self.normalize == other.normalize and (are_only_weights or self.encoder == other.encoder)

    def __repr__(self) -> str:
        """A checkpoint is known by it, so it has the weights' checksum."""
        names = ("normalize", "n_units", "alpha", "min_penalty", "min_firings", "seed")
        settings = {name: getattr(self, name) for name in names}
        changed = [f"{name}={value!r}" for name, value in settings.items() if value != getattr(Latents, name)]
        size = f"<{len(self.decoder):,} latents of {self.decoder.shape[1]:,} neurons, checksum {self._checksum:08x}>"
        return f"Latents({', '.join([size, *changed])})"


def units_from_families(
    coder: Coder, membership: np.ndarray, census: Census, graph: DependencyGraph
) -> ConceptUnits:
    """The families by size, and then by how often they fire. ``membership`` gives each latent's, or -1."""
    members = np.flatnonzero(membership >= 0)
    _, first_members, sizes = np.unique(membership[members], return_index=True, return_counts=True)
    n_firings = np.bincount(membership[members], census.firings[members])
    order = np.lexsort((first_members, -n_firings, -sizes)).tolist()
    dictionary = Dictionary(coder, membership, len(order)).select(order)
    units = tuple(
        ConceptUnit(rank, np.empty(0, int), placeholder_name(rank), member_kind="latent")
        for rank in range(len(order))
    )
    directions = dictionary.mean_directions(torch.from_numpy(census.totals))
    return ConceptUnits(units, dictionary, dictionary, directions=directions, census=census).with_graph(graph)

"""The numbers that steer the default's units, in the order of its steps. The manual's figures rest on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CommunitySettings:
    # Rows are compressed from this width on. In narrower ones length is signal, and fixing it would tie the neurons.
    wide_layer: int = 256

    # A count of units that follows from the width is the same in every refit, which a fixed resolution's is not.
    units_per_root_neuron: float = 1.5
    # Narrower layers keep the communities that plain modularity gives.
    min_width_to_subdivide: int = 64
    # A community is self-contained, and never cut, if this share of its edge weight stays inside it, and its first
    # principal component has so many times the variance of the second.
    min_isolation: float = 0.8
    min_dominance: float = 2.0
    # Communities whose signals correlate this much, without their members' own noise, are one.
    same_signal: float = 0.9

    # With fewer rows than these, k-means or a discriminant would fit noise, so the communities' signals stand.
    rows_per_unit: float = 10
    rows_per_neuron: float = 100
    # Refinement works on the leading principal components. The ridge is in units of a neuron's mean variance.
    n_components: int = 384
    ridge: float = 0.5
    # Slow cooling makes k-means depend less on the sample. Temperatures are relative to the best similarity.
    cooling_steps: int = 120
    settling_steps: int = 3
    first_temperature: float = 0.25
    last_temperature: float = 0.1
    # The handicap of a unit that takes more than its share of the rows, so that none settles on one odd document.
    balance: float = 0.6
    # Sharpening moves a centre to its score's tail, which begins at so many standard deviations, and this abruptly.
    sharpening_steps: int = 2
    tail_start: float = 2.25
    tail_steepness: float = 4.0
    # Scores lie between the centre (0), which is broad, and the linear discriminant (1), which is sharp but noisy.
    whitening_power: float = 0.4

    # Neurons then move to the scores that they follow. Their neighbours' units count for this much.
    reassignment_rounds: int = 5
    edge_vote: float = 0.3
    # Units whose scores correlate this much are one, as when several settle on a causal model's first token.
    same_score: float = 0.995


SETTINGS = CommunitySettings()

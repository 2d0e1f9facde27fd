"""The numbers that steer dictionary learning, in the order of its steps. The manual's figures rest on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LearningSettings:
    # A layer is sparse if this share of its values is 0, and none is negative. So many of its neurons become latents.
    sparse_share: float = 0.75
    max_neuron_latents: int = 4096
    # A row counts as at least this share of the median length, so that rounding error fires nothing.
    short_row: float = 0.05
    # The offset is the median in place of the mean if they lie this far apart and a row is this long, both in medians.
    far_mean: float = 0.5
    long_row: float = 8

    # Errors cost more along the axes to which the output listens. On average they add this much to a squared length,
    # or less if the axes of half the examples hold under that share of the other half's gradients.
    n_emphasis_axes: int = 48
    emphasis_energy: float = 0.3
    emphasis_agreement: float = 0.2

    # How many latents fire on a row, unless the layer is narrow: with several in a unit, and with one.
    n_active: int = 16
    n_active_units: int = 10
    # The same in each round of learning. Starting from 1, which is k-means, keeps the directions apart.
    unit_rounds: tuple[int, ...] = (1, 1, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10)
    latent_rounds: tuple[int, ...] = (1, 8, 8)
    # Learning reads at least so many rows, and so many for each latent.
    min_training_rows: int = 8192
    training_rows_per_latent: int = 32
    # The weight of a direction's last value, in rows. It holds a latent that few rows use.
    inertia: float = 0.2
    # The weight of a unit's starting direction, as a share of the rows that use it, so that it stays that unit.
    anchor: float = 0.1
    # With fewer units than this, the offset moves to the edge of the rows if that leaves only this share of the error.
    few_units: int = 32
    worth_moving: float = 0.75

    # Each dictionary is so many times the last, or the square of that while the held-out recovery is poor.
    growth: int = 4
    poor_recovery: float = 0.75
    complete_recovery: float = 0.99
    # On real layers a later step takes away about a quarter of the error, and twice the active latents up to half.
    # From this recovery on, neither gains what it must. A step is then tried only up to so many latents times neurons.
    nearly_complete_recovery: float = 0.98
    cheap_step: int = 2**20
    # From a good recovery on, a step must gain this much. Below it, a small loss is the noise of a few examples.
    good_recovery: float = 0.95
    min_gain: float = 0.005
    tolerated_loss: float = 0.03
    # What twice as many active latents must gain, since they make every explanation longer.
    min_gain_of_doubling: float = 0.01
    # The limits of growth. Costs grow with the size, so beyond the medium one it is for data whose pass is long too.
    max_learned: int = 4096
    sampled_rows_per_latent: int = 8
    medium_size: int = 1024
    data_rows_per_latent: int = 40
    # In bytes. A fit that keeps no activations may still have a thousand latents.
    min_memory_budget: int = 2**24


SETTINGS = LearningSettings()

"""Ways to find units and latents in rows of activations, one in each file or folder. No models and no Captum.

A discovery of your own is a subclass of :class:`Discovery` whose ``discover`` returns :func:`units_from_directions`
or :func:`units_from_neurons`.
"""

from .activations import Discovery
from .custom import units_from_directions, units_from_neurons

__all__ = ["Discovery", "units_from_directions", "units_from_neurons"]

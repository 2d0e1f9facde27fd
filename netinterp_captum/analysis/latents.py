from .reporting.latents import Latent as Latent  # noqa: F401  forward
from .reporting.latents import LatentSummary as LatentSummary  # noqa: F401  forward
from .reporting.latents import latents_by_unit as latents_by_unit  # noqa: F401  forward
from .reporting.latents import leading_latents as leading_latents  # noqa: F401  forward
from .reporting.latents import summarize as summarize  # noqa: F401  forward

from .reporting.latents import Latent as Latent
from .reporting.latents import LatentSummary as LatentSummary
from .reporting.latents import latents_by_unit as latents_by_unit
from .reporting.latents import leading_latents as leading_latents
from .reporting.latents import summarize as summarize

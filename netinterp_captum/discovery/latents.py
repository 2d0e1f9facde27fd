from .autoencoders.latents import Latents as Latents  # noqa: F401  forward

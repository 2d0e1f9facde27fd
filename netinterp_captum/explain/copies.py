from .feature_maps import pull as pull  # noqa: F401  forward

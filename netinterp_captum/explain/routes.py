from .feature_maps import into_units as into_units  # noqa: F401  forward
from .feature_maps import through_units as through_units  # noqa: F401  forward

from .circuit import N_DRAWN as N_DRAWN
from .circuit import OUTPUT as OUTPUT
from .circuit import Circuit as Circuit

from .hook_names import same_activations as carry_the_same  # noqa: F401  forward
from .hook_names import enclosing_model as enclosing_model  # noqa: F401  forward
from .hook_names import site_of_hook_name as find_place  # noqa: F401  forward

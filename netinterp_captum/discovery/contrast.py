from .user_concept import ExampleRows as Bag  # noqa: F401  forward
from .user_concept import learn_definition as learn_definition  # noqa: F401  forward

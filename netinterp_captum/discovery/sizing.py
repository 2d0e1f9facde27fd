from .dictionary_learning.growth import learn_dictionary as learn_dictionary  # noqa: F401  forward

from .top_examples import HIT as HIT  # noqa: F401  forward
from .top_examples import LatentExamples as LatentExamples  # noqa: F401  forward
from .top_examples import LatentRanking as TopHits  # noqa: F401  forward
from .top_examples import most_used_examples as most_used_examples  # noqa: F401  forward
from .naming import latent_name as latent_name  # noqa: F401  forward

"""The default discovery. graph_communities.py has its steps; membership.py, scores.py and refinement.py follow."""

from .graph_communities import GraphCommunities

__all__ = ["GraphCommunities"]

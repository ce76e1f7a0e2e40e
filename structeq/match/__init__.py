"""Structural matching: labels propose pairs of nodes, and networkx confirms them, region by region."""

from structeq.match.isomorphism import Matching, match

__all__ = ["Matching", "match"]

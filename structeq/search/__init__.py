"""The untrusted part of the prover, which chooses cuts, pairs and windows. A mistake here can only cost a proof."""

from structeq.search.guide import prove

__all__ = ["prove"]

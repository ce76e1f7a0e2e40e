"""Algebraic proofs: both graphs become blocks, which polynomials in index notation equate between cut points."""

from structeq.search.prover import Open, Proof, prove

__all__ = ["Open", "Proof", "prove"]

"""Algebraic proofs: both graphs become blocks, and polynomials in index notation prove them equal between cut points."""

from structeq.prove.prover import Open, Proof, prove

__all__ = ["Open", "Proof", "prove"]

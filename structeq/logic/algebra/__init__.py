"""The normal form of formulas: polynomials with exact coefficients, over atoms in index notation.

Each layer adds rules to the one before: `ring`, `functions`, `comparisons`, `substitution`, `sums`, `order`,
`bounds`, `prefixes`, `equality`. What is known about each function is a row in `identities`. What is left of an
equation then goes to `residues`, which asks isl about its indices.
"""

from structeq.logic.algebra.equality import Algebra
from structeq.logic.algebra.terms import OutOfBudget, Poly, Var, variable

__all__ = ["Algebra", "OutOfBudget", "Poly", "Var", "variable"]

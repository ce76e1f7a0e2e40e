"""What each ATen op means, in terms of the primitives. Importing a module adds its rules to the table."""

from structeq.normalise.rules import (
    attention,
    bags,
    convolution,
    indexing,
    layout,
    norms,
    optimisers,
    pointwise,
    reductions,
    resampling,
    scans,
)
from structeq.normalise.rules.borrowed import decomposition_for
from structeq.normalise.rules.registry import RULES, Context, NoRule

__all__ = [
    "RULES",
    "Context",
    "NoRule",
    "attention",
    "bags",
    "convolution",
    "decomposition_for",
    "indexing",
    "layout",
    "norms",
    "optimisers",
    "pointwise",
    "reductions",
    "resampling",
    "scans",
]

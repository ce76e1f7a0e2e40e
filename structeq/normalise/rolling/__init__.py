"""Rolling what Python repeated: nests that do the same to other operands become one nest with one more loop.

The search says which nests belong together. Whatever it says, each element keeps its formula.
"""

from structeq.normalise.rolling.families import Family, Loop
from structeq.normalise.rolling.rolled import NotRollable, Rolled, rolled

__all__ = ["Family", "Loop", "NotRollable", "Rolled", "rolled"]

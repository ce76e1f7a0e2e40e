"""From raw ATen to the normal form: a few primitives, as canonical loop nests with no views between them."""

from structeq.normalise.constants import Constants
from structeq.normalise.nest import NormalGraph
from structeq.normalise.translate import normalise

__all__ = ["Constants", "NormalGraph", "normalise"]

"""From raw ATen to the normal form: a few primitives, as canonical loop nests with no views between them."""

from structeq.normalise.constants import Constants
from structeq.normalise.driver import normalise
from structeq.normalise.nest import NormalGraph

__all__ = ["Constants", "NormalGraph", "normalise"]

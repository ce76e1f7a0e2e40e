"""What is known of a raw graph's integers: their ranges, and which are sums of counts, lengths or offsets."""

from structeq.ir.integers.analysis import Integers
from structeq.ir.integers.facts import NO_OVERFLOW, learn, learn_from
from structeq.ir.integers.linear import Base, Linear

__all__ = ["NO_OVERFLOW", "Base", "Integers", "Linear", "learn", "learn_from"]

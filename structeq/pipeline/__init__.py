"""The stages, joined."""

from structeq.pipeline.capture import Pair, capture_one
from structeq.pipeline.compare import compare_pair

__all__ = ["Pair", "capture_one", "compare_pair"]

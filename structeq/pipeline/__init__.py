"""The stages, joined."""

from structeq.pipeline.capturing import Pair, capture_one, normal_form_of
from structeq.pipeline.compare import compare_pair

__all__ = ["Pair", "capture_one", "compare_pair", "normal_form_of"]

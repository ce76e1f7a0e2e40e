"""Capture: running a program's real forward and backward under a dispatch mode, on tensors without data."""

from structeq.capture.export import to_graph_module
from structeq.capture.recorder import trace_function
from structeq.capture.trace import Trace, Variant

__all__ = ["Trace", "Variant", "to_graph_module", "trace_function"]

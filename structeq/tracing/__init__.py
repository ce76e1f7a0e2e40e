"""Capture: running a program's real forward and backward under a dispatch mode, on tensors without data."""

from structeq.tracing.export import to_graph_module
from structeq.tracing.recorder import trace_function
from structeq.tracing.trace import Trace, Variant

__all__ = ["Trace", "Variant", "to_graph_module", "trace_function"]

"""Capture: running a program's real forward and backward under a dispatch mode, on tensors without data."""

from structeq.tracing.export import to_graph_module
from structeq.tracing.recorder import trace_function
from structeq.tracing.trace import Trace, Variant
from structeq.tracing.tracer import Tracer

__all__ = ["Trace", "Tracer", "Variant", "to_graph_module", "trace_function"]

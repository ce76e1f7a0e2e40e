"""What a proof over the reals hides: the places where production rounds or overflows worse than the reference."""

from structeq.diagnose.numerics.entries import audit, audit_traces

__all__ = ["audit", "audit_traces"]

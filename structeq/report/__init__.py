"""The result of a comparison, for programs (JSON) and for people (terminal, SVG)."""

from structeq.report.model import Report

__all__ = ["Report"]

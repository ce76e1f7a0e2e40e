"""Proves a hand-written PyTorch training step equivalent to its autograd reference, or shows where it differs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from structeq.errors import StructeqError
from structeq.hints import cut_point, invariant, lemma
from structeq.placements import HeldByStage

if TYPE_CHECKING:
    from structeq.api import assert_equivalent, capture, compare, compare_files, draft, run, run_files, translate
    from structeq.commands.run import RunReport
    from structeq.commands.translate import Translation
    from structeq.programs.references import reference_for
    from structeq.report import Report

__all__ = [
    "HeldByStage",
    "Report",
    "RunReport",
    "StructeqError",
    "Translation",
    "assert_equivalent",
    "capture",
    "compare",
    "compare_files",
    "cut_point",
    "draft",
    "invariant",
    "lemma",
    "reference_for",
    "run",
    "run_files",
    "translate",
]


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `structeq --help` answers at once."""
    if name in __all__:
        return getattr(importlib.import_module("structeq.api"), name)
    raise AttributeError(f"module 'structeq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

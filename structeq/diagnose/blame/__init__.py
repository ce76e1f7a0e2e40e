"""Naming the line to edit, once the programs are known to differ. No verdict rests on anything here."""

from structeq.diagnose.blame.causes import blame

__all__ = ["blame"]

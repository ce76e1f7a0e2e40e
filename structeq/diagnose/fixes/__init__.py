"""Guessing edits of production's source that may mend a difference. The pipeline tries them, and proves one."""

from structeq.diagnose.fixes.edits import Edit
from structeq.diagnose.fixes.ranking import likeliest_edits

__all__ = ["Edit", "likeliest_edits"]

"""`structeq draft`: writing a reference's joint graph out as an explicit forward and backward."""

from structeq.commands.draft.attempts import verified_draft

__all__ = ["verified_draft"]

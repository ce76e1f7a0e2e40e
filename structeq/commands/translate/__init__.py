"""`structeq translate`: asking an agent for a production file until one is proved."""

from structeq.commands.translate.rounds import Limits, Translation, translate_file

__all__ = ["Limits", "Translation", "translate_file"]

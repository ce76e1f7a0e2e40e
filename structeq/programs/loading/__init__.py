"""From files and Python objects to programs that can be built afresh."""

from structeq.programs.loading.files import FilePair
from structeq.programs.loading.objects import ObjectPair, program_from_object

__all__ = ["FilePair", "ObjectPair", "program_from_object"]

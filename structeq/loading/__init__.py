"""From files and Python objects to programs that can be built afresh."""

from structeq.loading.files import FilePair
from structeq.loading.objects import ObjectPair, program_from_object

__all__ = ["FilePair", "ObjectPair", "program_from_object"]

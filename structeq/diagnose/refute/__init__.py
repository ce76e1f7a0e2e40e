"""Looking for a concrete input on which the programs differ."""

from structeq.diagnose.refute.counterexamples import Search, SearchResult, simplified

__all__ = ["Search", "SearchResult", "simplified"]

"""Looking for a concrete input on which the programs differ, and for the line to blame."""

from structeq.refute.search import Search, SearchResult

__all__ = ["Search", "SearchResult"]

"""Looking for a concrete input on which the programs differ."""

from structeq.diagnose.refute.counterexamples import Search, SearchResult, on_graphs_alone, simplified

__all__ = ["Search", "SearchResult", "on_graphs_alone", "simplified"]

"""Finding what Python repeated, for `normalise/rolling/`: proposed by source line, and confirmed by structure."""

from structeq.search.repeats.finding import loops_in

__all__ = ["loops_in"]

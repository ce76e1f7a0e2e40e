"""placeholder"""

from structeq.core.findings import Divergence
from structeq.core.graph import ancestors


def blame(case, found, status):
    wrong = [g.result for g in found.gaps if g.result in case.production.results]

    def first(graph):
        return next(
            (n for n in ancestors(graph.results[w] for w in wrong) if status.get(n) == "open" and n.site.frame), None
        )

    a, b = first(case.reference), first(case.production)
    return [Divergence(wrong, a and a.site, b and b.site, "the values differ", nodes=(a, b))]


def blame_unrunnable(case, wrong, status):
    return []

"""A second opinion on what the algebra proves: both sides of each lemma, computed from its blocks on real instances.

It shares no code with the algebra or with the search's samples, and it can only take a proof away.
"""

from structeq.logic.second_opinion.claims import Claim
from structeq.logic.second_opinion.judging import SecondOpinion

__all__ = ["Claim", "SecondOpinion"]

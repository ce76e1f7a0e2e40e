"""Short axes are enumerated, which hides both gaps and faults of the prover. These tests run it on long ones."""

from unittest import mock

from structeq.diagnose.refute.counterexamples import Search, SearchResult
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks

LONG = 101


def is_proved(reference, production, inputs, **options):
    """By the prover alone: no sample checks its proof, and nothing looks for a counterexample."""
    pair = ObjectPair(reference, production, inputs, Hooks(), None)
    with mock.patch.object(Search, "in_graphs", return_value=SearchResult()):
        return compare_pair(pair, Options(checks_proofs=False, blames=False, **options)).verdict == "equivalent"

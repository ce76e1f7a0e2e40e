"""Holding structeq's verdicts on one trial against the judge's."""

from contextlib import nullcontext
from unittest import mock

import structeq
from benchmarks.fuzzer import eager, helpers
from benchmarks.fuzzer.programs import Trial, compiled, inputs_for
from structeq.diagnose.refute.counterexamples import Search, SearchResult
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.loading.sharded import checked_mesh
from structeq.programs.program import Hooks

structeq.reference_for(helpers.fused_square)(lambda x, scale: scale * x * x)


def verdict(trial: Trial, production: str, refutes: bool = True) -> str:
    mesh = checked_mesh({"tp": eager.RANKS}, {}) if trial.family == "sharded" else None
    programs = (compiled(source, to_run=False, size=trial.size) for source in (trial.reference, production))
    pair = ObjectPair(*programs, inputs_for(1, trial.size), Hooks(), {"i": (0, trial.size - 1)}, mesh)
    with nullcontext() if refutes else mock.patch.object(Search, "in_graphs", return_value=SearchResult()):
        return compare_pair(pair, Options(checks_proofs=False, blames=False)).verdict


def judge(trial: Trial, refutes_mutations: bool = True) -> dict[str, str]:
    """The verdict on the rewrite and on the mutation, or `WRONG`.

    Half of the time goes into refuting mutations, where only a proof can be judged wrong.
    """
    on_rewrite = verdict(trial, trial.rewritten)
    on_mutation = verdict(trial, trial.mutated, refutes_mutations)
    programs = (compiled(source, to_run=True, size=trial.size) for source in (trial.reference, trial.mutated))
    is_false_proof = on_mutation == "equivalent" and eager.differ(*programs, trial.family == "sharded", trial.size)
    return {
        "rewrite": "WRONG" if on_rewrite == "different" else on_rewrite,
        "mutation": "WRONG" if is_false_proof else on_mutation,
    }

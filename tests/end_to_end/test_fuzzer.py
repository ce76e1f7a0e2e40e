"""The program fuzzer: what it generates, its judge, its workers, and a short run."""

import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.fuzzer import eager, judging, loops
from benchmarks.fuzzer.judging import FAILURES, Effort, judge
from benchmarks.fuzzer.nodes import Input
from benchmarks.fuzzer.programs import HAS_TRITON, Setting, Trial, compiled, generate
from benchmarks.fuzzer.references import LONGEST_ENUMERATED
from benchmarks.fuzzer.rewrites import FAMILIES, KINDS
from benchmarks.fuzzer.workers import Lost, results_of

QUICK = Effort(refutes=False, watches_modules=False)
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="the workers need fork and interval timers")


@pytest.fixture(scope="module")
def trials():
    return [generate(seed) for seed in range(600)]


def differs(trial, production):
    programs = (compiled(source, to_run=True) for source in (trial.reference, production))
    return eager.differ(*programs, trial.setting, tries=1)


def test_a_seed_always_gives_the_same_programs(trials):
    for seed, trial in enumerate(trials[:50]):
        again = generate(seed)
        assert (again.reference, again.rewritten, again.mutated) == (trial.reference, trial.rewritten, trial.mutated)


def test_every_program_has_a_long_axis(trials):
    longest = [max(max(variable.shape) for variable in trial.setting.inputs) for trial in trials]
    assert min(longest) > LONGEST_ENUMERATED
    assert sum(length > 100 for length in longest) > len(trials) / 2


def test_every_rule_is_used_and_keeps_values_and_gradients(trials):
    rules = [rule for kind, rules in (KINDS | FAMILIES).items() for rule in rules if HAS_TRITON or kind != "triton"]
    for name in {rule.__name__.replace("_", " ") for rule in rules} | {"3 layers"}:
        users = [trial for trial in trials if name in (rule for _, rule in trial.transformations)]
        assert users, name
        assert [trial.rewritten for trial in users[:2] if differs(trial, trial.rewritten)] == []


def test_most_slips_change_the_results(trials):
    runnable = [trial for trial in trials[:40] if not judging.raises(trial)]
    assert sum(differs(trial, trial.mutated) for trial in runnable) >= 28


@pytest.mark.parametrize(
    ("side", "production", "verdict", "outcome"),
    [
        ("rewrite", "x * (x > 0)", "equivalent", "equivalent"),
        ("rewrite", "x * (x > 0)", "different", "WRONG"),
        ("rewrite", "x * (x >= 0)", "different", "unconfirmed"),
        ("mutation", "x * (x > 0)", "equivalent", "equivalent"),
        ("mutation", "x * (x >= 0)", "equivalent", "WRONG"),
        ("mutation", "x.relu() * (torch.arange(120) != 77)", "equivalent", "WRONG"),
        ("mutation", "x.relu()[:, torch.arange(120) + 1]", "equivalent", "WRONG"),
    ],
)
def test_the_judge_catches_a_prover_that_lies(monkeypatch, side, production, verdict, outcome):
    monkeypatch.setattr(judging, "compared", lambda *_: SimpleNamespace(verdict=verdict, obstacles=[]))
    reference, other = (f"def forward(x): return [{text}]" for text in ("x.relu()", production))
    trial = Trial("plain", Setting([Input("x", (3, 120), requires_grad=True)]), *[reference] * 3, [], "")
    trial = dataclasses.replace(trial, **{"rewritten" if side == "rewrite" else "mutated": other})
    assert judge(trial, side, QUICK).name == outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", ["plain", "sharded", "random", *["triton"] * HAS_TRITON])
def test_no_verdict_on_small_programs_is_wrong(trials, family):
    small = [trial for trial in trials if trial.family == family and len(trial.rewritten) < 200]
    chosen = small[: 6 if family == "plain" else 2]
    rewrites = [judge(trial, "rewrite", QUICK) for trial in chosen]
    mutations = [judge(trial, "mutation", Effort(watches_modules=False)) for trial in chosen]
    assert [outcome for outcome in rewrites + mutations if outcome.name in FAILURES] == []
    assert sum(outcome.name == "equivalent" for outcome in rewrites) >= len(chosen) / 2
    assert sum(outcome.name == "different" for outcome in mutations) >= len(chosen) / 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 1186])
def test_no_verdict_on_long_loops_is_wrong(seed):
    trial = loops.generate(seed)
    assert not differs(trial, trial.rewritten)
    assert judge(trial, "rewrite", QUICK).name == "equivalent"
    assert judge(trial, "mutation", QUICK._replace(timeout=3)).name not in FAILURES


@forks
def test_a_pair_that_runs_out_of_time_is_unknown(trials):
    largest = max(trials, key=lambda trial: len(trial.mutated))
    outcome = judge(largest, "mutation", QUICK._replace(timeout=0.05))
    assert (outcome.name, outcome.timed_out) == ("unknown", True)


@forks
def test_a_job_that_crashes_or_hangs_is_lost_and_the_others_go_on():
    def work(job):
        return {"crash": lambda: os._exit(3), "hang": lambda: time.sleep(600), "last": lambda: 7}[job]()

    results = dict(results_of(work, ["crash", "hang", "last"], count=1, patience=3))
    assert results == {"crash": Lost(3), "hang": Lost(None), "last": 7}


@forks
@pytest.mark.slow
def test_an_interrupted_run_prints_its_totals():
    command = [sys.executable, "-m", "benchmarks.fuzzer", "--quick", "--pairs=100000", "--jobs=1", "--show=equivalent"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as run:
        assert run.stdout.readline().startswith("# seed ")
        run.send_signal(signal.SIGTERM)
        output = run.stdout.read()
    assert run.returncode == 0
    assert "rewrites proved" in output and "0 wrong verdicts, 0 errors" in output

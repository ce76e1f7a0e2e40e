"""The small pairs of `benchmarks/cases`: the correct ones are proved, faults are not, and some are refuted.

`python -m benchmarks.verdicts` goes on to refute and locate every fault, and to prove at full size.
"""

import importlib.util
import itertools
import tomllib

import pytest

from benchmarks.pairs import pairs_in
from benchmarks.verdicts import compare, marks
from structeq.pipeline import refuting
from structeq.pipeline.verdict import Doubt

pytestmark = pytest.mark.slow


def notes_on(pair):
    return tomllib.loads((pair.case / "case.toml").read_text())


NEEDS = {"triton": "triton", "liger": "liger_kernel"}
SMALL = [pair for pair in pairs_in("") if not pair.enlargement and "is_slow" not in notes_on(pair)]
AT_FULL_SIZE = [pair for pair in pairs_in("algebraic", "control") if pair.kind == "large"][::3]
FAULTS = [pair for pair in SMALL if pair.kind == "fault"]
TO_REFUTE = [
    pair for _, group in itertools.groupby(FAULTS, lambda pair: pair.case.parent) for pair in list(group)[::16]
]
OF_WHOLE_STEPS = [pair for pair in FAULTS if pair.case.parent.name in ("steps", "sharded")]
LEFT_TO_THE_BENCHMARK = [pair for pair in OF_WHOLE_STEPS if pair not in OF_WHOLE_STEPS[::4]]  # each takes up to 30 s


def each(pairs):
    def parameter(pair):
        package = NEEDS.get(pair.case.parent.name)
        is_missing = package is not None and not importlib.util.find_spec(package)
        return pytest.param(pair, id=pair.name, marks=pytest.mark.skipif(is_missing, reason=f"it needs {package}"))

    return pytest.mark.parametrize("pair", map(parameter, pairs))


def is_within_reach(pair):
    return "unknown_because" not in notes_on(pair)


@each([pair for pair in SMALL if pair.kind != "fault" and is_within_reach(pair)] + AT_FULL_SIZE)
def test_a_correct_program_is_proved(pair):
    report = compare(pair, checks_proofs=pair.kind == "correct")
    assert "bug in structeq" not in report["text"]
    # Whether a correct program gets a numerics entry is a share: see the benchmark.
    assert all(holds for mark, holds in marks(pair, report).items() if mark != "quiet"), report["text"]


@each([pair for pair in SMALL if pair.kind != "fault" and not is_within_reach(pair)])
def test_a_correct_program_out_of_reach_is_unknown(pair):
    report = compare(pair)
    assert report["verdict"] == "unknown" and report["obstacles"] and "bug in structeq" not in report["text"]


@each(TO_REFUTE)
def test_a_fault_is_refuted(pair):
    report = compare(pair, blames=False)
    assert report["verdict"] == "different" and "bug in structeq" not in report["text"], report["text"]


@each([pair for pair in FAULTS if pair not in TO_REFUTE and pair not in LEFT_TO_THE_BENCHMARK])
def test_no_fault_is_proved(pair, monkeypatch):
    """Without the sample and the replay that would catch a false proof, and with no search after a failed one."""
    monkeypatch.setattr(refuting, "unproved", lambda *_: Doubt([]))
    report = compare(pair, blames=False, checks_proofs=False)
    assert report["verdict"] != "equivalent", report["text"]

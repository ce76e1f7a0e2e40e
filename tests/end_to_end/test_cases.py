"""Every small pair of `benchmarks/cases` gets its known answer."""

import importlib.util
import tomllib

import pytest

from benchmarks.pairs import pairs_in
from benchmarks.verdicts import compare, is_unsound, marks

pytestmark = pytest.mark.slow

NEEDS = {"triton": "triton", "liger": "liger_kernel"}
QUICK_TO_BLAME = ("structural", "fused", "traps", "reported", "control", "collectives", "triton")
PAIRS = [pair for pair in pairs_in("") if not pair.enlargement]
AT_FULL_SIZE = [pair for pair in pairs_in("algebraic", "control") if pair.kind == "large"]


@pytest.mark.parametrize("pair", PAIRS + AT_FULL_SIZE, ids=lambda pair: pair.name)
def test_case(pair):
    if (package := NEEDS.get(pair.case.parent.name)) and not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    report = compare(pair, blames=pair.case.parent.name in QUICK_TO_BLAME)
    assert not is_unsound(pair, report), report["text"]
    assert "bug in structeq" not in report["text"]
    if pair.kind != "fault" and "unknown_because" in tomllib.loads((pair.case / "case.toml").read_text()):
        assert report["verdict"] == "unknown" and report["obstacles"]
    else:
        # Which line is blamed, and whether a correct program gets a numerics entry, are shares: see the benchmark.
        missed = [mark for mark, holds in marks(pair, report).items() if not holds and mark not in ("located", "quiet")]
        assert not missed, report["text"]

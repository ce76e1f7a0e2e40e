"""A quick run of the program fuzzer."""

import pytest

from benchmarks.fuzzer.judging import judge
from benchmarks.fuzzer.programs import generate


@pytest.mark.slow
def test_no_verdict_is_wrong():
    verdicts = {seed: judge(generate(seed)) for seed in range(15)}
    assert [seed for seed, verdict in verdicts.items() if "WRONG" in verdict.values()] == []
    assert sum(verdict["rewrite"] == "equivalent" for verdict in verdicts.values()) >= 10
    assert sum(verdict["mutation"] == "different" for verdict in verdicts.values()) >= 8

"""A quick run of the program fuzzer."""

import pytest

from benchmarks import fuzzer


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_no_verdict_is_wrong(first):
    verdicts = {seed: fuzzer.judge(seed) for seed in range(first, first + 15)}
    assert [seed for seed, verdict in verdicts.items() if "WRONG" in verdict.values()] == []
    assert sum(verdict["rewrite"] == "equivalent" for verdict in verdicts.values()) >= 10
    assert sum(verdict["mutation"] == "different" for verdict in verdicts.values()) >= 8

"""A quick run of the program fuzzer, and a check of its judge."""

import pytest

from benchmarks.fuzzer import eager, steps
from benchmarks.fuzzer.judging import judge
from benchmarks.fuzzer.programs import HAS_TRITON, compiled, generate


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 30, 15))
def test_no_verdict_is_wrong(first):
    verdicts = {seed: judge(generate(seed)) for seed in range(first, first + 15)}
    assert [seed for seed, verdict in verdicts.items() if "WRONG" in verdict.values()] == []
    assert sum(verdict["rewrite"] == "equivalent" for verdict in verdicts.values()) >= 10
    assert sum(verdict["mutation"] == "different" for verdict in verdicts.values()) >= 8


@pytest.mark.parametrize("step", [*steps.RANDOM_STEPS, *steps.KERNEL_STEPS * HAS_TRITON, *steps.SHARDED_STEPS])
def test_the_judge_tells_spellings_from_near_misses(step):
    def differs(text):
        sources = (f"def forward(x, y, i, m, s): return [{t.format(a='x', b='y')}]" for t in (step[0][0], text))
        return eager.differ(*(compiled(source, to_run=True) for source in sources), step in steps.SHARDED_STEPS)

    spellings, misses = step
    assert [text for text in spellings if differs(text)] == []
    assert [text for text in misses if not differs(text)] == []

"""The fixed spellings: each is proved on long axes, no near miss is, and the fuzzer's judge tells them apart."""

import pytest

from benchmarks.fuzzer import eager
from benchmarks.fuzzer.judging import verdict
from benchmarks.fuzzer.programs import HAS_TRITON, LONG, SIGNATURE, Trial, compiled
from tests.end_to_end import spellings as steps

KERNEL_STEPS = steps.KERNEL_STEPS if HAS_TRITON else []


def program_of(text):
    return f"{SIGNATURE}    return [{text.format(a='x', b='y', c='s')}]"


@pytest.mark.parametrize("step", [*steps.RANDOM_STEPS, *KERNEL_STEPS, *steps.SHARDED_STEPS])
def test_the_judge_tells_spellings_from_near_misses(step):
    def differs(text):
        sources = program_of(step[0][0]), program_of(text)
        return eager.differ(*(compiled(source, to_run=True) for source in sources), step in steps.SHARDED_STEPS)

    spellings, misses = step
    assert [text for text in spellings if differs(text)] == []
    assert [text for text in misses if not differs(text)] == []


# Spellings that the prover finds equal to their step's first one on short axes only.
GAPS_ON_LONG_AXES = {
    "{a}[:, (r - 1) % n]",
    "{a} * (r[:, None] >= r)",
    "{a} @ (r[:, None] <= r).to({a}.dtype)",
    "{a}.exp().tril() / {a}.exp().tril().sum(1, True)",
    "{a} - {b}.log_softmax(1)[r, i.clamp(0, n - 1)].mean()",
    "{a} * {b}.tolist()[1][2]",
}
ALL_STEPS = [*steps.STEPS, *steps.RANDOM_STEPS, *KERNEL_STEPS, *steps.SHARDED_STEPS]


def is_proved_on_long_axes(step, text):
    family = "sharded" if step in steps.SHARDED_STEPS else "plain"
    trial = Trial(family, program_of(step[0][0]), program_of(text), program_of(text), LONG)
    return verdict(trial, trial.rewritten, refutes=False) == "equivalent"


def other_spellings():
    gap = pytest.mark.xfail(strict=True, raises=AssertionError, reason="proved on short axes only")
    for step in ALL_STEPS:
        for text in step[0][1:]:
            yield pytest.param(step, text, id=text, marks=gap if text in GAPS_ON_LONG_AXES else ())


@pytest.mark.parametrize(("step", "text"), list(other_spellings()))
def test_a_spelling_is_proved_on_long_axes(step, text):
    assert is_proved_on_long_axes(step, text)


@pytest.mark.parametrize("step", ALL_STEPS, ids=lambda step: step[0][0])
def test_no_near_miss_is_proved_on_long_axes(step):
    assert [text for text in step[1] if is_proved_on_long_axes(step, text)] == []

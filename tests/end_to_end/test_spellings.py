"""The fixed spellings: each is proved on long axes, no near miss is, and the fuzzer's judge tells them apart."""

import pytest
import torch

import structeq
from benchmarks.fuzzer import eager
from benchmarks.fuzzer.judging import Effort, compared
from benchmarks.fuzzer.nodes import Input, Kind
from benchmarks.fuzzer.programs import HAS_TRITON, Setting, compiled
from tests.end_to_end import spelling_helpers
from tests.end_to_end import spellings as steps

KERNEL_STEPS = steps.KERNEL_STEPS if HAS_TRITON else []


def pair_of(step, text, n, to_run):
    """The step's first spelling, the text, and their setting."""
    names = {name: value for name, value in vars(spelling_helpers).items() if not name.startswith("_")}
    sources = (f"def forward(x, y, i, m, s): return [{t.format(a='x', b='y', c='s')}]" for t in (step[0][0], text))
    programs = [compiled(source, to_run, n=n, r=torch.arange(n), **names) for source in sources]
    trained = [Input(name, (n, n), requires_grad=True) for name in "xy"]
    others = [Input("i", (n,), Kind.INT, bound=n), Input("m", (n, n), Kind.BOOL), Input("s", (n, n))]
    return *programs, Setting(trained + others, is_sharded=step in steps.SHARDED_STEPS)


@pytest.mark.parametrize("step", [*steps.RANDOM_STEPS, *KERNEL_STEPS, *steps.SHARDED_STEPS])
def test_the_judge_tells_spellings_from_near_misses(step):
    def differs(text):
        return eager.differ(*pair_of(step, text, 4, to_run=True))

    spellings, misses = step
    assert [text for text in spellings if differs(text)] == []
    assert [text for text in misses if not differs(text)] == []


# Spellings that the prover finds equal to their step's first one on short axes only.
GAPS_ON_LONG_AXES = {"{a} * {b}.tolist()[1][2]"}
ALL_STEPS = [*steps.STEPS, *steps.RANDOM_STEPS, *KERNEL_STEPS, *steps.SHARDED_STEPS]


def is_proved_on_long_axes(step, text):
    structeq.reference_for(spelling_helpers.fused_square)(lambda x, scale: scale * x * x)
    return compared(*pair_of(step, text, 128, to_run=False), Effort(refutes=False)).verdict == "equivalent"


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
